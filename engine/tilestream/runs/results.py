"""An analysis's folder. It appears whole or not at all.

Its `tilestream-result.json` says which question it answers and what it was computed from. A result of another
question is never replaced, and a result whose inputs have changed is never read as if it were current.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cohorts.tables import to_csv, unguarded
from ..errors import InputError
from ..safe_files import remove_abandoned, replace_folder, unfinished_name, write_synced
from . import old_results, provenance
from .questions import Facts, changed_settings, question_checksum, suffix_for
from .run import Run, read_json

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
MANIFEST = "tilestream-result.json"
EDITABLE = (".csv", ".geojson")

_PLACES = {"cluster": "clusters", "heatmap": "heatmaps", "report": "report.html"}
_FILTER_TABLE = "slides.csv"


def usual_place(run: Path, command: str) -> Path:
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
                tell(f"{path}: {caution}")

    def json(self, name: str) -> Any:
        return read_json(self.path / name)

    def table(self, name: str, text: Iterable[str] = ()) -> pd.DataFrame:
        """Ids and the `text` columns stay text, whatever numbers they resemble."""
        import pandas as pd

        converters = dict.fromkeys(["slide_id", "patient_id", *text], unguarded)
        return pd.read_csv(self.path / name, converters=converters, keep_default_na=False, na_values=[""])

    def source(self, kind: str) -> Path:
        """Returns the folder of the result that this was made from, also if it was kept under another name since."""
        return _source_of(self.facts, self.path, kind)

    def source_was_set_aside(self, kind: str) -> bool:
        """Whether a result of another question has taken the place of the one that this was made from."""
        return self.source(kind) != next(provenance.candidates(self.facts["sources"][kind], self.path))

    def follows(self, source: Result) -> bool:
        """Whether this was made from that result as it is now."""
        return _follows(self.facts, source)

    def outdated(self, run: Run | None = None) -> str:
        """Says why, if a run or a result that this was computed from has changed. One that is gone proves nothing."""
        for kind in self.facts.get("sources", ()):
            if _kind_of(path := self.source(kind)) != kind:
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
        return old_results.run_of(self.path, self.facts, name) if self._is_old else None

    def _matches_old(self, run: Run) -> bool | None:
        if (key := run.path.resolve()) not in self._old_checks:
            self._old_checks[key] = old_results.matches(self.path, self.facts, run)
        return self._old_checks[key]

    def cautions(self) -> list[str]:
        """Returns sentences on the changes that may matter, although the result is still true of what it read."""
        cautions = []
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

    def is_users(self, name: str) -> bool:
        """Whether the user added or edited this file, which a rerun therefore keeps."""
        return (self.path / name).exists() and self.facts["files"].get(name) != _checksum(self.path / name)


class Draft:
    """A result that is being written. `facts` go into its manifest."""

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self.facts = folder, facts

    def file(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def made_from(self, source: Result, name: str) -> None:
        """Records the table of another result on which this rests, by a path that holds when the run moves."""
        path = provenance.relative_path(source.path, self.folder)
        used = {"path": path, "file": name, "checksum": source.facts["files"][name]}
        self.facts.setdefault("sources", {})[source.kind] = used

    def used_slides(self, slide_ids: Iterable[str]) -> None:
        """Says that only these slides were read, so that a change to another one does not outdate the result."""
        used = set(slide_ids)
        for run in self.facts["runs"]:
            run["unused"] = sorted({*run["slides"], *run.get("unused", ())} - used)
            run["slides"] = {slide_id: digest for slide_id, digest in run["slides"].items() if slide_id in used}

    def ask(self, **question: Any) -> None:
        """Adds to the question what the settings do not hold, such as the tables or the label that was found."""
        for name, value in question.items():
            if paths := provenance.paths_in(value):
                value = [provenance.relative_path(path, self.folder) for path in paths]
                self.facts["input_files"] += [
                    provenance.place_of(path, self.folder) | {"checksum": provenance.file_checksum(path)}
                    for path in paths
                    if path.is_file()
                ]
            self.facts["question"][name] = value
            if name == "model" and paths:
                # The same folder holds a model of another question after that was fitted there.
                folders = (paths[0], usual_place(paths[0], self.facts["kind"]))
                models = (Result(folder) for folder in folders if _kind_of(folder))
                self.facts["question"]["model_question"] = next(
                    (question_checksum(each.facts) for each in models), None
                )

    def replaces(self, out: Path) -> Result | None:
        """Returns the result in `out` if it answers the same question, so that this one will take its place."""
        if _kind_of(out) and not _differences(earlier := Result(out), _as_json(self.facts), self.folder):
            return earlier
        return None

    def json(self, name: str, value: Any) -> None:
        write_synced(self.file(name), json.dumps(_as_json(value), indent=2).encode() + b"\n")

    def table(self, name: str, frame: pd.DataFrame) -> None:
        cells = frame.astype(object).where(frame.notna(), "")
        write_synced(self.file(name), to_csv([frame.columns, *cells.itertuples(index=False)]))


@contextmanager
def writing_result(
    out: Path, kind: str, *settings: Any, runs: Sequence[Run] = (), question: Mapping[str, Any] | None = None
) -> Iterator[Draft]:
    """Writes a result to `out` on success. `runs` are those whose tiles or features the analysis reads.

    The question is the `settings`, the `runs`, the results that it is made from, and `question`. An earlier result of
    the same question is replaced, except for the files that the user added or edited. One of another question is
    kept beside the new one.
    """
    out = out.resolve()
    if out.exists() and not (out.is_dir() and (_kind_of(out) == kind or not any(out.iterdir()))):
        raise InputError(f"{out} exists and is not a result of `{kind}`; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(out.parent)
    facts = {"format": FORMAT, "kind": kind, "version": version("tilestream")}
    facts["settings"] = {name: value for each in settings for name, value in asdict(each).items()}
    draft = Draft(unfinished_name(out.parent), facts | {"question": {}, "input_files": []})
    draft.folder.mkdir()
    try:
        # The digests are taken first, so that a slide which changes during the analysis outdates the result.
        distinct = {run.path.resolve(): run for run in runs}.values()
        draft.facts["runs"] = [provenance.describe_run(run, draft.folder) for run in distinct]
        draft.ask(**{name: value for name, value in facts["settings"].items() if provenance.paths_in(value)})
        draft.ask(**question or {})
        if (keep := facts["settings"].get("keep")) and _kind_of(Path(keep)) == "filter":
            chooser = Result(Path(keep), "filter")
            if kind != "filter":  # A filter may take the place of the one that chose its tiles.
                draft.made_from(chooser, _FILTER_TABLE)
        yield draft
        draft.json(MANIFEST, draft.facts | {"files": _checksums(draft.folder)})
        if earlier := draft.replaces(out):
            _carry_over(earlier, draft, _users_files(earlier))
        elif _kind_of(out):
            earlier, later = Result(out), Result(draft.folder)
            # The user's files stay with their result. Those that this command was given are needed here too.
            given = {each["absolute"] for each in later.facts["input_files"]}
            _carry_over(earlier, draft, [name for name in _users_files(earlier) if str(out / name) in given])
            _keep_beside(earlier, suffix_for(_differences(earlier, later.facts, later.path)))
        shutil.rmtree(replace_folder(out, draft.folder), ignore_errors=True)
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)


def _differences(earlier: Result, facts: Facts, folder: Path) -> Facts:
    """Returns how the question of `earlier` differs from that of the result with these facts in this folder."""
    changed = dict[str, Any]()
    for kind in sorted(earlier.facts.get("sources", {}).keys() & facts.get("sources", {}).keys()):
        old, new = earlier.source(kind), _source_of(facts, folder, kind)
        if old != new:
            is_readable = _kind_of(old) == _kind_of(new) == kind
            changed |= _differences(Result(old), Result(new).facts, new) if is_readable else {kind: old.name}
    return changed | changed_settings(earlier.facts, facts)


def _source_of(facts: Facts, folder: Path, kind: str) -> Path:
    recorded = next(provenance.candidates(facts["sources"][kind], folder))
    folders = (each for each in (recorded, *_kept_beside(recorded)) if _kind_of(each) == kind)
    return next((each for each in folders if _follows(facts, Result(each))), recorded)


def _follows(facts: Facts, source: Result) -> bool:
    used = facts.get("sources", {}).get(source.kind)
    return bool(used) and source.facts["files"].get(used["file"]) == used["checksum"]


def _keep_beside(earlier: Result, suffix: str) -> None:
    """Renames a result. Those that were made from it stay where they are, and find it by `Result.source`."""
    names = (f"{earlier.path.name}.{suffix}" + f"-{number}" * (number > 1) for number in count(1))
    kept = next(path for path in map(earlier.path.with_name, names) if not path.exists() or _supersedes(earlier, path))
    shutil.rmtree(replace_folder(kept, earlier.path), ignore_errors=True)
    tell(f"the earlier result of `{earlier.kind}` answers another question, and is kept in {kept}")


def _supersedes(result: Result, folder: Path) -> bool:
    """Whether the folder holds nothing but an older answer to the result's question."""
    if _kind_of(folder) != result.kind or _differences(older := Result(folder), result.facts, result.path):
        return False
    return "question" in older.facts and "question" in result.facts and not _users_files(older)


