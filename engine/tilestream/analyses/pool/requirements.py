"""Checks that a run's features are those that a slide encoder was trained on."""

import shlex
from collections.abc import Sequence

from ...core.errors import InputError
from ...encoders.catalogue import NAMED_ENCODERS, NamedEncoder, find_named
from ...encoders.settings import EncoderSettings
from ...encoders.slide_catalogue import SLIDE_ENCODERS, NamedSlideEncoder
from ...runs.exchange.exporters import our_encoder_name
from ...runs.run import Run
from ...runs.signature import UNKNOWN_ENCODER

# Scanners at one magnification differ in pixel size, and tools that cut by magnification keep that difference.
_TOLERANCE_AT_SAME_PIXELS, _TOLERANCE = 0.2, 0.05


def slide_encoder_for(method: str, run: Run, slide_ids: Sequence[str]) -> NamedSlideEncoder:
    """Return the variant of a slide encoder for this run's features, or raise with the command that makes them."""
    variants, name = SLIDE_ENCODERS[method], our_encoder_name(run.encoder["name"], run.info["settings"])
    used = find_named(EncoderSettings(name))
    variant = next((each for each in variants if used and each.tile_encoder == used.name), None)
    wanted = NAMED_ENCODERS[(variant or variants[0]).tile_encoder]
    if variant:
        fault = _feature_fault(run, wanted) or _tile_fault(run, slide_ids, wanted)
        if not fault:
            return variant
    else:
        fault = f"features of {' or '.join(each.tile_encoder for each in variants)}, but {run.path} has those of {name}"
    out = shlex.quote(f"{run.path.resolve()}-{wanted.name}")
    command = (
        f"tilestream embed SLIDES --out {out} --encoder {wanted.name} --size {wanted.tile_size} --mpp {wanted.mpp:g}"
    )
    naming = ", or name their encoder with `tilestream import --encoder`" if name == UNKNOWN_ENCODER else ""
    raise InputError(f"{method} needs {fault}; run `{command}` and pool that run{naming}")


def _feature_fault(run: Run, wanted: NamedEncoder) -> str:
    """An imported run knows only the width."""
    expected = {"width": wanted.width, "pooling": wanted.pooling, "size": wanted.preprocessing.size}
    for key, value in expected.items():
        if (found := run.encoder.get(key, value)) != value:
            what = "input size" if key == "size" else key
            return f"features of {wanted.name} with the {what} {value}, but {run.path} has {found}"
    return ""


def _tile_fault(run: Run, slide_ids: Sequence[str], wanted: NamedEncoder) -> str:
    microns = wanted.tile_size * wanted.mpp
    tolerance = _TOLERANCE_AT_SAME_PIXELS if run.info["settings"]["size"] == wanted.tile_size else _TOLERANCE
    for slide_id in slide_ids:
        record = run.usable_record(slide_id)
        if abs((found := record["tile_side"] * record["slide_mpp"]) / microns - 1) > tolerance:
            return (
                f"tiles of {microns:.0f} µm ({wanted.tile_size} px at {wanted.mpp:g} µm/px), "
                f"but those of {slide_id} in {run.path} are {found:.0f} µm"
            )
    return ""
