"""Finds out which identifiers belong to one person, within a table and across tables."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from enum import IntEnum
from itertools import combinations
from typing import Generic, NamedTuple, TypeVar

from .id_columns import BARCODE_SCHEME, IdColumn, IdColumnError, Identifier, IdKind, id_columns, patient_column
from .ids import normalise_name, read_barcode
from .tables import Table

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    """Union-find: groups of items that are joined step by step."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def root(self, item: T) -> T:
        path = []
        while item in self._parent:
            path.append(item)
            item = self._parent[item]
        for visited in path:
            self._parent[visited] = item
        return item

    def join(self, items: Iterable[T]) -> None:
        """The first item's root becomes the root of all."""
        roots = list(dict.fromkeys(map(self.root, items)))
        for other in roots[1:]:
            self._parent[other] = roots[0]


class _Origin(IntEnum):
    """Where an identifier was found. A patient is named by the identifier with the lowest origin."""

    SLIDE_TABLE = 0
    PATIENT_TABLE = 1
    BARCODE = 2
    OTHER_COLUMN = 3


class _Entry(NamedTuple):
    origin: _Origin
    spelling: str
    column_title: str


class PatientLinker:
    """Identifiers that share a row, or are passed to `link` together, belong to one patient."""

    def __init__(self, tables: Sequence[tuple[Table, str | None, str | None]], ignored: Collection[str] = ()) -> None:
        """Each table comes with its slide column and its patient column. `ignored` columns identify nobody."""
        self.columns: list[list[IdColumn]] = []
        """The id columns of each table, with its patient column first."""
        for table, slide_key, patient_key in tables:
            self.columns.append(id_columns(table, slide_key, patient_key, ignored, sum(map(len, self.columns))))
        _match_schemes([column for own in self.columns for column in own])
        self._people = DisjointSets[Identifier]()
        self._entries: dict[Identifier, _Entry] = {}
        identifiers = {}
        for (table, slide_key, _), own in zip(tables, self.columns, strict=True):
            main_origin = _Origin.SLIDE_TABLE if slide_key else _Origin.PATIENT_TABLE
            for column in own:
                origin = main_origin if column.is_main else _Origin.OTHER_COLUMN
                identifiers[id(column)] = [column.identifier(row) for row in range(len(table.lines))]
                for identifier, name in zip(identifiers[id(column)], column.names, strict=True):
                    if identifier:
                        self._add(identifier, _Entry(origin, name, column.title))
        self._link_rows(identifiers)

    def in_barcode(self, slide_id: str) -> Identifier | None:
        name = read_barcode(slide_id).patient_id
        if not name:
            return None
        identifier = Identifier(BARCODE_SCHEME, normalise_name(name))
        self._add(identifier, _Entry(_Origin.BARCODE, name, "barcode"))
        return identifier

    def link(self, identifiers: Iterable[Identifier]) -> None:
        self._people.join(identifiers)

    def spelling(self, identifier: Identifier) -> str:
        return self._entries[identifier].spelling

    def resolve(self) -> tuple[dict[Identifier, str], dict[str, list[str]]]:
        """Each identifier's patient id, and the ids in patient columns that each patient id stands for."""
        groups = defaultdict[Identifier, list[Identifier]](list)
        for identifier in sorted(self._entries, key=lambda each: (self._entries[each].origin, each.value, each.scheme)):
            groups[self._people.root(identifier)].append(identifier)
        patient_of, merged, taken = dict[Identifier, str](), dict[str, list[str]](), set[str]()
        for group in groups.values():
            origin, name, title = self._entries[group[0]]
            while normalise_name(name) in taken:  # Another person has the same text in another column.
                name = f"{title} {name}"
            taken.add(normalise_name(name))
            patient_of |= dict.fromkeys(group, name)
            peers = [each for each in group[1:] if each.scheme == group[0].scheme or self._entries[each][0] == origin]
            merged[name] = list(dict.fromkeys([name, *map(self.spelling, peers)]))
        return patient_of, merged

    def _add(self, identifier: Identifier, entry: _Entry) -> None:
        known = self._entries.setdefault(identifier, entry)
        if entry.origin < known.origin:
            self._entries[identifier] = entry._replace(spelling=known.spelling)

    def _link_rows(self, identifiers: dict[int, list[Identifier | None]]) -> None:
        """Link the most reliable columns first, so that a column which contradicts them can be named."""
        columns = [column for own in self.columns if len(own) > 1 for column in own]
        # For each group, one id of each scheme that it holds, with the column that has it.
        held: dict[Identifier, dict[int, tuple[IdColumn, str]]] = {}
        first_in_row: dict[tuple[int, int], Identifier] = {}
        for column in sorted(columns, key=lambda column: (column.kind, not column.is_main)):
            for row, identifier in enumerate(identifiers[id(column)]):
                if not identifier:
                    continue
                root = self._people.root(identifier)
                held.setdefault(root, {identifier.scheme: (column, column.names[row])})
                row_root = self._people.root(first_in_row.setdefault((id(column.table), row), identifier))
                if root == row_root:
                    continue
                for scheme in sorted(held[root].keys() & held[row_root].keys()):
                    (other, first), (_, second) = held[root][scheme], held[row_root][scheme]
                    if scheme != identifier.scheme and _contradicts(column, other):
                        cause = f"{column.names[row]!r} belongs to both {first!r} and {second!r} in {other.title!r}"
                        raise IdColumnError(column, column.rows_by_value()[identifier.value], cause, ", or correct it")
                self._people.join([row_root, root])
                held[row_root] = held.pop(root) | held[row_root]


