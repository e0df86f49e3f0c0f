"""Every setting, declared once for the command line, the deployments, the environment and `nerp.toml`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from nerp.config.sources import (
    RECIPE_SHORTCUTS,
    drop_overridden,
    get_table_name,
    parse_assignments,
    read_config,
    to_assignment_list,
    to_list,
    warn_of_similar_table,
)
from nerp.correctors import CORRECTORS, MAX_POOL_IMAGES
from nerp.errors import NerpError, format_validation_error

DEFAULT_LLM = "Qwen/Qwen2.5-72B-Instruct"
CLIP_BACKBONE = "ViT-B-16-quickgelu"
SIGLIP_2_BACKBONE = "ViT-B-16-SigLIP2"
SIGLIP_TAG = "webli"
DEFAULT_UNKNOWN_RATE = 0.05  # the fraction of in-distribution images that a classifier flags as unknown

Precision = Literal["fp32", "bf16", "fp16", "int8"]
Protocol = Literal["base-to-novel", "cross-dataset", "domain-generalization"]
TunerName = Literal["zeroshot", "coop", "cocoop", "maple", "promptsrc", "tcp", "mma", "mmrl", "finetuned"]
EvidenceOption = Literal["base", "pool", "novel-val", "test-pool"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
PriorOption = Literal["auto", "plain", "residual"]
NeutralContext = Literal["before", "over", "none"]


def _split_words(value: Any) -> list[Any]:
    return [word for item in to_list(value) for word in str(item).replace(",", " ").split()]


def _convert_path_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Options(BaseSettings):
    """The options of every command."""

    model_config = SettingsConfigDict(env_prefix="NERP_", env_ignore_empty=True, frozen=True)

    workspace: UserPath = Field(Path("nerp-work"), description="The directory for the cache and the results.")
    config: UserPath | None = Field(None, description="A settings file, instead of ./nerp.toml.")

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Load the options. `overrides` other than None take precedence over the environment, then `nerp.toml`."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            raise NerpError(f"Bad setting, {format_validation_error(error)}.") from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        settings = init_settings()
        settings |= drop_overridden(settings, env_settings())
        valid_keys = (RunOptions.model_fields | FitOptions.model_fields).keys() - {"config"}
        file_settings = read_config(settings.get("config"), valid_keys, DatasetOptions.model_fields)
        applicable = {name: value for name, value in file_settings.items() if name in cls.model_fields}
        settings |= drop_overridden(settings, applicable)
        return (InitSettingsSource(cls, settings),)


class DataOptions(Options):
    data_root: UserPath = Field(Path("data"), description="The directory that contains the standard datasets.")


class EncoderOptions(Options):
    backbone: str = Field(CLIP_BACKBONE, description="An open_clip name, a directory or a Hugging Face Hub name.")
    pretrained: str = Field(
        "openai",
        description=f"The backbone's open_clip tag or weights file; by default openai, or {SIGLIP_TAG} for SigLIP.",
    )
    device: str = Field("auto", description="cpu, cuda, or several such as cuda:0,cuda:1.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = Field(
        "auto", description="Precision of the matrix products; auto is bf16 where the hardware has it."
    )

    @model_validator(mode="before")
    @classmethod
    def _set_siglip_tag(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_siglip = re.match(r"ViT-.*-SigLIP", str(values.get("backbone")))
        return {"pretrained": SIGLIP_TAG} | values if is_siglip else values


class SavedModelOptions(EncoderOptions):
    """The options of the commands that load a model directory, which records its own backbone."""

    backbone: str = Field("", description="The backbone's new directory or hub name, if it has moved.")
    pretrained: str = Field("", description="The new path of the backbone's weights file, if it has moved.")


class ClusterOptions(EncoderOptions):
    scheduler: str | None = Field(
        None, description="A Dask scheduler's address, such as tcp://127.0.0.1:8786, to run on its cluster."
    )


class VllmOptions(Options):
    vllm_env: UserPath = Field(Path("~/.local/share/nerp/vllm"), description="The virtual environment of vLLM.")


class GraphOptions(VllmOptions, EncoderOptions):
    graph_source: Literal["auto", "llm", "embedding"] = Field(
        "auto", description="The source of confusable classes; auto is llm if a URL is set or vLLM is installed."
    )
    neighbours: int = Field(3, ge=1, le=20, description="The maximum number of confusable classes per class.")
    domain: str | None = Field(None, description="A description of the images, such as 'photos of birds'.")
    llm_url: str | None = Field(
        None, description="A running OpenAI-compatible server. Its key is read from NERP_LLM_API_KEY."
    )
    llm_model: str = Field(DEFAULT_LLM, pattern=r"^[^-]", description="The name of the LLM.")
    llm_concurrency: int = Field(64, ge=1, le=512, description="The maximum number of concurrent requests.")
    llm_timeout: PositiveFloat = Field(120.0, description="The timeout of one request, in seconds.")
    llm_retries: NonNegativeInt = Field(5, description="Retries after a transient error.")
    llm_max_tokens: int | None = Field(
        None, ge=1, description="The maximum tokens per reply, including reasoning; by default unlimited."
    )
    vllm_tensor_parallel: int | None = Field(
        None, ge=1, description="GPUs for the managed vLLM; by default as many of the visible ones as the model allows."
    )
    vllm_quantization: str | None = Field(
        None, pattern=r"^\w[\w-]*$", description="Quantisation for the managed vLLM, such as fp8."
    )
    vllm_memory_share: float = Field(0.9, gt=0, le=1, description="The fraction of GPU memory for vLLM.")
    vllm_args: str = Field("", description="Extra flags for `vllm serve`, as in a shell, such as '--enforce-eager'.")

    @field_validator("llm_url")
    @classmethod
    def _normalize_llm_url(cls, url: str | None) -> str | None:
        if not url:  # an empty string overrides the URL stored with a graph
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it should look like http://127.0.0.1:8000/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("URLs are recorded, so put the key in NERP_LLM_API_KEY instead")
        return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()


class MethodOptions(BaseModel):
    """The options that can also be set for each dataset."""

    classes: UserPath | None = Field(
        None, description="A class list as text, CSV or JSON, which may give display names and mark base classes."
    )
    epochs: int | None = Field(None, ge=1, description="Training epochs, instead of the recipe's.")
    template: str | None = Field(None, description="The tuner's class template, with {} for the name.")
    set: Annotated[list[str], NoDecode, BeforeValidator(to_assignment_list)] = Field(
        [], description="NAME=VALUE, to override any value of the tuner's recipe."
    )
    neutral_prompt: str | None = Field(None, description="The neutral prompt, instead of the dataset's.")
    neutral_context: NeutralContext = Field(
        "before",
        description="The position of a tuner's context in the neutral prompt: before its words, over them, or none.",
    )
    mean_image: UserPath | None = Field(None, description="An image to use instead of the shots' mean.")
    prior: PriorOption = Field(
        "auto", description="The type of both priors; with auto, calibration selects it, or it is plain if tau is set."
    )
    text_prior: PriorOption | None = Field(None, description="The type of the text prior only.")
    image_prior: PriorOption | None = Field(None, description="The type of the image prior only.")
    tau: float | None = Field(
        None, allow_inf_nan=False, description="Threshold τ: the minimum prior gap for a flip. Skips calibration."
    )
    delta: float | None = Field(
        None, allow_inf_nan=False, description="Threshold δ: the maximum logit margin for a flip. Requires tau."
    )
    min_entropy: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="A gate, with tau: the minimum entropy of the top five classes."
    )
    max_confidence: float | None = Field(
        None, ge=0, le=1, description="A gate, with tau: the top probability must be below this."
    )
    rule: Literal["or", "and"] = Field(
        "or", description="Whether a flip needs a margin within delta or the gates, or needs both."
    )
    graph: str | None = Field(None, description="A graph built by `nerp graph`, instead of the dataset's own.")
    pairs: UserPath | None = Field(None, description="Pairs of confusable classes in JSON or CSV, to use as the graph.")


def _check_consistency(options: MethodOptions, prefix: str) -> None:
    """Raise `ValueError`, with `prefix` before its message, if `options` conflict."""
    if (options.tau is None) != (options.delta is None):
        raise ValueError(f"{prefix}tau and delta go together: give both or neither")
    if options.tau is None and (options.min_entropy is not None or options.max_confidence is not None):
        raise ValueError(f"{prefix}min_entropy and max_confidence are not calibrated, so they need tau and delta")
    if options.graph and options.pairs:
        raise ValueError(f"{prefix}graph and pairs both name the graph: give one")
    for assignment in options.set:
        if "=" not in assignment:
            raise ValueError(f"{prefix}set takes NAME=VALUE, not {assignment!r}")


class DatasetOptions(MethodOptions):
    """A `[datasets.NAME]` table of `nerp.toml`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    domain: str | None = None


