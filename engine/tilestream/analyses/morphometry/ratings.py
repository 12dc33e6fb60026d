"""Writes the blinded sheet on which pathologists rate tiles, and reads their answers."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ...cohorts.columns import canonical_value
from ...cohorts.settings import Tables
from ...cohorts.tables import Table, is_frame, read_table, table_path
from ...core.errors import InputError
from ...core.settings import as_list
from ..common.nuclei.compare import FEATURES
from .settings import Blanks

PERSON_COLUMNS = ("rater", "reader", "pathologist", "observer")
_CROSSES = {"x", "✗", "✘", "\N{MULTIPLICATION SIGN}"}
_YES = {1, "yes", "y", "true", "t", "present", "positive", "pos", "+", "(+)", "✓", "✔", "√"}
_NO = {0, "no", "n", "false", "f", "absent", "negative", "neg", "none", "-", "(-)", "\N{EN DASH}", "\N{MINUS SIGN}"}
_UNSURE = {"", "?", "unsure", "uncertain", "unknown", "equivocal", "indeterminate"}

# Without vowels no name is a word, and without digits a spreadsheet cannot mistake a name for a number.
_LETTERS, _NAME_LENGTH = "bcdfghjkmnpqrstvwxz", 10


def yes_or_no(cell: str) -> bool | None:
    """Returns None for a word that means neither."""
    word = cell if cell == "-" else canonical_value(cell)
    if word in _YES:
        return True
    return False if word in _NO else None


def is_unsure(cell: str) -> bool:
    return yes_or_no(cell) is None and canonical_value(cell) in _UNSURE


def row_authors(table: Table) -> list[str]:
    """Returns who filled in each row: the last name at or above it in a column of names, or else the file's path."""
    column = table.first_of(PERSON_COLUMNS)
    if not column:
        return [str(table.path)] * len(table.lines)
    spellings: dict[str, str] = {}
    authors, name = [], str(table.path)
    for cell in table.columns[column]:
        if cell:
            name = spellings.setdefault(cell.casefold(), cell)
        authors.append(name)
    return authors


def read_answer_tables(tables: Tables, any_of: Collection[str], remedy: str) -> Iterator[Table]:
    """Reads each file once. DataFrames are numbered, so that each counts as another person's answers."""
    seen = set()
    for number, source in enumerate(as_list(tables), 1):
        if is_frame(source):
            yield replace(read_table(source, any_of, remedy), path=Path(f"DataFrame {number}"))
        elif (path := table_path(source).resolve()) not in seen:
            seen.add(path)
            yield read_table(source, any_of, remedy)


@dataclass(frozen=True)
class Ratings:
    votes: pd.DataFrame
    """It has the columns `rater`, `picture` and `source` (the file), and `FEATURES` as 1, 0 or NaN."""
    notes: list[str]

    def among(self, pictures: Collection[str]) -> "Ratings":
        """Keeps the ratings of these pictures. Names never change, so a sheet from before a rerun still applies."""
        is_known, notes = self.votes.picture.isin(pictures), list(self.notes)
        for source, others in self.votes[~is_known].groupby("source").picture:
            if source not in set(self.votes.source[is_known]):
                raise InputError(
                    f"the pictures in {source} are not among these tiles; "
                    "give the heatmap and translate results that the sheet was made from"
                )
            notes.append(
                f"Pictures in {Path(source).name} that are not among these tiles were left out "
                f"({others.nunique():,}, such as {others.iloc[0]})."
            )
        return Ratings(self.votes[is_known], notes)

    def majority(self) -> pd.DataFrame:
        """Returns the majority's rating of each rated picture, and NaN for a tie."""
        fractions = self.votes.groupby("picture")[list(FEATURES)].mean().dropna(axis=1, how="all")
        return fractions.round().where(fractions != 0.5)

    def agreement(self) -> pd.DataFrame:
        """Returns each feature's fraction of agreeing pairs and Fleiss's kappa, over pictures with several raters."""
        rows = []
        for feature in FEATURES:
            counts = self.votes.groupby("picture")[feature].agg(["sum", "count"])
            yes, raters = counts[counts["count"] > 1].to_numpy(float).T
            if len(yes):
                agreeing = 1 - np.mean(2 * yes * (raters - yes) / (raters * (raters - 1)))
                prevalence = np.mean(yes / raters)
                kappa = 1 - (1 - agreeing) / (2 * prevalence * (1 - prevalence)) if 0 < prevalence < 1 else np.nan
                rows.append((feature, len(yes), int((2 * yes == raters).sum()), agreeing, kappa))
        return pd.DataFrame(rows, columns=["feature", "pictures", "ties", "agreement", "kappa"])


