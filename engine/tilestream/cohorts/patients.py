"""Finds out which identifiers belong to one person, within a table and across tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from .barcodes import read_barcode
from .disjoint_sets import DisjointSets
from .ids import PATIENT_COLUMNS, patient_name
from .names import normalise_name
from .tables import Table, is_missing, is_no_id

_ID = "(id|identifier|no|nr|num|number|code|barcode|uuid|key|name)"
_PERSON_COLUMN = re.compile(
    rf"(?!matched|paired|control).*((patient|subject|participant){_ID}|mrn{_ID}?)"
    rf"|(pat|pt|subj|person|donor|individual|case|medicalrecord|nhs){_ID}"
    r"|(id|no|number)patient|subject|participant|usubjid|pid|empi"
)
# An accession number shows that slides are one person's, but a person can have several.
_ACCESSION_COLUMN = re.compile(rf"accession{_ID}?")
_PLACEHOLDER = re.compile(
    r"unk(nown)?|none|missing|pending|tbd|redacted|removed|anon(ymous|ymi[sz]ed)?|de-?identified|n\.?[ad]\.?"
    r"|not \w+|xx+|\W+"
)
_FLAG_VALUES = {"0", "1", "yes", "no", "y", "n", "true", "false", "case", "control"}
_BARCODES = -1


class Identifier(NamedTuple):
    scheme: int
    """Columns that hold the same kind of id have the same number. Case 7 and patient 7 can be different people."""
    value: str


@dataclass
class IdColumn:
    table: Table
    key: str
    is_main: bool
    """Whether it is the table's patient column, which gives patients their ids."""
    names: list[str]
    """Each row's id, or "" if it has none."""
    scheme: int

    @property
    def kind(self) -> str:
        return _letters(self.key).removesuffix("id")

    def identifier(self, row: int) -> Identifier | None:
        if not (name := self.names[row]):
            return None
        return Identifier(_BARCODES if read_barcode(name).patient_id else self.scheme, normalise_name(name))


def person_columns(table: Table) -> list[str]:
    """The columns whose names say that they identify a person, by preference."""
    listed = [key for key in PATIENT_COLUMNS if key in table.columns]
    return listed + [key for key in table.columns if key not in listed and _PERSON_COLUMN.fullmatch(_letters(key))]


class Patients:
    """Identifiers that share a row, or are passed to `link` together, are one patient's."""

    def __init__(self, tables: Sequence[tuple[Table, str | None, str | None]]) -> None:
        """Each table comes with its slide column and its patient column."""
        self.columns: list[list[IdColumn]] = []
        """Those of each table, with its patient column first."""
        for table, slide_key, patient_key in tables:
            self.columns.append(_id_columns(table, slide_key, patient_key, sum(map(len, self.columns))))
        _match_schemes([column for own in self.columns for column in own])
        self._people = DisjointSets[Identifier]()
        # The lowest of a patient's entries gives their id.
        self._entries: dict[Identifier, tuple[int, str, str]] = {}
        for (table, slide_key, _), own in zip(tables, self.columns, strict=True):
            for row in range(len(table.lines)):
                found = [(column, identifier) for column in own if (identifier := column.identifier(row))]
                self.link(identifier for _, identifier in found)
                for column, identifier in found:
                    rank = 3 if not column.is_main else 0 if slide_key else 1
                    self._enter(identifier, rank, column.names[row], table.titles[column.key])

    def in_barcode(self, slide_id: str) -> Identifier | None:
        if not (name := read_barcode(slide_id).patient_id):
            return None
        self._enter(identifier := Identifier(_BARCODES, normalise_name(name)), 2, name, "barcode")
        return identifier

    def link(self, identifiers: Iterable[Identifier]) -> None:
        self._people.join(identifiers)

    def spelling(self, identifier: Identifier) -> str:
        return self._entries[identifier][1]

    def resolve(self) -> tuple[dict[Identifier, str], dict[str, list[str]]]:
        """Each identifier's patient id, and the ids in patient columns that each patient id stands for."""
        groups = defaultdict[Identifier, list[Identifier]](list)
        for identifier in sorted(self._entries, key=lambda each: (self._entries[each][0], each.value, each.scheme)):
            groups[self._people.root(identifier)].append(identifier)
        patient_of, merged, taken = dict[Identifier, str](), dict[str, list[str]](), set[str]()
        for first, *others in groups.values():
            rank, name, title = self._entries[first]
            while normalise_name(name) in taken:  # another person has the same text in another column
                name = f"{title} {name}"
            taken.add(normalise_name(name))
            patient_of |= dict.fromkeys([first, *others], name)
            peers = [each for each in others if each.scheme == first.scheme or self._entries[each][0] == rank]
            merged[name] = list(dict.fromkeys([name, *map(self.spelling, peers)]))
        return patient_of, merged

    def _enter(self, identifier: Identifier, rank: int, name: str, title: str) -> None:
        if identifier not in self._entries or rank < self._entries[identifier][0]:
            self._entries[identifier] = (rank, self._entries.get(identifier, (rank, name))[1], title)


