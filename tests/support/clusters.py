"""A run of synthetic features with three known kinds of tile."""

import numpy as np

from tests.support.runs import feature_run

CENTRES = 4 * np.random.default_rng(0).normal(size=(3, 12))


def three_kinds(seed=0):
    """Ten slides that mix three kinds of tile: their features, and each tile's kind."""
    rng = np.random.default_rng(seed)
    kinds = {f"{n:03}": rng.choice(3, 150 + 40 * n, p=rng.dirichlet([8, 4, 2])) for n in range(10)}
    return {name: CENTRES[own] + rng.normal(size=(len(own), 12)) for name, own in kinds.items()}, kinds


def three_kinds_run(folder):
    return feature_run(folder, three_kinds()[0] | {"blank": np.empty((0, 12))})


def write_patients(path):
    path.write_text("\n".join(["slide_id,patient_id,age", *(f"{n:03},p{n // 2},{50 + n // 2}" for n in range(10))]))
    return path