class TuningOptions(MethodOptions, GraphOptions):
    """The options that `run` and `fit` share."""

    tuner: TunerName | None = Field(
        None, description="How the model is tuned; by default the checkpoint's method, or else zeroshot."
    )
    checkpoint: str | None = Field(
        None,
        description="A tuned model's file, directory or hub name, to skip training; may contain {dataset} and {seed}.",
    )
    shots: NonNegativeInt = Field(16, description="Training images per base class.")
    validation: NonNegativeInt = Field(4, description="Labelled images per class that are held out for the correctors.")
    datasets: dict[str, DatasetOptions] = {}  # without a description, it does not become a flag

    @field_serializer("datasets")
    def _serialize_tables(self, tables: dict[str, DatasetOptions]) -> dict[str, Any]:
        return {name: table.model_dump(mode="json", exclude_unset=True) for name, table in tables.items()}

    @model_validator(mode="after")
    def _validate_method_options(self) -> Self:
        _check_consistency(self, "")
        for name in self.datasets:
            _check_consistency(self.resolve_for_dataset(name), f"[datasets.{name}]: ")
        return self

    @property
    def thresholds(self) -> tuple[float, float] | None:
        return None if self.tau is None or self.delta is None else (self.tau, self.delta)

    @property
    def prior_types(self) -> tuple[PriorOption, PriorOption]:
        """The types of the text prior and of the image prior."""
        return self.text_prior or self.prior, self.image_prior or self.prior

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        shortcuts = {name: getattr(self, name) for name in RECIPE_SHORTCUTS}
        return parse_assignments(self.set) | {name: value for name, value in shortcuts.items() if value is not None}

    def resolve_for_dataset(self, name: str) -> Self:
        """Return these options with the `[datasets.NAME]` table of `name` applied."""
        table = self.datasets.get(Path(name).name, DatasetOptions())
        table_settings = table.model_dump(exclude_unset=True)
        remaining = drop_overridden(table_settings, vars(self) | {"datasets": None})
        defaults = {key: field.default for key, field in type(self).model_fields.items() if key not in remaining}
        return self.model_copy(update=defaults | table_settings | {"set": self.set + table.set})


