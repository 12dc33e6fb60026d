"""Samplers choose the tiles of each random batch. The choice depends only on the seed, the step and the rank."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Indices
from ..core.errors import InputError, SlideError
from ..core.settings import require
from .settings import errors_name_keywords_outside_jobs

_BATCH, _JITTER, _VIEWS, _EPOCH, _CYCLE, _AGAIN = range(6)


def launched_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun states them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True, kw_only=True)
class Sampler(ABC):
    """The settings that all samplers take."""

    groups_by_slide: ClassVar[bool] = False
    """Whether a batch consists of groups of tiles from a few slides."""

    steps: int | None = None
    """The number of batches in each pass over the stream. With None, a pass never ends."""
    seed: int = 0
    jitter: bool = False
    """Move tiles off the grid, towards neighbours that are tissue too."""
    pool: int | None = None
    """Draw from only this many slides at a time, so that their bytes stay in a cache."""
    pool_steps: int = 16
    """The number of steps after which the oldest slide in the pool is replaced."""
    rank: int | None = None
    ranks: int | None = None
    """By default both are those of `torch.distributed`, or of torchrun's variables."""

    @errors_name_keywords_outside_jobs()
    def __post_init__(self) -> None:
        for name, least in (("steps", 0), ("seed", 0), ("pool", 1), ("pool_steps", 1), ("rank", 0), ("ranks", 1)):
            value = getattr(self, name)
            is_whole = isinstance(value, int | np.integer) and least <= value < 2**63
            is_valid = is_whole or (value is None and getattr(Sampler, name) is None)
            require(self, name, bool(is_valid), f"a whole number, {least} or more")
        if (self.rank is None) != (self.ranks is None) or (self.rank or 0) >= (self.ranks or 1):
            raise InputError(f"there is no rank {self.rank} of {self.ranks}; give both, with rank below ranks")

    def with_rank(self) -> Self:
        """A copy whose `rank` and `ranks` are filled in."""
        import torch.distributed as distributed

        if self.ranks is not None:
            return self
        if distributed.is_available() and distributed.is_initialized():
            return replace(self, rank=distributed.get_rank(), ranks=distributed.get_world_size())
        rank, ranks = launched_rank()
        return replace(self, rank=rank, ranks=ranks)

    def check(self, slides: int, batch_size: int) -> None:  # noqa: B027
        """Raise `InputError` if this number of slides cannot give such batches."""

    def jitters(self, batch_size: int, step: int, attempt: int = 0) -> NDArray[np.float64]:
        """[batch_size, 2] the fraction of a stride by which each tile may move."""
        shape = batch_size, 2
        return self._generator(_JITTER, step, attempt).random(shape) if self.jitter else np.zeros(shape)

    def view_seed(self, step: int) -> list[int]:
        return [self.seed, _VIEWS, self.rank or 0, step]

    def draw(
        self, counts: Indices, batch_size: int, step: int, attempt: int = 0, without: Collection[int] = ()
    ) -> Indices:
        """[batch_size, 3] distinct tiles: pixel size, slide and number. `counts` is [pixel sizes, slides].

        Later attempts draw replacements for unusable tiles, and avoid the slides in `without`.
        """
        slides = np.flatnonzero(counts.any(axis=0))
        first_slide = None if attempt or self.pool else self._first_slide(len(slides), step)
        slides = np.setdiff1d(slides, list(without), assume_unique=True) if without else slides
        if counts[:, slides].sum() < batch_size:
            raise SlideError(f"too few slides can be read to fill a batch of {batch_size}; check their storage")
        if self.pool:
            slides = self._pooled(counts, slides, batch_size, step)
        drawn = self._draw(counts[:, slides], batch_size, self._generator(_BATCH, step, attempt), first_slide)
        drawn[:, 1] = slides[drawn[:, 1]]
        return drawn

    def draw_again(self, counts: Indices, tiles: Indices, step: int, attempt: int) -> Indices:
        """Draw other tiles from the same slides and pixel sizes. They are not always distinct."""
        numbers = self._generator(_AGAIN, step, attempt).integers(counts[tiles[:, 0], tiles[:, 1]])
        return np.column_stack([tiles[:, :2], numbers])

    @abstractmethod
    def _draw(self, counts: Indices, batch_size: int, rng: np.random.Generator, first_slide: int | None) -> Indices: ...

    def _generator(self, purpose: int, step: int, attempt: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose, self.rank or 0, step, attempt])

    def _first_slide(self, slides: int, step: int) -> int:
        """In each epoch, every slide is the first slide of exactly one batch of one rank."""
        epoch, place = divmod(step * (self.ranks or 1) + (self.rank or 0), slides)
        return int(_shuffled(self.seed, _EPOCH, epoch, slides)[place])

    def _pooled(self, counts: Indices, slides: Indices, batch_size: int, step: int) -> Indices:
        """The slides in the pool. Ranks start evenly spaced in a shuffled order, which is new in each cycle."""
        total = counts.shape[1]
        cycle, place = divmod((self.rank or 0) * total // (self.ranks or 1) + step // self.pool_steps, total)
        ahead = np.append(
            _shuffled(self.seed, _CYCLE, cycle, total)[place:], _shuffled(self.seed, _CYCLE, cycle + 1, total)
        )
        ahead = ahead[np.sort(np.unique(ahead, return_index=True)[1])]
        ahead = ahead[np.isin(ahead, slides)]
        filling_a_batch = int(np.searchsorted(counts[:, ahead].sum(axis=0).cumsum(), batch_size)) + 1
        return ahead[: max(self.pool or 0, filling_a_batch)]


@dataclass(frozen=True, kw_only=True)
class UniformSampler(Sampler):
    """Every tissue tile is as likely as any other of its pixel size, and so is every pixel size."""

    def _draw(self, counts: Indices, batch_size: int, rng: np.random.Generator, first_slide: int | None) -> Indices:
        totals = counts.sum(axis=1)
        wanted = rng.multinomial(batch_size, (totals > 0) / np.count_nonzero(totals))
        taken = _top_up(np.minimum(wanted, totals), totals, batch_size)
        starts = np.cumsum(totals) - totals
        picks = [
            start + rng.choice(total, n, replace=False) for start, total, n in zip(starts, totals, taken, strict=True)
        ]
        tiles, ends = rng.permutation(np.concatenate(picks)), np.cumsum(counts)
        cell = np.searchsorted(ends, tiles, "right")
        return np.column_stack([*np.divmod(cell, counts.shape[1]), tiles - ends[cell] + counts.ravel()[cell]])


@dataclass(frozen=True)
class TwoLevelSampler(Sampler):
    """`slides_per_batch` distinct slides, then an equal number of distinct tiles from each (Zhu et al. 2022).

    A slide with too few tiles gives all it has, and further slides make up the rest.
    """

    groups_by_slide = True

    slides_per_batch: int = 4

    @errors_name_keywords_outside_jobs()
    def __post_init__(self) -> None:
        super().__post_init__()
        is_whole = isinstance(self.slides_per_batch, int | np.integer)
        require(self, "slides_per_batch", is_whole and self.slides_per_batch >= 1, "a whole number, 1 or more")
        require(self, "pool", not self.pool or self.pool >= self.slides_per_batch, "at least --slides-per-batch")

    def check(self, slides: int, batch_size: int) -> None:
        if slides < self.slides_per_batch:
            raise InputError(
                f"--slides-per-batch is {self.slides_per_batch}, but only {slides} slides are usable; lower it, "
                "or give more slides"
            )
        if batch_size % self.slides_per_batch:
            raise InputError(
                f"--slides-per-batch {self.slides_per_batch} does not divide a batch of {batch_size}; change either"
            )

    def _draw(self, counts: Indices, batch_size: int, rng: np.random.Generator, first_slide: int | None) -> Indices:
        slides = rng.choice(counts.shape[1], min(counts.shape[1], batch_size), replace=False)
        if first_slide is not None:
            slides = np.append(first_slide, slides[slides != first_slide])
        # Each slide is used at one of its pixel sizes. Its other sizes are used only if tiles run out.
        scales = np.argsort(rng.random((len(counts), len(slides))) + (counts[:, slides] == 0), axis=0).ravel()
        slides = np.tile(slides, len(counts))
        available, per_slide = counts[scales, slides], batch_size // self.slides_per_batch
        taken = _top_up(np.zeros_like(available), np.minimum(available, per_slide), batch_size)
        taken = _top_up(taken, available, batch_size)
        tiles = [rng.choice(available[at], taken[at], replace=False) for at in np.flatnonzero(taken)]
        return np.column_stack([scales.repeat(taken), slides.repeat(taken), np.concatenate(tiles)])


def _top_up(taken: Indices, limits: Indices, total: int) -> Indices:
    """Increase the entries of `taken` to their `limits`, in order, until they sum to `total`."""
    available = limits - taken
    return taken + np.clip(total - taken.sum() - (np.cumsum(available) - available), 0, available)


@lru_cache(maxsize=8)
def _shuffled(seed: int, purpose: int, repeat: int, count: int) -> Indices:
    return np.random.default_rng([seed, purpose, repeat]).permutation(count)
