"""Finds the columns of a table that identify people, and checks that their values can be trusted."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..core.errors import InputError
from .ids import PATIENT_COLUMNS, SITE_COLUMNS, normalise_name, patient_name, read_barcode
from .tables import Table, is_missing, is_no_id

BARCODE_SCHEME = -1

_PERSON_WORDS = {
    *("patient", "subject", "participant", "donor", "person", "individual", "proband", "volunteer"),
    *("pat", "pt", "subj", "patienten", "paciente", "paziente", "medicalrecord", "nhs"),
}
# These abbreviations have other meanings when they stand alone. For example, pT is a tumour stage.
_NEED_AN_ID_WORD = {"pat", "pt", "nhs"}
_PERSON_ID_WORDS = {"mrn", "pid", "empi", "usubjid"}
_UNIQUE_ID_WORDS = {"id", "identifier", "uid", "uuid", "guid", "hash", "pseudonym", "barcode"}
_ID_WORDS = _UNIQUE_ID_WORDS | {
    *("no", "nr", "num", "number", "nummer", "code", "key", "name", "alias", "token", "ref", "index", "idx"),
}
# These words say how an id was made or who gave it. They do not change what it identifies.
_QUALIFIERS = {
    *("anon", "anonymous", "anonymised", "anonymized", "deid", "deidentified", "pseudo", "pseudonymised"),
    *("pseudonymized", "hashed", "coded", "masked", "encrypted", "md5", "sha", "sha1", "sha256", "unique", "global"),
    *("original", "orig", "old", "new", "internal", "external", "study", "trial", "research", "submitter", "of"),
}
# With one of these words, a column describes an id or refers to somebody else.
_NOT_AN_ID = {"matched", "paired", "control", "has", "is", "valid", "type", "status", "count", "source", "issuer"}
_KNOWN_WORDS = _PERSON_WORDS | _PERSON_ID_WORDS | _ID_WORDS | _QUALIFIERS | {"case", "accession"}
_KNOWN_WORD = re.compile("|".join(sorted(_KNOWN_WORDS, key=len, reverse=True)))

_PLACEHOLDER = re.compile(
    r"unk(nown)?|none|missing|pending|tbd|redacted|removed|withheld|n\.?[ad]\.?|not \w+|no[ _-]?(id|mrn)|xx+|\W+"
    r"|(anon(ymous|ymi[sz]ed)?|de-?identified)[\W_]*(patient|subject)?"
)
_NUMERIC_PLACEHOLDER = re.compile(r"(0[0 -]*|-\d+|9{3,})(\.0)?")
_YES_OR_NO = {"0", "1", "yes", "no", "y", "n", "true", "false", "case", "control"}

# One person may have this many cases or ids in any table, but never more than the second number.
_ALWAYS_PLAUSIBLE, _NEVER_PLAUSIBLE = 5, 20
# Between those numbers, one person may not have more than this fraction of a table's ids.
_PLAUSIBLE_FRACTION = 0.25


class IdKind(IntEnum):
    """What a column identifies, from the most reliable evidence of one person to the least."""

    PERSON = 0
    CASE = 1
    OTHER = 2
    """An accession number, a person's name or a slide."""


class Identifier(NamedTuple):
    scheme: int
    """Columns that hold the same ids have the same number. Case 7 and patient 7 can be different people."""
    value: str


class IdColumnError(InputError):
    """A column seems to identify people, but its values would merge different people."""

    def __init__(self, column: "IdColumn", rows: list[int], cause: str, remedy: str) -> None:
        self.key, self.cause = column.key, f"{column.table.place(column.key, rows)}: {cause}"
        super().__init__(f"{self.cause}; give --ignore-column {column.title!r} if it does not identify people{remedy}")


