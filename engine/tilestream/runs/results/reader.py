"""Opens a finished result, and checks it against the runs and results that it was computed from."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...cohorts.tables import unescape_formula
from ...core.errors import InputError
from ..run import Run, read_json
from . import provenance, version_0_3 as old_results
from .questions import Facts

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
MANIFEST = "tilestream-result.json"
EDITABLE = (".csv", ".geojson")

_PLACES = {"cluster": "clusters", "heatmap": "heatmaps", "report": "report.html"}


def default_output(run: Path, command: str) -> Path:
    """Where a command writes without --out."""
    return run / _PLACES.get(command, command)


def result_folders(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        of_slides = ("slides", "masks", "tiles") if "run.json" in names else ()
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in of_slides)
        if MANIFEST in names:
            yield Path(folder)


class Result:
    """A finished analysis.

    Opening it as a result of one `kind` of command refuses it if what it was computed from has changed.
    With `run`, it must also have been computed from that run's tiles and features. `as_model` skips these
    checks for a caller that only applies its fitted model, which stays valid when its training run changes.
    """

    def __init__(self, path: Path, kind: str | None = None, *, run: Run | None = None, as_model: bool = False) -> None:
        if not (path / MANIFEST).is_file():
            remedy = f"run `tilestream {kind}` first" if kind else "give an analysis's --out folder"
            raise InputError(f"{path} holds no result; {remedy}")
        self.path, self.facts = path, read_json(path / MANIFEST)
        self.kind: str = self.facts.get("kind", "")
        """The command that made it."""
        self._old_checks: dict[Path, bool | None] = {}
        if self.facts.get("format") != FORMAT:
            raise InputError(f"{path} has result format {self.facts.get('format')}, not {FORMAT}; upgrade tilestream")
        if kind and self.kind != kind:
            raise InputError(f"{path} is a result of `{self.kind}`; give one of `tilestream {kind}`")
        if kind and not as_model:
            if fault := self.outdated(run):
                raise InputError(f"{path} is out of date: {fault}")
            for caution in self.cautions():
                print_note(f"{path}: {caution}")

    def __fspath__(self) -> str:
        """Lets a result be passed wherever its folder can."""
        return str(self.path)

    def json(self, name: str) -> Any:
        return read_json(self.path / name)

    def table(self, name: str, text: Iterable[str] = ()) -> pd.DataFrame:
        """Ids and the `text` columns stay text, whatever numbers they resemble."""
        import pandas as pd

        converters = dict.fromkeys(["slide_id", "patient_id", *text], unescape_formula)
        return pd.read_csv(self.path / name, converters=converters, keep_default_na=False, na_values=[""])

    @property
    def rejected(self) -> dict[str, str]:
        """The slides that were left out because they were rejected, each with the user's comment."""
        return rejected_in(self.facts)

    def source(self, kind: str) -> Path:
        """Returns the folder of the result that this was made from, also if it was kept under another name since."""
        return source_of(self.facts, self.path, kind)

    def source_was_set_aside(self, kind: str) -> bool:
        """Whether a result of another question has taken the place of the one that this was made from."""
        used = self.facts.get("sources", {}).get(kind)
        return bool(used) and self.source(kind) != next(provenance.candidates(used, self.path))

    def follows(self, source: Result) -> bool:
        """Whether this was made from that result as it is now."""
        return _follows(self.facts, source)

    def outdated(self, run: Run | None = None) -> str:
        """Says why, if a run or a result that this was computed from has changed. One that is gone proves nothing."""
        for kind in self.facts.get("sources", ()):
            if kind_of(path := self.source(kind)) != kind:
                continue
            if not self.follows(source := Result(path)):
                return f"`{kind}` was redone after `{self.kind}`; run `tilestream {self.kind}` again"
            if fault := source.outdated():
                return fault
        for number, recorded in enumerate(self.facts.get("runs", ())):
            found = run if run and not number else provenance.find_run(recorded, self.path)
            if found and (changed := provenance.changed_slides(recorded, found)):
                which = f" (slides that differ: {len(changed):,}, such as {changed[0]})"
                return self._fault(found, which, provenance.find_run(recorded, self.path))
        if (found := run or self._old_run) and self._is_old and self._matches_old(found) is False:
            return self._fault(found, "", self._old_run)
        return ""

    def _fault(self, run: Run, which: str, own: Run | None) -> str:
        remedy = f"run `tilestream {self.kind}` again"
        if own and own.path.resolve() != run.path.resolve():
            remedy += f", or give its run, {own.path}"
        return f"the tiles or features in {run.path} are not those that `{self.kind}` read{which}; {remedy}"

    @property
    def _is_old(self) -> bool:
        """Whether it was computed from features before results recorded their runs."""
        return "runs" not in self.facts and self.kind in old_results.KINDS_THAT_READ_FEATURES

    @property
    def _old_run(self) -> Run | None:
        name = _PLACES.get(self.kind, self.kind)
        return old_results.run_of(self, name) if self._is_old else None

    def _matches_old(self, run: Run) -> bool | None:
        if (key := run.path.resolve()) not in self._old_checks:
            self._old_checks[key] = old_results.matches(self, run)
        return self._old_checks[key]

    def cautions(self) -> list[str]:
        """Returns sentences on the changes that may matter, although the result is still true of what it read."""
        cautions = [changed] if (changed := self.changed_decisions()) else []
        for kind in dict.fromkeys(each.kind for each in self._ancestors() if each.changed_decisions()):
            cautions.append(
                f"This uses a result of `{kind}` that was made before slides were rejected or accepted again. "
                f"Run `tilestream {kind}` again, and then the steps that use it."
            )
        if self._is_old and not ((run := self._old_run) and self._matches_old(run)):
            cautions.append(
                f"An earlier version made this result and did not record its features. If any slide was embedded again "
                f"since, run `tilestream {self.kind}` again."
            )
        for kind in self.facts.get("sources", ()):
            if self.source_was_set_aside(kind):
                cautions.append(f"This belongs to an earlier result of `{kind}`, which is in {self.source(kind).name}.")
        for recorded in self.facts.get("input_files", ()):
            file = next(filter(Path.is_file, provenance.candidates(recorded, self.path)), None)
            if file and provenance.file_checksum(file) != recorded["checksum"]:
                cautions.append(
                    f"{file.name} was edited after `{self.kind}` read it, and this result does not include the edit."
                )
        for recorded in self.facts.get("runs", ())[:1]:
            if run := provenance.find_run(recorded, self.path):
                added = run.slide_digests().keys() - {*recorded["slides"], *recorded.get("unused", ())}
                if added:
                    cautions.append(f"Slides that the run gained after `{self.kind}` are not included: {len(added):,}.")
        return cautions

    def changed_decisions(self) -> str:
        """Returns sentences if it used slides that are rejected now, or left out slides that no longer are."""
        runs = [(each, provenance.find_run(each, self.path)) for each in self.facts.get("runs", ())]
        if (old_run := self._old_run) and (since := old_run.rejected()):
            runs = [({"slides": old_results.used_slides(self, old_run, since)}, old_run)]
        runs_now = [(recorded, run.rejected()) for recorded, run in runs if run]
        used = {name for recorded, rejected in runs_now for name in rejected if name in recorded["slides"]}
        left_out = {name for recorded, _ in runs_now for name in recorded.get("rejected", ())}
        changes = {
            "includes slides that were rejected after it was made": used - left_out,
            "leaves out slides that are no longer rejected": left_out.difference(*(each for _, each in runs_now)),
        }
        sentences = [f"This result {text} ({len(ids):,}, such as {min(ids)})." for text, ids in changes.items() if ids]
        return " ".join([*sentences, f"Run `tilestream {self.kind}` again."]) if sentences else ""

    def _ancestors(self) -> list[Result]:
        """The results that this was made from or whose model it applied, and theirs in turn."""
        found, waiting = {self.path.resolve(): self}, [self]
        while waiting:
            result = waiting.pop()
            folders = list(map(result.source, result.facts.get("sources", ())))
            if place := result.facts.get("applied_model"):
                folders += [each for each in provenance.candidates(place, result.path) if kind_of(each)][:1]
            for folder in (each.resolve() for each in folders):
                if folder not in found and kind_of(folder):
                    waiting.append(found.setdefault(folder, Result(folder)))
        return list(found.values())[1:]

    def is_users(self, name: str) -> bool:
        """Whether the user added or edited this file, which a rerun therefore keeps."""
        return (self.path / name).exists() and self.facts["files"].get(name) != editable_checksum(self.path / name)


def rejected_in(facts: Facts) -> dict[str, str]:
    return dict(sorted(item for run in facts.get("runs", ()) for item in run.get("rejected", {}).items()))


def kind_of(folder: Path) -> str:
    return Result(folder).kind if (folder / MANIFEST).is_file() else ""


def source_of(facts: Facts, folder: Path, kind: str) -> Path:
    recorded = next(provenance.candidates(facts["sources"][kind], folder))
    folders = (each for each in (recorded, *_kept_beside(recorded)) if kind_of(each) == kind)
    return next((each for each in folders if _follows(facts, Result(each))), recorded)


def _follows(facts: Facts, source: Result) -> bool:
    used = facts.get("sources", {}).get(source.kind)
    return bool(used) and source.facts["files"].get(used["file"]) == used["checksum"]


def _kept_beside(folder: Path) -> list[Path]:
    siblings = folder.parent.iterdir() if folder.parent.is_dir() else ()
    return sorted(each for each in siblings if each.name.startswith(f"{folder.name}."))


def editable_checksum(path: Path) -> int:
    """0 for a file that nobody edits."""
    return provenance.file_checksum(path) if path.suffix in EDITABLE else 0


def print_note(sentence: str) -> None:
    print(f"note: {sentence}", file=sys.stderr)
