"""Measures how far a slide lies from the slides on which a model was trained."""

import numpy as np
import torch

from ...core.arrays import Floats
from ...runs.slide_vectors import Vectors

FEWEST_SLIDES = 10

_NEIGHBOURS, _MOST_REFERENCES = 5, 1000
_DEVIATIONS, _MAD_TO_DEVIATION, _SMALLEST_LIMIT = 4.0, 1.4826, 1.5


class TrainingDistance:
    """A slide's mean distance to its nearest training slides, relative to that of a typical training slide.

    Nearest neighbours are used because a cohort has groups, such as sites, and its centre may lie between them.
    """

    def __init__(self, vectors: Vectors) -> None:
        """`vectors` are the different mean feature vectors of at least `FEWEST_SLIDES` training slides."""
        self._vectors = torch.from_numpy(vectors).double()
        references = self._vectors[:: -(-len(vectors) // _MOST_REFERENCES)]
        own = self._distances(references, skipped=1)
        self._typical = float(np.median(own))
        # The logarithm is used because the distances have a long upper tail.
        spread = _MAD_TO_DEVIATION * np.median(np.abs(np.log(own / self._typical)))
        self.limit = max(_SMALLEST_LIMIT, float(np.exp(_DEVIATIONS * spread)))
        """A slide with a larger distance is unlike the training slides."""

    def __call__(self, vector: Vectors) -> float:
        return float(self._distances(torch.from_numpy(vector).double()[None], skipped=0)[0]) / self._typical

    def _distances(self, queries: torch.Tensor, skipped: int) -> Floats:
        nearest = torch.cdist(queries, self._vectors).topk(_NEIGHBOURS + skipped, largest=False).values
        return nearest[:, skipped:].mean(dim=1).numpy()
