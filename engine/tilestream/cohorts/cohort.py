"""A cohort: patients, their slides, and the columns that describe them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError
from ..core.settings import as_list
from .barcodes import NORMAL, read_barcode
from .columns import Columns, Member, canonical_value
from .join import Exclusion, Join
from .notes import describe_merged_ids, describe_tables
from .settings import CohortSettings, TableLike, Tables
from .tables import column_key
from .where import Condition

if TYPE_CHECKING:
    import pandas as pd

_SITE_COLUMNS = (
    *("site", "site_id", "tissue_source_site", "center", "centre", "hospital", "institution"),
    *("siteid", "center_id", "centre_id", "hospital_name", "institution_id"),
)
_SITE = "site_in_any_table"
FROM_BARCODE = ("site", "sample_type", "preparation")


def load_cohort(tables: Tables, slide_ids: Iterable[str] | None = None, **options: Any) -> Cohort:
    """Merge tables and join them to `slide_ids`, or else to the slides that they name.

    `options` are the fields of `CohortSettings`, such as `where=["age>=50"]` and `include_normal`.
    """
    return Cohort(as_list(tables), None if slide_ids is None else list(slide_ids), CohortSettings(**options))


class Cohort:
    """Made by `load_cohort`. Columns come back in the order of `members`."""

    def __init__(self, tables: Sequence[TableLike], slide_ids: list[str] | None, settings: CohortSettings) -> None:
        self._join = Join(tables, slide_ids, settings)
        self._columns = Columns(self._join.joined)
        self._paths = [each.table.path for each in self._join.joined]
        site_columns = self._gather_sites(settings.site_column)
        self.members: list[Member] = self._join.members
        self.exclusions: list[Exclusion] = self._join.excluded
        self.patient_of: dict[str, str] = self._join.patient_of
        self.notes: list[str] = []
        """Sentences that say how the tables were read, for every analysis to print."""
        self._barcodes = {member: read_barcode(member.slide_id) for member in self.members}
        self._barcodes |= {m: read_barcode(m.patient_id) for m, code in self._barcodes.items() if not code.patient_id}

        texts = [settings.where] if isinstance(settings.where, str) else settings.where or []
        # Each condition sees every row, so that their order does not matter.
        verdicts = [(each, self._holds(each)) for text in texts for each in Condition.parse(text)]
        reasons = [
            next((f"fails --where {each.text}" for each, holds in verdicts if not holds[n]), "")
            for n in range(len(self.members))
        ]
        for n, member in enumerate(self.members):
            if not settings.include_normal and self._barcodes[member].sample_type in (NORMAL, "control"):
                reasons[n] = "normal tissue (see --include-normal)"
        self.notes += describe_tables(self._join, site_columns)
        if any(code.site for code in self._barcodes.values()):
            self.notes.append("TCGA barcodes give the sites of their slides.")
        elif not any(site_columns):
            self.notes.append("No column gives sites.")
        self.notes += describe_merged_ids(self._join)
        self.exclude(reasons)

    def ids_of(self, patient_id: str) -> list[str]:
        """A patient's id, and any others that were merged into it."""
        return self._join.merged_ids.get(patient_id, [patient_id])

    def has(self, column: str) -> bool:
        return self._columns.has(column)

    def text(self, column: str) -> list[str]:
        """ "" where a value is missing. `site`, `sample_type` and `preparation` fall back on the barcode."""
        key = column_key(column)
        if key in ("slide_id", "patient_id"):
            return [getattr(member, key) for member in self.members]
        if key not in FROM_BARCODE:
            return self._columns.text(column, self.members)
        source = _SITE if key == "site" else column
        stated = self._columns.text(source, self.members) if self.has(source) else [""] * len(self.members)
        return [
            value or getattr(self._barcodes[member], key) for value, member in zip(stated, self.members, strict=True)
        ]

    def numbers(self, column: str) -> list[float | None]:
        return self._columns.numbers(column, self.members)

    def place(self, column: str, members: Sequence[Member]) -> str:
        """The file, column and rows that speak of these members, for a message."""
        return self._columns.place(column, members)

    def exclude(self, reasons: Sequence[str]) -> None:
        """Drop each member whose reason is not empty. Raises if none is left."""
        for member, reason in zip(self.members, reasons, strict=True):
            if reason:
                self._join.exclude(member, reason)
        self.members = [member for member, reason in zip(self.members, reasons, strict=True) if not reason]
        if not self.members:
            examples = {each.reason: each.slide_id or each.patient_id for each in reversed(self.exclusions)}
            why = "; ".join(
                f"{reason}: {count}, such as {examples[reason]!r}" for reason, count in self.reasons().items()
            )
            raise InputError(
                f"no row of {' or '.join(map(str, self._paths))} is left ({why or 'it has none'}); check the ids"
            )

    def reasons(self) -> dict[str, int]:
        return dict(Counter(each.reason for each in self.exclusions).most_common())

    @property
    def slides(self) -> pd.DataFrame:
        """slide_id, patient_id, site, sample_type and preparation of each member."""
        import pandas as pd

        return pd.DataFrame({name: self.text(name) for name in ("slide_id", "patient_id", *FROM_BARCODE)})

    @property
    def excluded(self) -> pd.DataFrame:
        """file, row, slide_id, patient_id and reason of each row or slide that was left out."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.exclusions), columns=list(Exclusion.__annotations__))

    def sites(self) -> list[set[str]]:
        """Every name that each member's site goes by: the tables', and its barcode's."""
        stated, coded = self.text("site"), [self._barcodes[member].site for member in self.members]
        # One value for all, such as "Lung", says nothing.
        if len(set(stated)) == 1:
            stated = coded
        return [set(names) - {""} for names in zip(stated, coded, strict=True)]

    def _gather_sites(self, named: str | None) -> list[str | None]:
        """Returns the site column of each table, since each may have its own name for it."""
        if named and named != "barcode":
            self._columns.text(named, [])
        chosen = []
        for table in (each.table for each in self._join.joined):
            keys = [key for key in ([column_key(named)] if named else _SITE_COLUMNS) if key in table.columns]
            # A `site` that is "Lung" in every row must not hide a `hospital` beside it.
            varying = [
                key for key in keys if len({canonical_value(cell) for cell in set(table.columns[key])} - {""}) > 1
            ]
            chosen.append(key := table.first_of([*varying, *keys]))
            if key:
                table.columns[_SITE], table.titles[_SITE] = table.columns[key], table.titles[key]
        return chosen

    def _holds(self, condition: Condition) -> list[bool]:
        if condition.is_numeric:
            return condition.holds_for_numbers(self.numbers(condition.column))
        return condition.holds_for_text(self.text(condition.column))
