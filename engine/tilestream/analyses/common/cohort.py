"""Joins tables to the slides of runs or folders, for `split` and every analysis."""

import os
from pathlib import Path

from ...cohorts.cohort import Cohort
from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...cohorts.slide_list import SlideSource, list_slides
from ...core.settings import as_list
from ...runs.copies import comparable_fingerprints, find_copies
from ...runs.file_copies import file_fingerprints
from ...runs.run import Record, Run
from ...runs.signature import require_one_tile_size


def cohort_of(
    tables: Tables, slides: SlideInputs | None, settings: CohortSettings, one_tile_size: bool = True
) -> Cohort:
    """The cohort on `slides`, which may be runs too, less those that cannot be used or are copies.

    With `one_tile_size`, a cohort whose tiles differ in physical size is refused.
    """
    faults, runs = dict[str, str](), list[Run]()
    records, sources = dict[str, tuple[Run, Record]](), dict[str, SlideSource]()
    inputs = as_list(slides)
    for item in inputs:
        if isinstance(item, str | os.PathLike) and (Path(item) / "run.json").exists():
            runs.append(run := Run(Path(item)))
            for record in run.records():
                faults[record["slide_id"]] = "" if record["status"] == "done" else f"{record['status']} in the run"
                records[record["slide_id"]] = run, record
        else:
            for source in list_slides(item):
                faults[source.id] = (
                    "two files have this id" if source.clash else "" if source.path.exists() else "no such file"
                )
                sources[source.id] = source
    cohort = Cohort(as_list(tables), list(faults) if inputs else None, settings)

    usable = [member.slide_id for member in cohort.members if faults.get(member.slide_id) == ""]
    fingerprints = comparable_fingerprints([records[slide_id] for slide_id in usable if slide_id in records])
    files = [sources[slide_id] for slide_id in usable if slide_id not in records]
    fingerprints |= file_fingerprints(files)
    faults |= {copy: f"a copy of {original}" for copy, original in find_copies(fingerprints).items()}
    cohort.exclude([faults.get(member.slide_id, "") for member in cohort.members])

    for run in runs if one_tile_size else ():
        require_one_tile_size(run, [member.slide_id for member in cohort.members])
    return cohort
