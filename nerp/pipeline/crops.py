"""The batches of random crops that a tuner trains on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from nerp.backbones import dataloader
from nerp.data.dataset import HashedImages
from nerp.errors import NerpError
from nerp.images.decode import Augmentation, View
from nerp.models.tuned_model import TunedModel
from nerp.utils.arrays import Floats, Ints
from nerp.utils.unreadable import Unreadable

MAX_DECODED_BYTES = 2 << 30  # about 2,800 images of 500 × 375
BYTES_PER_PIXEL = 4  # Pillow pads RGB


def decode_shots(paths: Sequence[str]) -> dict[str, Image.Image]:
    """Decode `paths` in order until `MAX_DECODED_BYTES` is reached. The other files are decoded in every epoch."""
    images = {}
    total_bytes = 0
    for path, image in zip(paths, dataloader.read_images(paths), strict=True):
        if isinstance(image, Unreadable):
            raise _build_unreadable_error(path, image)
        total_bytes += BYTES_PER_PIXEL * image.width * image.height
        if total_bytes > MAX_DECODED_BYTES:
            break
        images[path] = image
    return images


@dataclass(frozen=True)
class CropLoader:
    """A `BatchLoader` of pixels. A crop depends only on the image, the seed and the epoch."""

    model: TunedModel
    shots: HashedImages
    seed: int
    device: torch.device
    decoded_images: Mapping[str, Image.Image]

    def __call__(self, first_epoch: int, schedule: Ints) -> Iterator[Tensor]:
        views = []
        for epoch, epoch_indices in enumerate(schedule, first_epoch):
            views += [self._create_view(index, epoch) for index in epoch_indices.ravel()]
        paths = iter(self.shots.paths[schedule.ravel()])
        preprocess = self.model.backbone.preprocess
        batch_size = schedule.shape[-1]
        buffered = torch.empty(0, dtype=torch.uint8, device=self.device)
        for pixels, errors in dataloader.load_batches(views, preprocess, self.device):
            for error, path in zip(errors, paths, strict=False):
                if error is not None:
                    raise _build_unreadable_error(path, error)
            buffered = torch.cat([buffered, pixels.to(self.device, non_blocking=True)])
            while len(buffered) >= batch_size:
                yield buffered[:batch_size]
                buffered = buffered[batch_size:]

    def _create_view(self, index: int, epoch: int) -> View:
        path = self.shots.paths[index]
        augmentation = Augmentation(f"{self.shots.digests[index]}/{self.seed}/{epoch}", self.model.recipe.crop_area)
        return self.decoded_images.get(path, path), augmentation


@dataclass(frozen=True)
class FeatureLoader:
    """A `BatchLoader` for a frozen image tower. The epochs cycle through `features` [views, N, D] of fixed crops."""

    features: Floats
    device: torch.device

    def __call__(self, first_epoch: int, schedule: Ints) -> Iterator[Tensor]:
        features = torch.from_numpy(self.features).to(self.device)
        for epoch, epoch_indices in enumerate(torch.from_numpy(schedule).to(self.device), first_epoch):
            yield from features[epoch % len(features), epoch_indices]


def _build_unreadable_error(path: str, unreadable: Unreadable) -> NerpError:
    return NerpError(f"The training image {path} can no longer be read: {unreadable.reason}.")
