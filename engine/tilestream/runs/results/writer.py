"""Writes an analysis's folder, which appears whole or not at all. Analyses import all that they need from here.

Its `tilestream-result.json` says which question it answers and what it was computed from. A result of another
question is never replaced, and a result whose inputs have changed is never read as if it were current.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...cohorts.tables import is_frame, to_csv
from ...core.atomic_writes import remove_abandoned, replace_folder, temporary_path, write_synced
from ...core.errors import InputError
from ..decisions import describe_rejected
from ..run import Run
from . import provenance
from .questions import Facts, changed_settings, question_checksum, suffix_for
from .reader import (
    FORMAT,
    MANIFEST,
    Result,
    default_output,
    editable_checksum,
    kind_of,
    print_note,
    rejected_in,
    source_of,
)

if TYPE_CHECKING:
    import pandas as pd

REJECTED_TABLE = "rejected.csv"

_FILTER_TABLE = "slides.csv"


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

    def applies(self, model: Result) -> None:
        """Records the result whose fitted model this one uses."""
        self.facts["applied_model"] = provenance.place_of(model.path, self.folder)

    def used_slides(self, slide_ids: Iterable[str], reads_tiles: bool = True) -> None:
        """Says that only these slides were used, so that a change to another one does not outdate the result."""
        used = set(slide_ids)
        for run in self.facts["runs"]:
            run["unused"] = sorted({*run["slides"], *run.get("unused", ())} - used)
            run["slides"] = {
                name: digest if reads_tiles else "" for name, digest in run["slides"].items() if name in used
            }

    def ask(self, **question: Any) -> None:
        """Adds to the question what the settings do not hold, such as the tables or the label that was found."""
        for name, value in question.items():
            paths = provenance.paths_in(value)
            self.facts["input_files"] += [
                provenance.place_of(path, self.folder) | {"checksum": provenance.file_checksum(path)}
                for path in paths
                if path.is_file()
            ]
            self.facts["question"][name] = provenance.describe_input(value, self.folder)
            if name == "model" and paths:
                # The same folder holds a model of another question after that was fitted there.
                folders = (paths[0], default_output(paths[0], self.facts["kind"]))
                model = next((Result(folder) for folder in folders if kind_of(folder)), None)
                self.facts["question"]["model_question"] = question_checksum(model.facts) if model else None
                if model:
                    self.applies(model)

    def replaces(self, out: Path) -> Result | None:
        """Returns the result in `out` if it answers the same question, so that this one will take its place."""
        if not kind_of(out):
            return None
        earlier = Result(out)
        return None if _differences(earlier, _as_json(self.facts), self.folder) else earlier

    def json(self, name: str, value: Any) -> None:
        write_synced(self.file(name), json.dumps(_as_json(value), indent=2).encode() + b"\n")

    def table(self, name: str, frame: pd.DataFrame) -> None:
        cells = frame.astype(object).where(frame.notna(), "")
        write_synced(self.file(name), to_csv([frame.columns, *cells.itertuples(index=False)]))


@contextmanager
def write_result(
    out: Path,
    kind: str,
    *settings: Any,
    runs: Sequence[Run] = (),
    question: Mapping[str, Any] | None = None,
    not_in_question: Iterable[str] = (),
) -> Iterator[Draft]:
    """Writes a result to `out` on success. `runs` are those whose tiles or features the analysis reads.

    The question is the `settings`, the `runs`, the results that it is made from, and `question`. An earlier result of
    the same question is replaced, except for the files that the user added or edited. One of another question is
    kept beside the new one.

    `not_in_question` names the settings that cannot change the answer, such as which pictures are drawn, and those
    that only locate a result which is passed to `made_from`.
    """
    out = out.resolve()
    if out.exists() and not (out.is_dir() and (kind_of(out) == kind or not any(out.iterdir()))):
        raise InputError(f"{out} exists and is not a result of `{kind}`; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(out.parent)
    facts: Facts = {"format": FORMAT, "kind": kind, "version": version("tilestream")}
    values = {name: value for each in settings for name, value in asdict(each).items()}
    facts["settings"] = {name: provenance.with_digests(value) for name, value in values.items()}
    facts["not_in_question"] = sorted(not_in_question)
    draft = Draft(temporary_path(out.parent), facts | {"question": {}, "input_files": []})
    draft.folder.mkdir()
    try:
        # The digests are taken first, so that a slide which changes during the analysis outdates the result.
        distinct = {run.path.resolve(): run for run in runs}.values()
        draft.facts["runs"] = [provenance.describe_run(run, draft.folder) for run in distinct]
        draft.ask(**{name: value for name, value in values.items() if provenance.paths_in(value)})
        draft.ask(**question or {})
        keep = values.get("keep")
        if isinstance(keep, str | Path) and kind_of(Path(keep)) == "filter":
            chooser = Result(Path(keep), "filter")
            if kind != "filter":  # A filter may take the place of the one that chose its tiles.
                draft.made_from(chooser, _FILTER_TABLE)
        yield draft
        if rejected := rejected_in(draft.facts):
            write_synced(draft.file(REJECTED_TABLE), to_csv([("slide_id", "comment"), *rejected.items()]))
        draft.json(MANIFEST, draft.facts | {"files": _checksums(draft.folder)})
        if earlier := draft.replaces(out):
            _carry_over(earlier, draft, _users_files(earlier))
        elif kind_of(out):
            earlier, later = Result(out), Result(draft.folder)
            # The user's files stay with their result. Those that this command was given are needed here too.
            given = {each["absolute"] for each in later.facts["input_files"]}
            _carry_over(earlier, draft, [name for name in _users_files(earlier) if str(out / name) in given])
            _keep_beside(earlier, suffix_for(_differences(earlier, later.facts, later.path)))
        shutil.rmtree(replace_folder(out, draft.folder), ignore_errors=True)
        if rejected and not draft.facts.get("is_compared"):  # The main result of a comparison says it for all.
            print_note(describe_rejected(rejected))
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)


def _differences(earlier: Result, facts: Facts, folder: Path) -> Facts:
    """Returns how the question of `earlier` differs from that of the result with these facts in this folder."""
    changed = dict[str, Any]()
    for kind in sorted(earlier.facts.get("sources", {}).keys() & facts.get("sources", {}).keys()):
        old, new = earlier.source(kind), source_of(facts, folder, kind)
        if old != new:
            is_readable = kind_of(old) == kind_of(new) == kind
            changed |= _differences(Result(old), Result(new).facts, new) if is_readable else {kind: old.name}
    return changed | changed_settings(earlier.facts, facts)


def _keep_beside(earlier: Result, suffix: str) -> None:
    """Renames a result. Those that were made from it stay where they are, and find it by `Result.source`."""
    name = f"{earlier.path.name}.{suffix}"
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    kept = next(path for path in map(earlier.path.with_name, names) if not path.exists() or _supersedes(earlier, path))
    shutil.rmtree(replace_folder(kept, earlier.path), ignore_errors=True)
    print_note(f"the earlier result of `{earlier.kind}` answers another question, and is kept in {kept}")


def _supersedes(result: Result, folder: Path) -> bool:
    """Whether the folder holds nothing but an older answer to the result's question."""
    if kind_of(folder) != result.kind:
        return False
    older = Result(folder)
    if _differences(older, result.facts, result.path):
        return False
    return "question" in older.facts and "question" in result.facts and not _users_files(older)


def _checksums(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if not path.is_dir() or path.is_symlink())
    return {path.relative_to(folder).as_posix(): editable_checksum(path) for path in files}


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
    if is_frame(value):
        return provenance.with_digests(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