def _kept_beside(folder: Path) -> list[Path]:
    siblings = folder.parent.iterdir() if folder.parent.is_dir() else ()
    return sorted(each for each in siblings if each.name.startswith(f"{folder.name}."))


def tell(sentence: str) -> None:
    print(f"note: {sentence}", file=sys.stderr)


def _kind_of(folder: Path) -> str:
    return Result(folder).kind if (folder / MANIFEST).is_file() else ""


def _checksums(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if not path.is_dir() or path.is_symlink())
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in files}


def _checksum(path: Path) -> int:
    """0 for a file that nobody edits."""
    return provenance.file_checksum(path) if path.suffix in EDITABLE else 0


def _users_files(result: Result) -> list[str]:
    found = _checksums(result.path).items()
    return [name for name, checksum in found if name != MANIFEST and result.facts["files"].get(name) != checksum]


def _carry_over(earlier: Result, draft: Draft, names: Iterable[str]) -> None:
    for name in names:
        kept = draft.file(name)
        while kept.exists():
            kept = kept.with_suffix(f".edited{kept.suffix}")
        shutil.copy2(earlier.path / name, kept, follow_symlinks=False)


def _as_json(value: Any) -> Any:
    """NumPy's values become plain ones, and NaN and infinities null."""
    return json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
