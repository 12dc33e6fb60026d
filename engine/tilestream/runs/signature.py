"""What a run's features mean. A model that was fitted on one run may score another only if the two agree."""

from collections.abc import Iterable
from typing import Any

from ..core.errors import InputError
from ..tiling.settings import RegionSettings
from .copies import content_of
from .probe import same_output
from .run import Run

Signature = dict[str, Any]

_OF_ENCODER = ("width", "weights_sha256", "pooling", "size", "filter", "mean", "std", "crop", "probe")
_OF_TILES = ("size", "mpp", "stain", "stain_target", "icc")
_PROBE, _IMPORTED_FILES = "encoder probe", "imported files"
_STORED_FILES = 16
_LARGEST_TILE_RATIO = 1.2

UNKNOWN_ENCODER = "unknown"
"""The name of an imported run's encoder when neither the files nor the user gave one."""


def signature(run: Run) -> Signature:
    """Describe the run's encoder and tiles as plain JSON. What an imported run does not know is left out."""
    encoder, settings = run.encoder, run.info["settings"]
    found = {f"encoder {name}": encoder[name] for name in _OF_ENCODER if name in encoder}
    found |= {name: settings[name] for name in _OF_TILES if settings.get(name) is not None}
    if found.get("stain") == "none":
        found.pop("stain_target", None)
    if "mpp" not in found and (known := sorted(each["mpp"] for each in run.each_record() if each["mpp"])):
        found["mpp"] = known[len(known) // 2]
    if encoder["name"] == UNKNOWN_ENCODER:
        done = [content_of(record) for record in run.records() if record["status"] == "done"]
        found[_IMPORTED_FILES] = done[:_STORED_FILES]
    return {"encoder": encoder["name"]} | found


def require_same_features(fitted_on: Signature, run: Run) -> None:
    own = signature(run)
    # A checkpoint is named after its folder, which may have moved.
    skipped = {"encoder"} if fitted_on.get("encoder weights_sha256") and own.get("encoder weights_sha256") else set()
    skipped |= {_PROBE, _IMPORTED_FILES}
    if differences := [
        f"{name} {str(own[name])[:24]} (the model's: {str(value)[:24]})"
        for name, value in fitted_on.items()
        if name in own.keys() - skipped and not _is_same(name, value, own[name])
    ]:
        raise InputError(f"{run.path} has another {', '.join(differences)}; embed its slides as the model's were")
    if not same_output(fitted_on.get(_PROBE), own.get(_PROBE)):
        raise InputError(
            f"the encoder of {run.path} gives other features than the model's for the same image, "
            "so their code differs; embed its slides as the model's were"
        )
    # Only a shared feature file shows that two unnamed encoders are the same.
    if own["encoder"] == UNKNOWN_ENCODER and set(fitted_on.get(_IMPORTED_FILES, ())).isdisjoint(
        map(content_of, run.each_record())
    ):
        raise InputError(
            f"neither {run.path} nor the model names its encoder, so they may differ; "
            "import both sets of features again with --encoder NAME, and fit the model again"
        )


def require_one_tile_size(run: Run, slide_ids: Iterable[str]) -> None:
    """Refuse slides whose tiles differ in physical size by over 20%, since a model could learn the scanner."""
    microns = sorted(
        (record["tile_side"] * record["slide_mpp"], record["slide_id"])
        for record in filter(None, map(run.record, slide_ids))
        if record["status"] == "done" and record["tile_side"] and record["slide_mpp"]
    )
    if microns and microns[-1][0] > _LARGEST_TILE_RATIO * microns[0][0]:
        (smallest, first), (largest, last) = microns[0], microns[-1]
        raise InputError(
            f"the tiles of {run.path} differ in physical size, from {smallest:.0f} µm ({first}) to {largest:.0f} µm "
            f"({last}); embed the slides at one --mpp, or list only slides of one magnification in the table"
        )


def region_rule(run: Run, regions: RegionSettings) -> dict[str, str]:
    """Return the options that restrict the tiles, both those used for embedding and those in `regions`."""
    before, now = run.info["settings"] | {"masks": None}, regions.stored()
    names = ("annotations", "classes", "exclude_classes", "keep", "masks")
    given = {name: {str(each[name]).casefold() for each in (before, now) if each.get(name)} for name in names}
    return {name: " and ".join(sorted(values)) for name, values in given.items() if values}


def _is_same(name: str, first: Any, second: Any) -> bool:
    return abs(first / second - 1) <= 0.05 if name == "mpp" else bool(first == second)
