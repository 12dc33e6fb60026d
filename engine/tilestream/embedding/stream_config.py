"""Builds a stream's config from a job's settings and its encoder, and says which settings a run stores."""

from dataclasses import asdict, replace
from typing import Any

from ..cohorts.settings import TableLike
from ..core.devices import Device
from ..encoders.encoder import Encoder
from ..runs.tile_lists import TableTileLists, open_tile_lists
from ..stream.plan import StreamConfig
from ..tiling.settings import TileSettings

# These let a slide be read at all, or choose its decoder. They do not change a finished slide.
_FREE_TO_CHANGE = ("slide_mpp", "upsample", "reader")


def make_stream_config(tiles: TileSettings, device: Device, coords_from: TableLike | None = None) -> StreamConfig:
    return StreamConfig.of(tiles, device, tiles_of=None if coords_from is None else open_tile_lists(coords_from, tiles))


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
    return settings | {"coords_from": "given" if config.tiles_of else None}
