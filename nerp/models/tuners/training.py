"""The training loop of all tuners."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import torch
from torch import Tensor

from nerp.backbones.model import Clip
from nerp.errors import NerpError
from nerp.models.tuners.base import Prompts, Tuner
from nerp.utils.arrays import Ints
from nerp.utils.files import write_atomically

SAVE_INTERVAL_SECONDS = 15

# Maps the first epoch, and the sample indices [epochs, steps, batch] from then on, to each step's images on the device.
BatchLoader = Callable[[int, Ints], Iterator[Tensor]]


class Trainer:
    """Trains a tuner in place. Resuming from `checkpoint_path` gives the same weights as an uninterrupted run."""

    def __init__(
        self, tuner: Tuner, clip: Clip, prompts: Prompts, labels: Ints, seed: int, checkpoint_path: Path
    ) -> None:
        self.tuner = tuner.to(clip.device)
        self.clip = clip.to_mixed_precision()
        self.prompts = prompts
        self.labels = labels
        self.seed = seed
        self.checkpoint_path = checkpoint_path
        self.batch_size = min(tuner.recipe.batch, len(labels))
        self.steps_per_epoch = len(labels) // self.batch_size  # a short last batch is dropped
        self.optimizer = _create_optimizer(tuner, clip.device)
        self.scaler = torch.amp.GradScaler(clip.device.type, enabled=clip.dtype == torch.float16)
        self.epoch = 0
        self.averaged_parameters: dict[str, Tensor] = {}
        tuner.initialize_from_backbone(clip, prompts)
        self._load_checkpoint()

    def run_steps(
        self, load_batches: BatchLoader, run_step: Callable[[Tensor, Tensor], None] | None = None
    ) -> Iterator[None]:
        """Train the remaining epochs, yielding after each step. `run_step` replaces the method of that name."""
        run_step = run_step or self.run_step
        schedule = self._sample_schedule()
        batches = load_batches(self.epoch, schedule)
        last_save_time = time.monotonic()
        for epoch_labels in torch.from_numpy(self.labels[schedule]).to(self.clip.device):
            self.optimizer.param_groups[0]["lr"].fill_(self.tuner.recipe.compute_learning_rate(self.epoch))
            for labels in epoch_labels:
                run_step(next(batches), labels)
                yield
            self._end_epoch()
            if time.monotonic() - last_save_time >= SAVE_INTERVAL_SECONDS:
                self._save_checkpoint()
                last_save_time = time.monotonic()
        if self.averaged_parameters:
            self.tuner.load_state_dict(self.averaged_parameters)

    def run_step(self, images: Tensor, labels: Tensor) -> None:
        """Update the parameters on one batch. After the first call, shapes are static and nothing synchronizes."""
        loss = self.tuner.compute_loss(self.clip, images, labels, self.prompts)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _sample_schedule(self) -> Ints:
        """Return the sample indices [epochs, steps, batch] of the remaining epochs."""
        epochs = range(self.epoch, self.tuner.recipe.epochs)
        sample_count = self.steps_per_epoch * self.batch_size
        generators = [np.random.default_rng([self.seed, epoch]) for epoch in epochs]
        orders = [generator.permutation(len(self.labels))[:sample_count] for generator in generators]
        return np.array(orders, np.int64).reshape(len(epochs), self.steps_per_epoch, self.batch_size)

    def _end_epoch(self) -> None:
        parameters = self.tuner.state_dict()
        if not torch.cat([tensor.flatten() for tensor in parameters.values()]).isfinite().all():
            raise NerpError(f"Training diverged in epoch {self.epoch + 1}; try a lower rate with --set rate=VALUE.")
        epoch_weights = self.tuner.compute_epoch_weights()
        if epoch_weights is not None:
            weight = float(epoch_weights[self.epoch])
            for name, tensor in parameters.items():
                self.averaged_parameters[name] = self.averaged_parameters.get(name, 0) + weight * tensor
        self.epoch += 1

    def _save_checkpoint(self) -> None:
        state = {
            "tuner": self.tuner.state_dict(),
            "optimiser": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "epoch": self.epoch,
            "average": self.averaged_parameters,
        }
        with write_atomically(self.checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(state, file)

    def _load_checkpoint(self) -> None:
        try:
            state = torch.load(self.checkpoint_path, map_location=self.clip.device, weights_only=True)
        except (OSError, EOFError, RuntimeError, UnpicklingError):  # missing or corrupt: start from epoch 0
            return
        self.tuner.load_state_dict(state["tuner"])
        # The stored hyperparameters are ignored: they depend on the device, and the recipe determines the rest.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimiser"]["state"]})
        self.scaler.load_state_dict(state["scaler"])
        self.epoch = state["epoch"]
        self.averaged_parameters = state["average"]


def _create_optimizer(tuner: Tuner, device: torch.device) -> torch.optim.Optimizer:
    """Create a fused optimizer, which skips a step that overflowed in fp16 without synchronizing."""
    recipe = tuner.recipe
    learning_rate = torch.zeros((), device=device)  # a CUDA graph would keep the first value of a float
    options = {"lr": learning_rate, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimiser != "sgd":
        optimizer_type = torch.optim.AdamW if recipe.optimiser == "adamw" else torch.optim.Adam
        return optimizer_type(tuner.parameters(), betas=(recipe.momentum, 0.999), eps=recipe.epsilon, **options)
    optimizer = torch.optim.SGD(tuner.parameters(), momentum=recipe.momentum, **options)
    for parameter in tuner.parameters():  # torch leaves this buffer uninitialized if it skips the first step
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
