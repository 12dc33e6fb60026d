"""The blinded sheet on which pathologists rate tiles: going out, and coming back."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ...cohorts.tables import Table, read_table
from ...core.errors import InputError
from .answers import CROSSES, is_unsure, people, yes_or_no
from .settings import FEATURES, Blanks

# No vowels, so that no name is a word, and no digits, so that a spreadsheet takes none for a number.
_LETTERS, _NAME_LENGTH = "bcdfghjkmnpqrstvwxz", 10


@dataclass(frozen=True)
class Ratings:
    votes: pd.DataFrame
    """`rater`, `picture`, `source` (the file), and `FEATURES` as 1, 0 or NaN."""
    notes: list[str]

    def among(self, pictures: Collection[str]) -> "Ratings":
        """A name means one picture for good, so a sheet from before a rerun still counts for those that remain."""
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

    def verdicts(self) -> pd.DataFrame:
        """The majority's for each rated picture, and NaN for a tie."""
        shares = self.votes.groupby("picture")[list(FEATURES)].mean().dropna(axis=1, how="all")
        return shares.round().where(shares != 0.5)

    def agreement(self) -> pd.DataFrame:
        """For each feature, over pictures with several raters: the share of pairs that agree, and Fleiss's kappa."""
        rows = []
        for feature in FEATURES:
            counts = self.votes.groupby("picture")[feature].agg(["sum", "count"])
            yes, raters = counts[counts["count"] > 1].to_numpy(float).T
            if len(yes):
                agreeing, share = 1 - np.mean(2 * yes * (raters - yes) / (raters * (raters - 1))), np.mean(yes / raters)
                kappa = 1 - (1 - agreeing) / (2 * share * (1 - share)) if 0 < share < 1 else np.nan
                rows.append((feature, len(yes), int((2 * yes == raters).sum()), agreeing, kappa))
        return pd.DataFrame(rows, columns=["feature", "pictures", "ties", "agreement", "kappa"])


def blind_name(identity: bytes) -> str:
    """The same in every rerun for the same picture. Sorting by it shuffles the pictures."""
    return "".join(_LETTERS[byte % len(_LETTERS)] for byte in hashlib.sha256(identity).digest()[:_NAME_LENGTH])


def blank_sheet(pictures: Iterable[str]) -> pd.DataFrame:
    return pd.DataFrame({"picture": sorted(set(pictures))}).assign(**dict.fromkeys([*FEATURES, "comment"], ""))


def read_ratings(paths: list[Path], blanks: Blanks) -> Ratings:
    sheets, notes = [], []
    for path in paths:
        table = read_table(path, ["picture"], "fill in the rating/sheet.csv that `tilestream morphometry` writes")
        cells = _cells(table)
        for rater, own in cells.groupby("rater", sort=False):
            votes, is_filled = _votes(own.drop(columns=["rater", "picture"]), own.picture, table, blanks)
            sheets.append(own[["rater", "picture"]].assign(source=str(path)).join(votes))
            notes += [f"Blanks in the ratings of {Path(rater).name} were taken as no."] * is_filled
    votes = pd.concat(sheets).reindex(columns=["rater", "picture", "source", *FEATURES])
    by_picture = votes.groupby(["rater", "picture"], as_index=False)
    if len(twice := votes[by_picture[list(FEATURES)].transform("nunique").max(axis=1).to_numpy() > 1]):
        source, picture = twice.iloc[0][["source", "picture"]]
        raise InputError(f"{source} rates {picture} twice, differently; keep one, or add a `rater` column")
    return Ratings(by_picture.first(), notes)


def _cells(table: Table) -> pd.DataFrame:
    features = {name: table.columns[name] for name in FEATURES if name in table.columns}
    if not any(any(cells) for cells in features.values()):
        raise InputError(f"{table.path} has no ratings; write yes or no under {', '.join(FEATURES[:2])} and the rest")
    names = [
        cell.casefold().replace("\\", "/").rpartition("/")[2].removesuffix(".jpg") for cell in table.columns["picture"]
    ]
    cells = pd.DataFrame({"rater": people(table), "picture": names} | features)
    if len(nameless := cells[(cells.picture == "") & (cells[list(features)] != "").any(axis=1)]):
        raise InputError(f"{table.place('picture', nameless.index.tolist())}: a rating has no picture; name it")
    return cells[cells.picture != ""]


def _votes(cells: pd.DataFrame, pictures: pd.Series, table: Table, blanks: Blanks) -> tuple[pd.DataFrame, bool]:
    """One rater's, and whether any blank was taken as no."""
    is_cross, is_blank = cells.map(lambda cell: cell.casefold() in CROSSES), cells == ""
    votes = cells.map(yes_or_no).astype(float)
    for feature, is_odd in (votes.isna() & ~is_cross & ~cells.map(is_unsure)).items():
        if rows := cells.index[is_odd].tolist():
            raise InputError(
                f"{table.place(feature, rows)}: {cells[feature][rows[0]]!r} is unclear; write yes, no or ?"
            )
    yeses, noes = ((votes == value).to_numpy().sum() for value in (1, 0))
    if yeses and not noes and is_cross.to_numpy().any() and blanks != "no":
        raise InputError(f"{table.path} has x beside yes; if x means no write no, and otherwise give --blanks no")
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
