"""The hyperparameters that all tuners have. Their published values are in `recipes.toml`."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from nerp import prompts
from nerp.errors import NerpError, format_suggestion, format_validation_error

PUBLISHED_RECIPES = tomllib.loads(files("nerp.models.tuners").joinpath("recipes.toml").read_text())
PLACEHOLDER = "X"  # marks a learned token in a template
TEMPLATE_FIELDS = ("template", "frozen_template", "teacher_template")


@dataclass(frozen=True)
class Templates:
    """The prompt templates on one dataset: for the tuned text tower, and for the frozen teacher."""

    tuned: tuple[str, ...]
    teacher: tuple[str, ...]

    @property
    def key(self) -> dict[str, tuple[str, ...]]:
        """The cache key, with the field names that stored features and tuned models are keyed on."""
        return {"templates": self.tuned, "teacher": self.teacher}


# The neutral prompt is encoded without a template.
IDENTITY_TEMPLATES = Templates(("{}",), ("{}",))


def get_published_values(method: str, dataset: str | None) -> dict[str, Any]:
    values = PUBLISHED_RECIPES["default"] | PUBLISHED_RECIPES[method]
    dataset_values = values.pop("datasets", {}).get(dataset, {})
    return values | dataset_values


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    template: str
    frozen_template: str
    teacher_template: str
    optimiser: Literal["sgd", "adam", "adamw"]
    rate: NonNegativeFloat
    warmup_rate: NonNegativeFloat
    momentum: float = Field(ge=0, lt=1)
    epsilon: PositiveFloat
    weight_decay: NonNegativeFloat
    batch: PositiveInt
    epochs: NonNegativeInt
    crop_area: float = Field(gt=0, le=1)
    views: PositiveInt

    @classmethod
    def from_published(cls, method: str, dataset: str | None, overrides: Mapping[str, Any]) -> Self:
        for name in overrides:
            if name not in cls.model_fields:
                raise NerpError(
                    f"The {method} recipe has no field {name!r}{format_suggestion(name, cls.model_fields)}."
                )
        try:
            return cls(**(get_published_values(method, dataset) | dict(overrides)))
        except ValidationError as error:
            raise NerpError(f"Invalid value in the {method} recipe, {format_validation_error(error)}.") from None

    @field_validator(*TEMPLATE_FIELDS)
    @classmethod
    def _validate_template(cls, choice: str, field: ValidationInfo) -> str:
        set_names = prompts.TEMPLATE_SETS if field.field_name == "template" else (*prompts.TEMPLATE_SETS, "same")
        if choice not in set_names and choice.count("{}") != 1:
            raise ValueError(f"must contain exactly one {{}} for the class name, or be one of {', '.join(set_names)}")
        return choice

    @property
    def key(self) -> dict[str, Any]:
        """The cache key. It excludes the templates, whose resolved text is hashed separately."""
        return self.model_dump(exclude=set(TEMPLATE_FIELDS))

    def resolve_templates(self, dataset: str | None) -> Templates:
        tuned = self._resolve_choice(self.template, dataset)
        teacher = self._resolve_choice(self.teacher_template, dataset)
        return Templates(tuned, teacher)

    def resolve_frozen_templates(self, dataset: str | None) -> tuple[str, ...]:
        """Return the templates of the frozen class features t0 on `dataset`."""
        return self._resolve_choice(self.frozen_template, dataset)

    def compute_learning_rate(self, epoch: int) -> float:
        """Return the learning rate of `epoch`: cosine decay, after one warm-up epoch unless `warmup_rate` is 0."""
        if self.warmup_rate and epoch == 0:
            return self.warmup_rate
        return self.rate * (1 + math.cos(math.pi * (epoch - bool(self.warmup_rate)) / self.epochs)) / 2

    def _resolve_choice(self, choice: str, dataset: str | None) -> tuple[str, ...]:
        return prompts.get_templates(self.template if choice == "same" else choice, dataset)
