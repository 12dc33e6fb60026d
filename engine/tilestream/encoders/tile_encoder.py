"""`load_encoder`: an encoder as an ordinary PyTorch module that includes its preprocessing."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ..cohorts.slide_list import Slides
from ..core.devices import DeviceLike, resolve_device
from ..core.errors import InputError
from ..core.settings import StrPath, errors_name_keywords
from ..slides.reader import to_rgb
from ..stream.tile_stream import TileStream
from .catalogue import default_tiles
from .checkpoint import EncoderCheckpoint, find_checkpoint
from .network import LoadedModel
from .settings import EncoderSettings, Pooling, Preprocessing
from .sources import load_model


@dataclass(frozen=True)
class ImageToTile:
    """Converts a PIL image to a uint8 tile [H, W, 3]. It holds no model, so it is cheap to send to loader workers."""

    preprocessing: Preprocessing

    def __call__(self, image: Image.Image) -> torch.Tensor:
        if not isinstance(image, Image.Image):
            raise InputError(f"transform takes a PIL image, not {type(image).__name__}; use PIL.Image.fromarray")
        # Transparent pixels, which OpenSlide returns where nothing was scanned, are white as they are in `embed`.
        image = Image.fromarray(to_rgb(np.asarray(image.convert("RGBA"))))
        if size := self.preprocessing.size:
            image = image.resize((size, size), Image.Resampling[self.preprocessing.filter.upper()])
        return torch.from_numpy(np.array(image))


class TileEncoder(nn.Module):
    """An encoder with its preprocessing, as `load_encoder` returns it. Call it on a batch of uint8 tiles."""

    def __init__(self, loaded: LoadedModel, settings: EncoderSettings, checkpoint: EncoderCheckpoint | None) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.name = loaded.name
        """The name that a run records for this encoder."""
        self.pooling = loaded.choose_pooling(settings)
        """`cls`, `mean` or `cls+mean`, or `auto` if the model does its own pooling."""
        self.preprocessing = loaded.preprocessing.overridden(settings)
        """The `size`, resize `filter`, centre `crop`, `mean` and `std` that are applied to the tiles."""
        self.transform = ImageToTile(self.preprocessing)
        """Converts one PIL image to a tile for this encoder. Use it as a dataset's transform."""
        self.backbone = loaded.with_pooling(self.pooling)
        """The model without its preprocessing. It maps normalised images [N, 3, H, W] to features."""
        self._tile_settings = checkpoint.tiles if checkpoint else default_tiles(settings)
        mean, std = torch.tensor(self.preprocessing.mean), torch.tensor(self.preprocessing.std)
        self.scale = nn.Buffer(1 / (255 * std), persistent=False)
        self.shift = nn.Buffer(-mean / std, persistent=False)
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return features [N, width] for uint8 RGB tiles [N, H, W, 3]. It resizes, crops and normalises them first."""
        if not torch.is_tensor(images) or images.dtype != torch.uint8 or images.ndim != 4 or images.shape[3] != 3:
            found = f"{images.dtype} {list(images.shape)}" if torch.is_tensor(images) else type(images).__name__
            raise InputError(
                f"the encoder takes a uint8 tensor [N, H, W, 3], not {found}; "
                "pass a batch's `images`, or stack the results of `transform`"
            )
        return self.backbone(self.normalise(self._resize(images).to(self.scale.device)))

    def stream(self, slides: Slides, **options: Any) -> TileStream:
        """Return a `TileStream` of the tiles that `embed` gives this encoder. `options` are those of `TileStream`."""
        defaults: dict[str, Any] = {"resize_to": self.preprocessing.size, "filter": self.preprocessing.filter}
        defaults |= self._tile_settings | {"device": self.scale.device}
        stream = TileStream(slides, **(defaults | options))
        if self.checkpoint and not options.get("stain_target"):
            stream.config = replace(stream.config, target=self.checkpoint.target)
        return stream

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Crop and normalise uint8 tiles that are already resized. The result, [N, 3, H, W], is for `backbone`."""
        if crop := self.preprocessing.crop:
            start = (images.shape[1] - crop) // 2
            images = images[:, start : start + crop, start : start + crop]
        return torch.addcmul(self.shift, images, self.scale).permute(0, 3, 1, 2)

    def _resize(self, images: torch.Tensor) -> torch.Tensor:
        size, filter = self.preprocessing.size, self.preprocessing.filter
        if size is None or images.shape[1:3] == (size, size):
            return images
        if filter == "lanczos":  # Not every supported PyTorch has this filter.
            return torch.stack([self.transform(Image.fromarray(tile)) for tile in images.cpu().numpy()])
        pixels = images.to(self.scale.device).permute(0, 3, 1, 2).float()
        # Like Pillow and the stream, this resizes the width and then the height, and rounds to 8 bits after each.
        for shape in (images.shape[1], size), (size, size):
            pixels = (
                nn.functional.interpolate(pixels, shape, mode=filter, antialias=True).add(0.5).floor().clamp(0, 255)
            )
        return pixels.byte().permute(0, 2, 3, 1)


def load_encoder(
    name: StrPath = EncoderSettings.encoder,
    weights: StrPath | None = None,
    *,
    pooling: Pooling = "auto",
    input_size: int | None = None,
    no_crop: bool = False,
    device: DeviceLike = "auto",
) -> TileEncoder:
    """Load an encoder as a `torch.nn.Module` that gives the same features as `embed`.

    The module is in float32 and in evaluation mode. Its weights are frozen until you call `requires_grad_()`.

    Args:
        name: A name from `tilestream encoders`, a timm name, a Hugging Face id, a folder, or FILE.py:FUNCTION.
        weights: A weights file or folder to load instead of downloading one.
        pooling: For a transformer, use its class token, the mean of its patch tokens, or both.
        input_size: Resize tiles to this many pixels, or not at all with 0. The default is the model's own size.
        no_crop: Give the model the whole tile even if its preprocessing crops the centre.
        device: auto, cpu, cuda or cuda:N.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"load_encoder takes a name or a path, not {type(name).__name__}; `embed` also takes a module")
    with errors_name_keywords():
        memory = resolve_device(device).memory
        file = Path(weights).expanduser() if weights else None
        settings = EncoderSettings(os.fspath(name), file, pooling=pooling, input_size=input_size, no_crop=no_crop)
        checkpoint = find_checkpoint(settings)
        encoder = TileEncoder(load_model(settings, checkpoint, pretrained=True), settings, checkpoint)
    return encoder.requires_grad_(False).to(memory)