@dataclass
class IdColumn:
    table: Table
    key: str
    kind: IdKind
    is_main: bool
    """Whether it is the table's patient column, which gives patients their ids."""
    names: list[str]
    """Each row's id, or "" if it has none."""
    scheme: int
    placeholders: list[str]
    """The values that look like ids but were found to be placeholders."""

    @property
    def title(self) -> str:
        return self.table.titles[self.key]

    @property
    def stem(self) -> str:
        """The same text for `Patient ID (coded)`, `PatientID` and `patient`."""
        return re.sub(r"\(.*\)|[\W_]", "", self.key.replace("#", "no")).removesuffix("id")

    def identifier(self, row: int) -> Identifier | None:
        name = self.names[row]
        if not name:
            return None
        return Identifier(BARCODE_SCHEME if read_barcode(name).patient_id else self.scheme, normalise_name(name))

    def rows_by_value(self) -> dict[str, list[int]]:
        rows = defaultdict[str, list[int]](list)
        for row, name in enumerate(self.names):
            if name:
                rows[normalise_name(name)].append(row)
        return rows

    def count_values(self, rows: Collection[int]) -> int:
        return len({normalise_name(self.names[row]) for row in rows} - {""})


def patient_column(table: Table, named: str | None = None, ignored: Collection[str] = ()) -> str | None:
    """The key of the column that gives patients their ids."""
    if named in table.columns:
        return named
    kinds = _id_kinds(table, ignored)
    return next((key for key, kind in kinds.items() if kind != IdKind.OTHER or "name" in key), None)


def id_columns(
    table: Table, slide_key: str | None, patient_key: str | None, ignored: Collection[str], first_scheme: int
) -> list[IdColumn]:
    """All the columns that can show that two rows are one person's. The patient column comes first."""
    if not patient_key:
        return []
    kinds = _id_kinds(table, ignored)
    main_kind = kinds.pop(patient_key, IdKind.OTHER if patient_key == slide_key else IdKind.PERSON)
    others = {key: kind for key, kind in kinds.items() if key != slide_key and not _is_yes_or_no(table, key)}

    columns: list[IdColumn] = []
    for key, kind in {patient_key: main_kind, **others}.items():
        # Where a row has nothing else to identify it, its id may be "NA" or "Anon".
        is_only_id = key == slide_key or (slide_key is None and not others)
        is_absent = is_no_id if is_only_id else _is_placeholder
        names = {cell: "" if is_absent(cell) else patient_name(cell) for cell in set(table.columns[key])}
        own = [names[cell] for cell in table.columns[key]]
        columns.append(IdColumn(table, key, kind, key == patient_key, own, first_scheme + len(columns), []))
    for column in reversed(columns):
        _remove_placeholders(column, [other for other in columns if other is not column and other.key != slide_key])
    for column in columns[1:]:
        if patient_key != slide_key:
            _refuse_implausible_groups(column, columns[0], ignored)
    return columns


def _id_kinds(table: Table, ignored: Collection[str]) -> dict[str, IdKind]:
    """The columns whose names say that they hold ids, in order of preference."""
    kinds = {}
    for key in dict.fromkeys([*PATIENT_COLUMNS, *table.columns]):
        if key in table.columns and key not in ignored:
            kind = _kind_of_title(table.titles[key])
            if kind is not None or key in PATIENT_COLUMNS:
                kinds[key] = IdKind.CASE if kind is None else kind
    return kinds


def _kind_of_title(title: str) -> IdKind | None:
    words = [word for word in _words(title) if word not in _QUALIFIERS]
    if not _NOT_AN_ID.isdisjoint(words):
        return None
    nouns = [word for word in words if word not in _ID_WORDS]
    if nouns == ["accession"]:
        return IdKind.OTHER
    if nouns == ["case"]:
        return IdKind.CASE
    for position, word in enumerate(words):
        following = words[position + 1 :]
        ends_with_id = _ID_WORDS.issuperset(following)
        if word in _PERSON_ID_WORDS and (ends_with_id or position == 0):
            return IdKind.PERSON
        if word not in _PERSON_WORDS:
            continue
        stands_alone = nouns == [word] and (len(words) > 1 or word not in _NEED_AN_ID_WORD)
        # `patient_id_2019` and `biobank_patient_no` are ids, but `patient_no_of_slides` is not.
        if stands_alone or (following and (ends_with_id or following[0] in _UNIQUE_ID_WORDS)):
            return IdKind.OTHER if "name" in words else IdKind.PERSON
    return None


