"""Removes copies of images, and assigns whole patients to cross-validation folds."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ...cohorts.ids import normalise_name
from ...cohorts.patients import DisjointSets
from ...cohorts.stratify import stratify_groups
from ...core.arrays import Indices
from ...core.errors import InputError
from .sources import LeftOut, Tile

_ATTEMPTS = 20


class Folds:
    """The tiles that are used, with the class, group and fold of each.

    A group is a patient where that is known, or else a slide, or else one image. A group is never divided.
    """

    def __init__(self, tiles: Sequence[Tile], count: int, seed: int, left_out: Sequence[LeftOut] = ()) -> None:
        """`left_out` is what the source could not use. It explains a class that has too few tiles."""
        self.left_out = list(left_out)
        self.tiles = self._without_copies(tiles)
        has_patients, has_slides = any(tile.patient_id for tile in tiles), any(tile.slide_id for tile in tiles)
        self.unit = "patient" if has_patients else "slide" if has_slides else "image"
        self.classes = sorted({tile.label for tile in self.tiles})
        self.labels = _numbered((tile.label for tile in self.tiles), self.classes)
        self.groups = self._find_groups(tiles)
        self._require_two_groups_in_each_class()
        sites = [normalise_name(tile.site) for tile in self.tiles]
        self.sites = _numbered(sites, [""]) - 1
        """This is -1 where the site is unknown."""
        slides = zip(self.groups.tolist(), (normalise_name(tile.slide_id) for tile in self.tiles), strict=True)
        self.slides = _numbered(slides)
        """Where the slides are unknown, each group counts as one slide."""
        self.folds = self._assign(min(count, int(self.groups.max()) + 1), np.random.default_rng(seed))

    def _without_copies(self, tiles: Sequence[Tile]) -> list[Tile]:
        copies = defaultdict[str, list[Tile]](list)
        for tile in tiles:
            copies[tile.digest].append(tile)
        kept = []
        for first, *others in copies.values():
            if other := next((tile for tile in others if tile.label != first.label), None):
                detail = f"{first} is {first.label}, and {other} is {other.label}"
                self.left_out += [
                    LeftOut(str(tile), "the same image is in two classes", detail) for tile in (first, *others)
                ]
            else:
                kept.append(first)
                self.left_out += [LeftOut(str(tile), "a copy of another image", str(first)) for tile in others]
        # A stream reads each slide's tiles in the order of its grid.
        is_kept = set(map(id, kept))
        return [tile for tile in tiles if id(tile) in is_kept]

    def _find_groups(self, every_tile: Sequence[Tile]) -> Indices:
        """Copies that were left out count too, because they show that two patients are one person."""

        def keys(tile: Tile) -> list[tuple[str, str]]:
            ids = [
                ("patient", tile.patient_id),
                ("slide", tile.slide_id),
                *(("file", name) for name in tile.slide_files),
            ]
            known = [(kind, normalise_name(name)) for kind, name in ids if name]
            return known if known and tile.is_blank else [*known, ("image", tile.digest)]

        groups = DisjointSets[tuple[str, str]]()
        for tile in every_tile:
            groups.join(keys(tile))
        return _numbered(groups.root(keys(tile)[0]) for tile in self.tiles)

    def _require_two_groups_in_each_class(self) -> None:
        reasons = Counter(each.reason for each in self.left_out)
        examples = {each.reason: each for each in reversed(self.left_out)}
        why = "".join(f"; {describe(examples[reason], count)}" for reason, count in reasons.most_common(3))
        if len(self.classes) < 2:
            found = f"all have the class {self.classes[0]!r}" if self.classes else "there are none"
            raise InputError(f"evaluation needs usable tiles of at least two classes, but {found}{why}")
        pairs = np.unique(np.column_stack([self.labels, self.groups]), axis=0)
        if len(rare := np.flatnonzero(np.bincount(pairs[:, 0]) < 2)):
            raise InputError(
                f"the class {self.classes[rare[0]]!r} has only one {self.unit}, which cannot be used both to train and "
                f"to test; add more {self.unit}s, or leave the class out{why}"
            )

    def _assign(self, count: int, rng: np.random.Generator) -> Indices:
        for _ in range(_ATTEMPTS):
            folds = stratify_groups(self.groups, self.labels, [1 / count] * count, rng)
            pairs = np.unique(np.column_stack([self.labels, folds]), axis=0)
            if not len(confined := np.flatnonzero(np.bincount(pairs[:, 0]) < 2)):
                return np.unique(folds, return_inverse=True)[1]
        raise InputError(
            f"all {self.unit}s of the class {self.classes[confined[0]]!r} fall in one fold; give more --folds, or add "
            f"more {self.unit}s"
        )


def describe(example: LeftOut, count: int) -> str:
    """Say how many were left out for the reason of this example."""
    detail = f": {example.detail}" if example.detail else ""
    return f"{count:,} left out ({example.reason}), such as {example.name}{detail}"


def _numbered(values: Iterable[Hashable], first: Iterable[Hashable] = ()) -> Indices:
    """Number the values in the order in which they appear, after those in `first`."""
    numbers = {value: number for number, value in enumerate(first)}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
