"""Builds a stream's config from a job's settings and its encoder, and says which settings a run stores."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ..cohorts.settings import TableLike
from ..core.devices import Device
from ..encoders.encoder import Encoder
from ..runs.tile_lists import TableTileLists, open_tile_lists
from ..stream.plan import StreamConfig
from ..tiling.settings import TileSettings
from .workers.messages import RunSpec

# These let a slide be read at all, or choose its decoder. They do not change a finished slide.
_FREE_TO_CHANGE = ("slide_mpp", "upsample", "reader")
_PIXELS_PER_BATCH_WITHOUT_ENCODER = 256**3


@dataclass(frozen=True)
class PreparedRun:
    """The stream and the loaded encoder that make one run, and what run.json records of them."""

    stream: StreamConfig
    encoder: Encoder | None
    batch_size: int
    settings: dict[str, Any]
    description: dict[str, Any] | None

    @property
    def stream_key(self) -> str:
        """Runs with the same key take the same pixels, so one stream can feed them all."""
        return repr((self.stream.settings, self.stream.target, self.stream.size, self.stream.filter))


def make_stream_config(
    tiles: TileSettings, device: Device, coords_from: TableLike | None = None, min_focus: float | None = None
) -> StreamConfig:
    tile_lists = None if coords_from is None else open_tile_lists(coords_from, tiles)
    return StreamConfig.of(tiles, device, tiles_of=tile_lists, min_focus=min_focus)


def prepare_run(spec: RunSpec, stream: StreamConfig, batch_size: int | None) -> PreparedRun:
    """Load the run's encoder, if it has one, and adapt the stream and the batch size to it."""
    encoder, description, device = None, None, stream.destination
    if spec.model:
        with device.selected():
            encoder = Encoder(spec.model, device)
            stream = adapt_to_encoder(stream, encoder)
            batch_size = batch_size or encoder.batch_size(stream.settings.size)
            blank = torch.zeros((1, stream.size, stream.size, 3), dtype=torch.uint8)
            description = encoder.describe(stream.settings.size) | {"width": encoder(blank, batch_size).shape[1]}
    batch_size = batch_size or max(1, _PIXELS_PER_BATCH_WITHOUT_ENCODER // stream.size**2)
    return PreparedRun(stream, encoder, batch_size, stored_settings(stream) | {"images": spec.images}, description)


def adapt_to_encoder(config: StreamConfig, encoder: Encoder) -> StreamConfig:
    """Make the stream deliver the size, resizing filter and stain target that the encoder expects."""
    preprocessing, size = encoder.preprocessing, config.settings.size
    if encoder.checkpoint and not config.settings.stain_target:
        config = replace(config, target=encoder.checkpoint.target)
    return replace(config, size=preprocessing.size or size, filter=preprocessing.filter)


def stored_settings(config: StreamConfig) -> dict[str, Any]:
    """Return the settings that must stay the same when a run resumes."""
    tiles = config.settings
    settings = {name: value for name, value in vars(tiles).items() if name not in _FREE_TO_CHANGE}
    settings |= tiles.stored()
    settings |= {"max_background": tiles.background_limit, "stain_target": asdict(config.target)}
    has_given_side = config.tiles_of is not None and not isinstance(config.tiles_of, TableTileLists)
    if has_given_side or tiles.scale == "level-0":
        settings["mpp"] = None
    return settings | {"coords_from": "given" if config.tiles_of else None, "min_focus": config.min_focus or None}