def _words(title: str) -> list[str]:
    """`PatientUID`, `PATIENTUID` and `patient_uid (coded)` have the same words."""
    text = re.sub(r"\(.*\)", " ", title.lstrip("#")).replace("#", " no ")
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text).casefold()
    words = []
    for word in re.findall(r"[^\W_]+", re.sub(r"medical[\W_]*record", "medicalrecord", text)):
        parts = _KNOWN_WORD.findall(word)
        if "".join(parts) == word.rstrip("0123456789") or "".join(parts) == word:
            words += parts
        elif joined := re.fullmatch(r"(.+)(patient|subject|participant|donor)(id|no|number)", word):
            words += joined.groups()
        else:
            words.append(word)
    return words


def _is_yes_or_no(table: Table, key: str) -> bool:
    """A column named `case` or `donor` may only say who is a case or a donor."""
    if key not in _PERSON_WORDS and key != "case":
        return False
    return {normalise_name(cell) for cell in table.columns[key] if not is_missing(cell)} <= _YES_OR_NO


def _is_placeholder(cell: str) -> bool:
    return is_missing(cell) or _PLACEHOLDER.fullmatch(normalise_name(cell)) is not None


def _remove_placeholders(column: IdColumn, others: list[IdColumn]) -> None:
    """Remove a value that fills the whole column, and numbers such as 0 and 999 that stand for "unknown"."""
    if not others:
        return
    rows_by_value = column.rows_by_value()
    for value, rows in rows_by_value.items():
        is_constant = len(rows) == len(column.names)
        if not is_constant and not _NUMERIC_PLACEHOLDER.fullmatch(value):
            continue
        merged = max(other.count_values(rows) for other in others)
        # Where people are numbered from 0, or beyond 999, these are ordinary ids.
        is_in_sequence = value.isdigit() and any(
            str(int(value) + step).zfill(len(value)) in rows_by_value for step in (-1, 1)
        )
        may_be_an_id = is_in_sequence or (column.is_main and not is_constant) or not _NUMERIC_PLACEHOLDER.match(value)
        if merged > (_ALWAYS_PLAUSIBLE if may_be_an_id else 1):
            column.placeholders.append(column.names[rows[0]])
            for row in rows:
                column.names[row] = ""


def _refuse_implausible_groups(column: IdColumn, main: IdColumn, ignored: Collection[str]) -> None:
    """Raise `IdColumnError` if `column` would merge the ids of the patient column as no real identifier does."""
    groups = [rows for rows in column.rows_by_value().values() if len(rows) > 1 and main.count_values(rows) > 1]
    if not groups:
        return
    largest = max(groups, key=main.count_values)
    sizes, total = [main.count_values(rows) for rows in groups], len(main.rows_by_value())
    limit = max(_ALWAYS_PLAUSIBLE, _PLAUSIBLE_FRACTION * total)
    cause = f"{column.names[largest[0]]!r} would merge {max(sizes)} values of {main.title!r} into one patient"
    remedy = f", or --patient-column {column.title!r} if it does"
    if max(sizes) > min(limit, _NEVER_PLAUSIBLE):
        raise IdColumnError(column, largest, cause, remedy)
    # A few people may be enrolled twice, but not a large part of a cohort.
    if main.kind == IdKind.PERSON and sum(sizes) > limit:
        raise IdColumnError(column, largest, f"{cause}, and {len(groups) - 1} more of its values are shared", remedy)

    site_keys = [key for key in SITE_COLUMNS if key in column.table.columns and key not in ignored]
    for sites in (column.table.columns[key] for key in site_keys):
        across_sites = [
            rows for rows in groups if column.names[rows[0]].isdigit() and len({sites[row] for row in rows} - {""}) > 1
        ]
        if len(across_sites) > max(2, len(groups) / 2):
            raise IdColumnError(column, largest, f"{cause}, but each site seems to have its own numbers", remedy)
