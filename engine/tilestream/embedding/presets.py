"""Other tools' tile geometry, resizing and pooling, as data."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..cohorts.settings import TableLike
from ..core.errors import InputError
from ..encoders.catalogue import default_tiles, find_named
from ..encoders.settings import EncoderSettings, Pooling
from ..runs.settings import Tool
from ..tiling.settings import TileSettings


@dataclass(frozen=True)
class Preset:
    tiles: dict[str, Any]
    pooling: dict[str, Pooling] = field(default_factory=dict)
    """The keys are parts of encoder names. Other transformers give their class token."""
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """`EncoderSettings` for the named encoders that the tool resizes differently from our default."""
    uses_encoders_tile_size: bool = False


PRESETS: dict[str, Preset] = {
    "trident": Preset(
        {"size": 256, "mpp": 0.5, "scale": "trident"},
        pooling={"virchow": "cls+mean"},
        # Trident gives Lunit's model timm's evaluation transform, which keeps the central 90% of a tile.
        inputs={"resnet50": {"input_size": 224}, "lunit-vits8": {"input_size": 224, "crop_from": 248}},
        uses_encoders_tile_size=True,
    ),
    "clam": Preset({"size": 256, "scale": "level-0"}, inputs={"resnet50": {"input_size": 224}}),
    "stamp": Preset({"size": 224, "mpp": 256 / 224, "scale": "exact"}),
}


def resolve_tile_settings(
    tiles: TileSettings,
    given: Collection[str],
    preset: Tool | None = None,
    coords_from: TableLike | None = None,
    model: EncoderSettings | None = None,
) -> TileSettings:
    """Combine, in order of priority: the `given` flags, `coords_from`, the preset, and the encoder's own tiles."""
    defaults = _encoders_tiles(model) if model else {}
    if preset or coords_from is not None:
        defaults |= (PRESETS[preset].tiles if preset else {}) | {"overlap": 0.0}
    if preset and model and PRESETS[preset].uses_encoders_tile_size:
        defaults |= default_tiles(model)
    if coords_from is not None:
        from ..runs.tile_lists import is_tile_table, open_tile_lists

        defaults["max_background"] = 1.0
        if "overlap" in given:
            raise InputError("--coords-from sets the positions of the tiles; leave out --overlap")
        if not is_tile_table(coords_from):
            if "mpp" in given:
                raise InputError("this --coords-from sets the physical size of the tiles; leave out --mpp")
            defaults["size"] = open_tile_lists(coords_from, tiles).size() or defaults.get("size", tiles.size)
    if preset == "clam" and "mpp" in given:
        raise InputError("--preset clam cuts level 0 without resizing; leave out --mpp")
    return replace(tiles, **{name: value for name, value in defaults.items() if name not in given})


def _encoders_tiles(model: EncoderSettings) -> dict[str, Any]:
    if Path(model.encoder).expanduser().exists():
        from ..encoders.checkpoint import find_checkpoint  # This imports PyTorch, which is slow.

        if checkpoint := find_checkpoint(model):
            return dict(checkpoint.tiles)
    return default_tiles(model)


def resolve_encoder_settings(model: EncoderSettings, preset: Tool | None) -> EncoderSettings:
    if not preset:
        return model
    tool, named = PRESETS[preset], find_named(model)
    poolings = (pooling for name, pooling in tool.pooling.items() if name in model.encoder.lower())
    inputs = tool.inputs.get(named.name, {}) if named and model.input_size is None else {}
    return replace(model, token_pooling=next(poolings, "cls"), **inputs)
