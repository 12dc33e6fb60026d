"""What analyses share: a cohort's splits, from a file or made afresh, and what the encoder knew of its patients."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...cohorts.barcodes import read_barcode
from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...cohorts.names import normalise_name
from ...cohorts.settings import SplitSettings
from ...cohorts.split_files import load_splits
from ...cohorts.splits import PARTS, Split, make_splits
from ...core.errors import InputError
from ...runs.run import Run
from ...slides.files import without_scene


def splits_of(cohort: Cohort, file: Path | None, settings: SplitSettings) -> tuple[list[Split], list[str]]:
    """Splits that hold the cohort's own ids and no others, and notes on them. Those in none are excluded from it."""
    if not file:
        design = make_splits(cohort, settings)
        return design.splits, design.notes
    stored = load_splits(file, cohort.patient_of)
    is_known = [any(_parts(each, member, cohort) for each in stored) for member in cohort.members]
    cohort.exclude(["" if known else f"not in {file.name}" for known in is_known])
    return [_narrowed(split, cohort, f"{file}, split {number}") for number, split in enumerate(stored)], []


def _parts(split: Split, member: Member, cohort: Cohort) -> set[str]:
    """The file and the tables may disagree on whose a slide is, so both are asked."""
    by_id = map(split.part_of_patient, cohort.ids_of(member.patient_id))
    return set(filter(None, [split.part_of(member.slide_id, member.patient_id), *by_id]))


def _narrowed(split: Split, cohort: Cohort, where: str) -> Split:
    part_of, slides = dict[str, str](), defaultdict[str, list[str]](list)
    for member in sorted(cohort.members, key=lambda member: member.slide_id):
        for part in _parts(split, member, cohort):
            if part_of.setdefault(member.patient_id, part) != part:
                patient = " = ".join(cohort.ids_of(member.patient_id)[:4])
                raise InputError(f"{where} has {patient} on two sides; split these tables with `tilestream split`")
        slides[member.patient_id].append(member.slide_id)
    patients = {part: sorted((each for each in part_of if part_of[each] == part), key=str.casefold) for part in PARTS}
    own = {part: [slide for patient in members for slide in slides[patient]] for part, members in patients.items()}
    return replace(split, patients=patients, slides=own, patient_of=cohort.patient_of)


def pretraining_note(run: Run, tested: Iterable[Member]) -> str:
    """A sentence if the run's encoder saw, or may have seen, these test patients, and one if its tile filter did."""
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