def patients_of_rows(table: Table, slide_key: str) -> list[str]:
    """The patient id of each row of a slide list, or "" where the row has none.

    The jobs that take a slide list have no --ignore-column, so a column that would merge different people is skipped.
    """
    ignored: list[str] = []
    while True:
        try:
            linker = PatientLinker([(table, slide_key, patient_column(table, ignored=ignored))], ignored)
            break
        except IdColumnError as error:
            warnings.warn(f"{error.cause}, so that column is not used to identify patients", stacklevel=2)
            ignored.append(error.key)
    patient_id = linker.resolve()[0]
    patients = []
    for row in range(len(table.lines)):
        found = [identifier for column in linker.columns[0] if (identifier := column.identifier(row))]
        patients.append(patient_id[found[0]] if found else "")
    return patients


def _contradicts(column: IdColumn, other: IdColumn) -> bool:
    """Whether it is an error that one value of `column` goes with two values of `other`.

    A person can have two ids or two cases. A case cannot belong to two people, or be two cases.
    """
    if other.kind == IdKind.PERSON:
        return column.kind != IdKind.PERSON
    return column.kind == other.kind == IdKind.CASE


def _match_schemes(columns: list[IdColumn]) -> None:
    """Give one scheme number to columns of different tables that hold the same ids."""
    same_name, shared_text, shared_numbers = range(3)  # The kinds of evidence, from the strongest.
    values = [{normalise_name(name) for name in column.names if name} for column in columns]
    candidates = []
    for (i, first), (j, second) in combinations(enumerate(columns), 2):
        shared = values[i] & values[j]
        if first.table is second.table or not shared:
            continue
        if first.stem == second.stem:
            candidates.append((same_name, -len(shared), i, j))
        elif not all(value.isdigit() for value in shared):
            candidates.append((shared_text, -len(shared), i, j))
        elif first.is_main and second.is_main:
            candidates.append((shared_numbers, -len(shared), i, j))

    joined_tables = set[tuple[int, int]]()
    for evidence, _, i, j in sorted(candidates):
        pair, schemes = (id(columns[i].table), id(columns[j].table)), (columns[i].scheme, columns[j].scheme)
        together = [column for column in columns if column.scheme in schemes]
        is_one_per_table = len({id(column.table) for column in together}) == len(together)
        # Equal numbers under different column names count only where nothing better joins the two tables.
        if evidence == same_name or (is_one_per_table and (evidence == shared_text or pair not in joined_tables)):
            joined_tables.add(pair)
            for column in together:
                column.scheme = schemes[0]
