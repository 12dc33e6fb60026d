"""Assigns groups of patients to parts of given sizes, keeping every class in proportion."""

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Indices

_ATTEMPTS = 128


def stratify_groups(groups: Indices, classes: Indices, fractions: list[float], rng: np.random.Generator) -> Indices:
    """The part of each patient. Patients of one group stay together."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, kind, totals = np.unique(classes, return_inverse=True, return_counts=True)
    lacking = np.outer(fractions, totals)
    parts, is_alone = np.empty(len(groups), np.int64), sizes[group] == 1
    if not is_alone.all():
        _, shared = np.unique(group[~is_alone], return_inverse=True)
        counts = np.zeros((shared.max() + 1, len(totals)))
        np.add.at(counts, (shared, kind[~is_alone]), 1)
        chosen, lacking = _assign_groups(counts, lacking, rng)
        parts[~is_alone] = chosen[shared]
    _assign_single_patients(np.flatnonzero(is_alone), kind, lacking, parts, rng)
    return parts


def _assign_groups(
    counts: NDArray[np.float64], wanted: NDArray[np.float64], rng: np.random.Generator
) -> tuple[Indices, NDArray[np.float64]]:
    """Greedily give each group, large ones first, to the part that lacks it most. Keep the best of many orders."""
    attempts = np.arange(max(1, min(_ATTEMPTS, 20_000_000 // (counts.size * len(wanted)))))
    orders = np.argsort(-counts.sum(axis=1) * rng.lognormal(0, 0.5, (len(attempts), len(counts))), axis=1)
    lacking, chosen = np.tile(wanted, (len(attempts), 1, 1)), np.empty_like(orders)
    weights = 1 / wanted.sum(axis=0)
    for group in orders.T:
        gain = np.einsum("apc,ac->ap", lacking, counts[group] * weights)
        # No part may stay empty, however poorly the groups fit.
        is_empty = (lacking == wanted).all(axis=2) & (wanted.sum(axis=1) > 0)
        if len(counts) <= 2 * len(wanted):
            gain += np.where(is_empty, 1e9, 0)
        part = np.argmax(gain + 1e-9 * rng.random(gain.shape), axis=1)
        chosen[attempts, group] = part
        lacking[attempts, part] -= counts[group]
    best = np.argmin((lacking**2 * weights).sum(axis=(1, 2)))
    return chosen[best], lacking[best]


def _assign_single_patients(
    patients: Indices, kind: Indices, lacking: NDArray[np.float64], parts: Indices, rng: np.random.Generator
) -> None:
    patients = rng.permutation(patients)
    patients = patients[np.argsort(kind[patients], kind="stable")]
    classes, starts = np.unique(kind[patients], return_index=True)
    shortfall = np.zeros(len(lacking))
    for each, members in zip(classes, np.split(patients, starts[1:]), strict=False):
        room = np.maximum(lacking[:, each], 0)
        exact = room * len(members) / room.sum()
        counts = np.floor(exact + 1e-9).astype(np.int64)
        # What does not divide evenly goes to the parts that earlier classes left short.
        shortfall += exact - counts
        extra = np.argsort(-shortfall - 1e-6 * rng.random(len(shortfall)))[: len(members) - counts.sum()]
        counts[extra] += 1
        shortfall[extra] -= 1
        parts[members] = np.repeat(np.arange(len(counts)), counts)
