"""Finds the model that --model names, and checks that it can be applied to another run."""

from pathlib import Path

from ...core.errors import InputError
from ...core.settings import flag
from ...runs.results.reader import MANIFEST, Result, default_output
from ...runs.run import Run
from ...runs.signature import region_rule
from ...tiling.settings import RegionSettings


def find_model(path: Path, kind: str) -> Result | None:
    """The result of the command `kind` at `path`, which is its folder or its run. None if there is no result."""
    for folder in (path, default_output(path, kind)):
        if (folder / MANIFEST).is_file():
            model = Result(folder, kind, as_model=True)
            if trained_in := model.facts.get("trained_in"):
                raise InputError(f"{folder} holds predictions and no model; give --model {trained_in}, which made them")
            return model
    return None


def open_model(path: Path, kind: str) -> Result:
    """As `find_model`, but a missing result is an error."""
    if not (model := find_model(path, kind)):
        raise InputError(
            f"{path} holds no model; give --model a result of `tilestream {kind}`, or the run that has one"
        )
    return model


def require_same_regions(model: Result, run: Run, regions: RegionSettings) -> None:
    """Refuses tiles that were chosen in another way than the tiles on which the model was trained."""
    trained_on, given = model.facts["region_rule"], region_rule(run, regions)
    if given != trained_on:
        raise InputError(
            f"the model was trained on {describe_region_rule(trained_on)}, but would be applied to "
            f"{describe_region_rule(given)}; choose the tiles in the same way as for the model"
        )


def describe_region_rule(rule: dict[str, str]) -> str:
    """For example "the whole tissue", or "tiles chosen by --annotations --classes tumor"."""
    if not rule:
        return "the whole tissue"
    flags = [flag(name) if value == "given" else f"{flag(name)} {value}" for name, value in rule.items()]
    return f"tiles chosen by {' '.join(flags)}"