class RunOptions(TuningOptions, ClusterOptions, DataOptions):
    seeds: Annotated[list[Seed], NoDecode, BeforeValidator(_split_words)] = Field(
        [1, 2, 3], min_length=1, description="Seeds for the shots and for training."
    )
    protocol: Protocol = Field("base-to-novel", description="Which classes and datasets are tuned on and tested.")
    source: str = Field("imagenet", description="The dataset tuned on in the two transfer protocols.")
    limit: int | None = Field(None, ge=1, description="Test images per class; marks the run as partial.")
    evidence: Annotated[list[EvidenceOption], NoDecode, BeforeValidator(_split_words)] = Field(
        ["base", "pool", "novel-val"],
        description="The data that correctors may use, each reported separately: base, pool, novel-val, test-pool.",
    )
    calibration: Literal["auto", "paper"] = Field(
        "auto",
        description="How NeRP is calibrated; paper selects one tau and delta, and the edges, on validation labels.",
    )
    ablations: bool = Field(False, description="Also evaluate the paper's ablations.")
    arrays: str | None = Field(
        None,
        description="Your own model's features in a .npz file, instead of a tuner; may contain {dataset} and {seed}.",
    )
    name: str | None = Field(None, pattern=r"\S", max_length=100, description="A name for the run, for `nerp table`.")

    @field_validator("seeds")
    @classmethod
    def _deduplicate_seeds(cls, seeds: list[int]) -> list[int]:
        return list(dict.fromkeys(seeds))

    @model_validator(mode="after")
    def _validate_run_options(self) -> Self:
        if self.calibration == "paper" and self.thresholds:
            raise ValueError("calibration paper chooses tau and delta, so they cannot be given too")
        if self.calibration == "paper" and not self.validation:
            raise ValueError("calibration paper needs labelled validation images, but validation is 0")
        if self.arrays and (self.tuner or self.checkpoint):
            raise ValueError("arrays is a model of its own, so it takes no tuner or checkpoint")
        if self.arrays and self.protocol != "base-to-novel":
            raise ValueError("arrays contains one dataset's features, so it works with the base-to-novel protocol only")
        return self

    @property
    def needs_pool(self) -> bool:
        return "pool" in self.evidence or "novel-val" in self.evidence