def blind_name(identity: bytes) -> str:
    """Returns a meaningless name that is the same in every rerun. Sorting by it shuffles the pictures."""
    return "".join(_LETTERS[byte % len(_LETTERS)] for byte in hashlib.sha256(identity).digest()[:_NAME_LENGTH])


def blank_sheet(pictures: Iterable[str]) -> pd.DataFrame:
    return pd.DataFrame({"picture": sorted(set(pictures))}).assign(**dict.fromkeys([*FEATURES, "comment"], ""))


def read_ratings(tables: Tables, blanks: Blanks) -> Ratings:
    sheets, notes = [], []
    remedy = "fill in the rating/sheet.csv that `tilestream morphometry` writes"
    for table in read_answer_tables(tables, ["picture"], remedy):
        cells = _cells(table)
        for rater, own in cells.groupby("rater", sort=False):
            votes, blanks_mean_no = _votes(own.drop(columns=["rater", "picture"]), own.picture, table, blanks)
            sheets.append(own[["rater", "picture"]].assign(source=str(table.path)).join(votes))
            if blanks_mean_no:
                notes.append(f"Blanks in the ratings of {Path(rater).name} were taken as no.")
    votes = pd.concat(sheets).reindex(columns=["rater", "picture", "source", *FEATURES])
    by_picture = votes.groupby(["rater", "picture"], as_index=False)
    conflicts = votes[by_picture[list(FEATURES)].transform("nunique").max(axis=1).to_numpy() > 1]
    if len(conflicts):
        source, picture = conflicts.iloc[0][["source", "picture"]]
        raise InputError(f"{source} rates {picture} twice, differently; keep one, or add a `rater` column")
    return Ratings(by_picture.first(), notes)


def _cells(table: Table) -> pd.DataFrame:
    features = {name: table.columns[name] for name in FEATURES if name in table.columns}
    if not any(any(cells) for cells in features.values()):
        raise InputError(f"{table.path} has no ratings; write yes or no under {', '.join(FEATURES[:2])} and the rest")
    names = [
        cell.casefold().replace("\\", "/").rpartition("/")[2].removesuffix(".jpg") for cell in table.columns["picture"]
    ]
    cells = pd.DataFrame({"rater": row_authors(table), "picture": names} | features)
    nameless = cells[(cells.picture == "") & (cells[list(features)] != "").any(axis=1)]
    if len(nameless):
        raise InputError(
            f"{table.place('picture', nameless.index.tolist())}: a rating has no picture; fill in the picture's name"
        )
    return cells[cells.picture != ""]


def _votes(cells: pd.DataFrame, pictures: pd.Series, table: Table, blanks: Blanks) -> tuple[pd.DataFrame, bool]:
    """Returns one rater's votes, and whether any blank was taken as no."""
    is_cross, is_blank = cells.map(lambda cell: cell.casefold() in _CROSSES), cells == ""
    votes = cells.map(yes_or_no).astype(float)
    for feature, is_unclear in (votes.isna() & ~is_cross & ~cells.map(is_unsure)).items():
        if rows := cells.index[is_unclear].tolist():
            raise InputError(
                f"{table.place(feature, rows)}: {cells[feature][rows[0]]!r} is unclear; write yes, no or ?"
            )
    yeses, noes = ((votes == value).to_numpy().sum() for value in (1, 0))
    if yeses and not noes and is_cross.to_numpy().any() and blanks != "no":
        raise InputError(
            f"{table.path} has both x and yes; if x means no, replace it with no, and otherwise give --blanks no"
        )
    is_marked = ~is_blank.all(axis=1)
    if blanks == "auto" and 0 < noes < is_blank.loc[is_marked, ~is_blank.all()].to_numpy().sum():
        raise InputError(f"{table.path} has both no and many blanks; give --blanks no, or --blanks unrated")

    if blanks == "auto" and not noes:
        # The rater may have skipped a feature, or stopped at their last tick.
        is_blank.loc[:, is_blank.all()] = False
        is_blank.loc[~(pictures <= max(pictures[is_marked], default=""))] = False
    elif blanks != "no":
        is_blank.loc[:] = False
    return votes.mask(is_cross, 1.0).mask(is_blank, 0.0), bool(is_blank.to_numpy().any())
