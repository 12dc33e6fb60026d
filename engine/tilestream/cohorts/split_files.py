"""Reads and writes split files: tilestream's as JSON or CSV, and CLAM's."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core import limits
from ..core.errors import InputError, one_line
from ..core.settings import StrPath
from ..slides.files import without_scene
from .ids import SlideIndex, normalise_name, patient_name, slide_name
from .splits import PARTS, Split
from .tables import Table, is_table, read_table, to_csv

FORMAT = 1

_CLAM_NAME = re.compile(r"splits_(\d+)(_bool)?\.csv")


def encode_splits(splits: list[Split], as_csv: bool) -> bytes:
    patient_of = dict(sorted(splits[0].patient_of.items()))
    if not as_csv:
        described = [{"patients": split.patients, "slides": split.slides} for split in splits]
        return json.dumps({"splits_format": FORMAT, "splits": described, "patient_of": patient_of}, indent=1).encode()
    used = {slide for slides in splits[0].slides.values() for slide in slides}
    patients = {patient for members in splits[0].patients.values() for patient in members}
    members = sorted((patient, slide) for slide, patient in patient_of.items() if patient in patients)
    rows = [
        [
            patient,
            slide,
            "yes" if slide in used or not slide else "no",
            *(split.part_of(slide, patient) for split in splits),
        ]
        for patient, slide in members or [(patient, "") for patient in sorted(patients)]
    ]
    return to_csv([["patient_id", "slide_id", "used", *(f"split_{n}" for n in range(len(splits)))], *rows])


def load_splits(path: StrPath, patient_of: Mapping[str, str] | None = None) -> list[Split]:
    """Read what `tilestream split` wrote, one of CLAM's `splits_N.csv`, or a folder of those.

    CLAM's files name only slides. Their patients come from `patient_of`, such as a cohort's, or from
    barcodes. A patient on two sides of a split is refused.
    """
    path = Path(path)
    if path.is_dir():
        named = [
            (match, file) for file in sorted(path.iterdir(), reverse=True) if (match := _CLAM_NAME.fullmatch(file.name))
        ]
        files = {int(match[1]): file for match, file in named}
        if not files:
            raise InputError(
                f"{path} holds no splits_N.csv; give CLAM's split folder, or a file from `tilestream split`"
            )
        return [split for number in sorted(files) for split in load_splits(files[number], patient_of)]
    if not is_table(path):
        splits = _from_json(path)
    else:
        table = read_table(path, ("split_0", "train"), "give a file from `tilestream split` or CLAM")
        splits = _from_our_table(table) if "split_0" in table.columns else [_from_clam(table, patient_of or {})]
    for number, split in enumerate(splits):
        _refuse_leaks(split, f"{path}, split {number}" if len(splits) > 1 else str(path))
    return splits


def _from_json(path: Path) -> list[Split]:
    if path.is_file():
        limits.TABLE_BYTES.check(path.stat().st_size, path)
    try:
        stored = json.loads(path.read_bytes())
        version = stored["splits_format"]
        if version == FORMAT:
            return [Split(each["patients"], each["slides"], stored["patient_of"]) for each in stored["splits"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a split file ({one_line(error)}); make one with `tilestream split`") from error
    raise InputError(f"{path} has split format {version}, not {FORMAT}; upgrade tilestream")


def _from_our_table(table: Table) -> list[Split]:
    if lacking := [name for name in ("patient_id", "slide_id", "used") if name not in table.columns]:
        raise InputError(f"{table.path} has no {lacking[0]!r} column; make it again with `tilestream split`")
    rows = list(zip(*(table.columns[name] for name in ("patient_id", "slide_id", "used")), strict=True))
    patient_of, splits = {slide: patient for patient, slide, _ in rows if slide}, []
    for key in (key for key in table.columns if key.startswith("split_")):
        parts = [cell.lower() for cell in table.columns[key]]
        if odd := [row for row, part in enumerate(parts) if part not in PARTS]:
            raise InputError(f"{table.place(key, odd)}: {parts[odd[0]]!r} is not a part; use train, val or test")
        within = {name: [row for row, part in zip(rows, parts, strict=True) if part == name] for name in PARTS}
        patients = {part: list(dict.fromkeys(patient for patient, _, _ in own)) for part, own in within.items()}
        slides = {
            part: [slide for _, slide, used in own if slide and used.lower() != "no"] for part, own in within.items()
        }
        splits.append(Split(patients, slides, patient_of))
    return splits


def _from_clam(table: Table, known: Mapping[str, str]) -> Split:
    columns = {part: table.columns.get(part, []) for part in PARTS}
    if {cell.lower() for cells in columns.values() for cell in cells} <= {"true", "false"}:
        ids = next((cells for key, cells in table.columns.items() if key not in PARTS), [])
        columns = {
            part: [name for name, cell in zip(ids, cells, strict=False) if cell.lower() == "true"]
            for part, cells in columns.items()
        }
    slides = {}
    for part, cells in columns.items():
        names = [cell for cell in cells if cell]
        # pandas writes the numeric ids of a padded column as 123.0.
        were_floats = all(re.fullmatch(r"\d+\.0", name) for name in names)
        slides[part] = [
            name.removesuffix(".0") if were_floats or name.removesuffix(".0") in known else slide_name(name)
            for name in names
        ]
    if not slides["train"]:
        raise InputError(f"{table.path} lists no training slide; check its train column")

    index, patient_of = SlideIndex(known), dict(known)
    named = [slide for names in slides.values() for slide in names]
    if known and (unknown := [slide for slide in named if not index.find(slide)]):
        warnings.warn(
            f"{table.path} names {len(unknown)} slides that the cohort lacks: {', '.join(unknown[:8])}", stacklevel=3
        )
    for slide in named:
        listed = [known[each] for each in index.find(slide) or index.find(without_scene(slide))]
        patient_of[slide] = next(iter(listed), patient_name(slide))
    patients = {part: list(dict.fromkeys(patient_of[slide] for slide in names)) for part, names in slides.items()}
    return Split(patients, slides, patient_of)


def _refuse_leaks(split: Split, where: str) -> None:
    parts_of, spelling = defaultdict[str, dict[str, None]](dict), dict[str, str]()
    for part, patients in split.patients.items():
        for patient in patients:
            parts_of[spelling.setdefault(normalise_name(patient), patient)][part] = None
    if leaks := [f"{patient} ({' and '.join(parts)})" for patient, parts in parts_of.items() if len(parts) > 1]:
        raise InputError(f"{where} has {len(leaks)} patients on two sides, such as {leaks[0]}; use `tilestream split`")


def numbered_split(splits: Sequence[Split], number: int, file: Path | None) -> Split:
    """The split that `--split` chooses from a file."""
    if not 0 <= number < len(splits):
        raise InputError(f"{file} has no split {number}; give --split from 0 to {len(splits) - 1}")
    return splits[number]
