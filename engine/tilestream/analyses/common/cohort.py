"""The cohort that an analysis works on: its slides, its splits, and which of its patients the encoder has seen."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...cohorts.ids import normalise_name, read_barcode
from ...cohorts.settings import CohortSettings, SlideInputs, SplitSettings, Tables
from ...cohorts.slide_list import SlideSource, list_slides
from ...cohorts.split_files import load_splits
from ...cohorts.splits import PARTS, Split, make_splits
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.copies import comparable_fingerprints, file_fingerprints, find_copies
from ...runs.decisions import REJECTED
from ...runs.run import Record, Run
from ...runs.signature import require_one_tile_size
from ...slides.files import main_file, without_scene


def cohort_of(
    tables: Tables, slides: SlideInputs | None, settings: CohortSettings, one_tile_size: bool = True
) -> Cohort:
    """Join tables to `slides`, which may be runs too. Unusable, rejected and copied slides are left out.

    An analysis must pass the same `Run` here and to `write_result`, so that both see the same rejected slides.
    With `one_tile_size`, a cohort whose tiles differ in physical size is refused.
    """
    inputs, runs, faults = as_list(slides), list[Run](), dict[str, str]()
    records, sources = dict[str, tuple[Run, Record]](), dict[str, SlideSource]()
    for item in inputs:
        if isinstance(item, Run) or (isinstance(item, str | os.PathLike) and Path(item, "run.json").exists()):
            run = item if isinstance(item, Run) else Run(Path(item))
            runs.append(run)
            for record in run.records():
                faults[record["slide_id"]] = "" if record["status"] == "done" else f"{record['status']} in the run"
                records[record["slide_id"]] = run, record
        else:
            for source in list_slides(item):
                faults[source.id], sources[source.id] = _fault_of(source), source
    cohort = Cohort(as_list(tables), list(faults) if inputs else None, settings)
    reasons = faults | {slide_id: REJECTED for run in runs for slide_id in run.to_leave_out()}
    cohort.exclude([reasons.get(member.slide_id, "") for member in cohort.members])

    # A rejected slide is compared too, because it may show that two patients are one person.
    usable = [slide_id for slide_id in cohort.patient_of if faults.get(slide_id) == ""]
    fingerprints = comparable_fingerprints([records[slide_id] for slide_id in usable if slide_id in records])
    fingerprints |= file_fingerprints([sources[slide_id] for slide_id in usable if slide_id not in records])
    cohort.merge_copies(find_copies(fingerprints))

    if one_tile_size:
        for run in runs:
            require_one_tile_size(run, [member.slide_id for member in cohort.members])
    return cohort


def _fault_of(source: SlideSource) -> str:
    if source.refusal:
        return "two files have this id" if "have the same id" in source.refusal else source.refusal
    return "" if main_file(source.path).exists() else "no such file"


def splits_of(cohort: Cohort, file: Path | None, settings: SplitSettings) -> tuple[list[Split], list[str]]:
    """The cohort's splits, from `file` or else newly made, and notes on them. Patients in no split are excluded."""
    if not file:
        split_set = make_splits(cohort, settings)
        return split_set.splits, split_set.notes
    stored = load_splits(file, cohort.patient_of)
    is_known = [any(_parts(each, member, cohort) for each in stored) for member in cohort.members]
    cohort.exclude(["" if known else f"not in {file.name}" for known in is_known])
    return [_restricted_to_cohort(split, cohort, f"{file}, split {number}") for number, split in enumerate(stored)], []


def _parts(split: Split, member: Member, cohort: Cohort) -> set[str]:
    """The file and the tables may disagree on a slide's patient, so the parts of both patients count."""
    by_id = map(split.part_of_patient, cohort.ids_of(member.patient_id))
    return set(filter(None, [split.part_of(member.slide_id, member.patient_id), *by_id]))


def _restricted_to_cohort(split: Split, cohort: Cohort, where: str) -> Split:
    part_of, slides = dict[str, str](), defaultdict[str, list[str]](list)
    for member in sorted(cohort.members, key=lambda member: member.slide_id):
        for part in _parts(split, member, cohort):
            if part_of.setdefault(member.patient_id, part) != part:
                patient = " = ".join(cohort.ids_of(member.patient_id)[:4])
                raise InputError(
                    f"{where} has {patient} on two sides, but a shared id or slide shows that this is one patient; "
                    "make new splits with `tilestream split TABLE --slides RUN`"
                )
        slides[member.patient_id].append(member.slide_id)
    patients = {part: sorted((each for each in part_of if part_of[each] == part), key=str.casefold) for part in PARTS}
    own = {part: [slide for patient in members for slide in slides[patient]] for part, members in patients.items()}
    return replace(split, patients=patients, slides=own, patient_of=cohort.patient_of)


def pretraining_note(run: Run, tested: Iterable[Member]) -> str:
    """A warning if the run's encoder or tile filter has seen, or may have seen, these test patients."""
    members = list(tested)
    return " ".join(filter(None, [_encoder_note(run, members), _filter_note(run, members)]))


def _filter_note(run: Run, members: list[Member]) -> str:
    if not (known := {member.patient_id for member in members if run.seen_by_filter(member.slide_id)}):
        return ""
    count = len({member.patient_id for member in members})
    return f"The tile filter was fitted on {len(known)} of the {count} test patients, so scores may be too high."


def pretrained_on(run: Run, members: Iterable[Member]) -> set[str]:
    """The patients among these that the run's encoder is known to have seen."""
    seen = run.encoder.get("pretrained_on") or {}
    slides, patients = ({normalise_name(name) for name in seen.get(kind, ())} for kind in ("slides", "patients"))
    files = set(map(without_scene, slides))
    return {
        m.patient_id
        for m in members
        if without_scene(normalise_name(m.slide_id)) in files or normalise_name(m.patient_id) in patients
    }


def _encoder_note(run: Run, members: list[Member]) -> str:
    if known := pretrained_on(run, members):
        count = len({member.patient_id for member in members})
        return f"The encoder was pretrained on {len(known)} of the {count} test patients, so scores may be too high."
    is_tcga = any(
        read_barcode(name).patient_id.startswith("TCGA") for m in members for name in (m.slide_id, m.patient_id)
    )
    if is_tcga and "TCGA" in run.encoder.get("trained_on", ()):
        return "The encoder was pretrained on TCGA, which test patients come from, so scores may be too high."
    return ""