def patients_of_rows(table: Table, slide_key: str) -> list[str]:
    """The patient id of each row of one slide table, or "" where the row has none."""
    patients = Patients([(table, slide_key, next(iter(person_columns(table)), None))])
    patient_id = patients.resolve()[0]
    return [
        next((patient_id[found] for column in patients.columns[0] if (found := column.identifier(row))), "")
        for row in range(len(table.lines))
    ]


def _letters(key: str) -> str:
    """The same text for `Patient ID (coded)` and `PatientID`."""
    return re.sub(r"\(.*\)|[\W_]", "", key.replace("#", "no"))


def _id_columns(table: Table, slide_key: str | None, patient_key: str | None, first_scheme: int) -> list[IdColumn]:
    accessions = [key for key in table.columns if _ACCESSION_COLUMN.fullmatch(_letters(key))]
    keys = [patient_key, *person_columns(table), *accessions] if patient_key else []
    columns: list[IdColumn] = []
    for key in dict.fromkeys(filter(None, keys)):
        cells, is_main = table.columns[key], key == patient_key
        # Beside a patient column, one named `case` may only say who is a case and who is a control.
        is_flag = (
            key in ("case", "patient", "subject")
            and {normalise_name(c) for c in cells if not is_missing(c)} <= _FLAG_VALUES
        )
        if not is_main and (is_flag or key == slide_key):
            continue
        # Where a row is nothing but its id, that id may be "NA".
        is_absent = is_no_id if is_main and slide_key in (None, key) else _is_placeholder
        names = {cell: "" if is_absent(cell) else patient_name(cell) for cell in set(cells)}
        columns.append(IdColumn(table, key, is_main, [names[cell] for cell in cells], first_scheme + len(columns)))
    return columns


def _is_placeholder(cell: str) -> bool:
    return is_missing(cell) or _PLACEHOLDER.fullmatch(normalise_name(cell)) is not None


def _match_schemes(columns: list[IdColumn]) -> None:
    """Give one scheme number to columns of different tables that hold the same kind of id."""
    values = [{normalise_name(name) for name in column.names if name} for column in columns]
    candidates = []
    for (i, first), (j, second) in combinations(enumerate(columns), 2):
        if first.table is not second.table and (shared := values[i] & values[j]):
            has_letters = not all(value.isdigit() for value in shared)
            if first.kind == second.kind or has_letters or (first.is_main and second.is_main):
                candidates.append((0 if first.kind == second.kind else 1 if has_letters else 2, -len(shared), i, j))
    joined_tables = set[tuple[int, int]]()
    for doubt, _, i, j in sorted(candidates):
        pair, schemes = (id(columns[i].table), id(columns[j].table)), (columns[i].scheme, columns[j].scheme)
        together = [column for column in columns if column.scheme in schemes]
        is_one_per_table = len({id(column.table) for column in together}) == len(together)
        # Equal numbers under different column names count only where nothing better joins the two tables.
        if doubt == 0 or (is_one_per_table and (doubt == 1 or pair not in joined_tables)):
            joined_tables.add(pair)
            for column in together:
                column.scheme = schemes[0]
