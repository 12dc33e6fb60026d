"""Joins tables to the slides of runs or folders, for `split` and every analysis."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..cohorts.cohort import Cohort
from ..cohorts.settings import CohortSettings
from ..cohorts.slide_list import SlideSource, list_slides
from ..errors import SlideError
from ..runs.copies import comparable_fingerprints, find_copies
from ..runs.run import Record, Run, content_of
from ..runs.signature import require_one_tile_size
from ..slides.files import StrPath
from ..slides.fingerprint import Fingerprint, pixel_fingerprint
from ..slides.urls import locate


def cohort_of(
    tables: list[Path], slides: Sequence[StrPath] | None, settings: CohortSettings, one_tile_size: bool = True
) -> Cohort:
    """The cohort on `slides`, which may be runs too, less those that cannot be used or are copies.

    With `one_tile_size`, a cohort whose tiles differ in physical size is refused.
    """
    faults, runs = dict[str, str](), list[Run]()
    records, sources = dict[str, tuple[Run, Record]](), dict[str, SlideSource]()
    for path in map(locate, slides or ()):
        if isinstance(path, Path) and (path / "run.json").exists():
            runs.append(run := Run(path))
            for record in run.records():
                faults[record["slide_id"]] = "" if record["status"] == "done" else f"{record['status']} in the run"
                records[record["slide_id"]] = run, record
        else:
            for source in list_slides(path):
                faults[source.id] = (
                    "two files have this id" if source.clash else "" if source.path.exists() else "no such file"
                )
                sources[source.id] = source
    cohort = Cohort(tables, list(faults) if slides else None, settings)

    usable = [member.slide_id for member in cohort.members if faults.get(member.slide_id) == ""]
    fingerprints = comparable_fingerprints([records[slide_id] for slide_id in usable if slide_id in records])
    files = [sources[slide_id] for slide_id in usable if slide_id not in records]
    with ThreadPoolExecutor() as pool:
        fingerprints |= zip((source.id for source in files), pool.map(_file_fingerprints, files), strict=True)
    faults |= {copy: f"a copy of {original}" for copy, original in find_copies(fingerprints).items()}
    cohort.exclude([faults.get(member.slide_id, "") for member in cohort.members])

    for run in runs if one_tile_size else ():
        require_one_tile_size(run, [member.slide_id for member in cohort.members])
    return cohort


def _file_fingerprints(source: SlideSource) -> set[str]:
    if not source.path.stat().st_size:
        return set()
    found = {content_of({"source": {"content": Fingerprint.of(source.path).content}, "scene": source.scene})}
    with suppress(SlideError), source.open() as slide:  # an unreadable slide can still be split
        found.add(pixel_fingerprint(slide))
    return found - {""}