class FitOptions(TuningOptions):
    backbone: str = Field(
        CLIP_BACKBONE,  # `load` replaces it; a graph stores only what differs from the other commands' defaults
        description=f"An open_clip name, a directory or a Hugging Face Hub name; by default {SIGLIP_2_BACKBONE}, "
        f"or {CLIP_BACKBONE} with a tuner, a checkpoint, pretrained or tau.",
    )
    train: Annotated[list[UserPath], NoDecode, BeforeValidator(to_list)] = Field(
        [],
        description="Labelled images: class directories, a manifest or Parquet. Later labels take precedence.",
    )
    pool: UserPath | None = Field(None, description="Unlabelled images: a directory, a manifest or Parquet.")
    pool_size: int = Field(50_000, ge=1, le=MAX_POOL_IMAGES, description="The maximum number of pool images to use.")
    class_balance: Annotated[str, BeforeValidator(_convert_path_to_string)] = Field(
        "unknown",
        description="The pool's class balance: unknown, even, or a CSV or JSON file of each class's expected fraction. "
        "A known balance allows a stronger correction.",
    )
    corrector: str = Field(
        "auto", description=f"One of {', '.join(CORRECTORS)}; auto selects the best for the available images."
    )
    validation: NonNegativeInt = Field(100, description=TuningOptions.model_fields["validation"].description)
    seed: Seed = Field(1, description="The seed for the shots and for training.")

    @field_validator("corrector")
    @classmethod
    def _validate_corrector(cls, name: str) -> str:
        if name not in ("auto", *CORRECTORS):
            raise ValueError(f"it should be auto or one of {', '.join(CORRECTORS)}")
        return name

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Load the options with `overrides`. The backbone is SigLIP 2, unless they set one or require CLIP."""
        options = super().load(**overrides)
        if "backbone" in options.model_fields_set or options.resolve_for_training_data(warn=False)._requires_clip():
            return options
        return options.model_copy(update={"backbone": SIGLIP_2_BACKBONE, "pretrained": SIGLIP_TAG})

    def _requires_clip(self) -> bool:
        return bool(
            self.tuner not in (None, "zeroshot")
            or self.checkpoint
            or ("pretrained" in self.model_fields_set and self.pretrained != SIGLIP_TAG)
            or self.thresholds  # which are in CLIP's logits
        )

    def resolve_for_training_data(self, *, warn: bool = True) -> Self:
        """Apply the `[datasets.NAME]` table of the first `train` or else of `classes`, and drop the other tables."""
        path = self.train[0] if self.train else self.classes
        name = get_table_name(path, self.datasets) if path else ""
        if warn:
            warn_of_similar_table(name, self.datasets)
        return self.resolve_for_dataset(name).model_copy(update={"datasets": {}})
