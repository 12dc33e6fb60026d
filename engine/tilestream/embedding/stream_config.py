"""From a command's settings and its encoder to what a stream makes, and what a run records of that."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..core.devices import Device
from ..encoders.encoder import Encoder
from ..runs.tile_lists import TileLists
from ..stream.plan import StreamConfig
from ..tiling.settings import TileSettings

# These let a slide be read at all, or choose its decoder. They do not change a finished slide.
_FREE_TO_CHANGE = ("slide_mpp", "upsample", "reader")


def make_stream_config(tiles: TileSettings, device: Device, coords_from: Path | None = None) -> StreamConfig:
    return StreamConfig.of(tiles, device, tiles_of=TileLists(coords_from) if coords_from else None)


def adapt_to_encoder(config: StreamConfig, encoder: Encoder) -> StreamConfig:
    """To deliver what the encoder takes."""
    preprocessing, size = encoder.preprocessing, config.settings.size
    if encoder.checkpoint and not config.settings.stain_target:
        config = replace(config, target=encoder.checkpoint.target)
    return replace(config, size=preprocessing.size or size, filter=preprocessing.filter)


def stored_settings(config: StreamConfig) -> dict[str, Any]:
    """What must stay the same when a run resumes."""
    tiles = config.settings
    settings = {name: value for name, value in asdict(tiles).items() if name not in _FREE_TO_CHANGE}
    settings |= tiles.stored()
    settings |= {"max_background": tiles.background_limit, "stain_target": asdict(config.target)}
    if config.tiles_of or tiles.scale == "level-0":
        settings["mpp"] = None
    return settings | {"coords_from": "given" if config.tiles_of else None}
