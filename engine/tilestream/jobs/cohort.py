"""Joins tables to the slides of runs or folders, for `split` and every analysis."""

from collections.abc import Sequence
from pathlib import Path

from ..cohorts.cohort import Cohort
from ..cohorts.settings import CohortSettings
from ..cohorts.slide_list import list_slides
from ..runs.run import Run, content_of
from ..slides.files import StrPath
from ..slides.fingerprint import Fingerprint
from ..slides.urls import locate


def cohort_of(tables: list[Path], slides: Sequence[StrPath] | None, settings: CohortSettings) -> Cohort:
    """The cohort on `slides`, which may be runs too, less those that cannot be used or are copies."""
    faults, contents = dict[str, str](), dict[str, str]()
    for path in map(locate, slides or ()):
        if isinstance(path, Path) and (path / "run.json").exists():
            for record in Run(path).records():
                faults[record["slide_id"]] = "" if record["status"] == "done" else f"{record['status']} in the run"
                contents[record["slide_id"]] = content_of(record)
        else:
            for source in list_slides(path):
                faults[source.id] = (
                    "two files have this id" if source.clash else "" if source.path.exists() else "no such file"
                )
                if not faults[source.id] and source.path.stat().st_size:
                    contents[source.id] = Fingerprint.of(source.path).content
    cohort, first_with = Cohort(tables, list(faults) if slides else None, settings), dict[str, str]()
    for slide_id in sorted(member.slide_id for member in cohort.members if contents.get(member.slide_id)):
        if not faults[slide_id] and (first := first_with.setdefault(contents[slide_id], slide_id)) != slide_id:
            faults[slide_id] = f"a copy of {first}"
    cohort.exclude([faults.get(member.slide_id, "") for member in cohort.members])
    return cohort
