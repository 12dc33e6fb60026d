"""`embed` from Python."""

from __future__ import annotations

import os
import warnings
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cohorts.slide_list import Slides
from ..encoders.settings import EncoderSettings
from ..errors import InputError
from ..runs.run import Run
from ..slides.files import StrPath
from ..tiling.settings import TileSettings
from .extract import extract
from .presets import Tool, settle_model, settle_tiles
from .settings import ComputeSettings, CrewSettings
from .workers.messages import Target

if TYPE_CHECKING:
    from torch import nn


def embed(
    slides: Slides,
    out: StrPath,
    encoder: StrPath | nn.Module = "resnet50",
    *,
    preset: Tool | None = None,
    coords_from: StrPath | None = None,
    quiet: bool = False,
    redo: bool = False,
    **options: Any,
) -> Run:
    """Do what the command does, and open the run. `options` are its flags, as `max_background=0.5`.

    A module takes [N, 3, H, W], as `input_size`, `mean` and `std` say, and gives [N, width]. It runs in this
    process, on one device. Slides that fail give one warning, and are in the run's table.
    """
    is_module = not isinstance(encoder, str | os.PathLike)
    options |= {"module": encoder, "workers": 0} if is_module else {"encoder": str(encoder)}
    kinds: list[Any] = [TileSettings, EncoderSettings, ComputeSettings, CrewSettings]
    if unknown := options.keys() - {each.name for kind in kinds for each in fields(kind)}:
        raise InputError(f"embed has no option {min(unknown)!r}; see `tilestream embed --help`")
    if options.get("weights"):
        options["weights"] = Path(options["weights"])
    tiles, model, compute, workers = (
        kind(**{each.name: options[each.name] for each in fields(kind) if each.name in options}) for kind in kinds
    )
    lists = Path(coords_from) if coords_from else None
    target = Target(Path(out), settle_tiles(tiles, options, preset, lists, model), settle_model(model, preset))
    (summary,) = extract(slides, [target], compute, workers, lists, quiet, redo)
    if failed := summary.statuses["failed"]:
        warnings.warn(f"{failed} slides failed; see {target.out / 'slides.csv'}", stacklevel=2)
    return Run(target.out)
