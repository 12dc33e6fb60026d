"""Exact nearest neighbours, by faiss."""

import faiss
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Indices

# This is GPU_MAX_SELECTION_K in faiss's source. Its GPU kernels refuse a larger k.
_MAX_K_ON_GPU = 2048


class NeighbourSearch:
    """Finds k neighbours on the current GPU if faiss-gpu is installed and supports that k, and otherwise on the CPU."""

    def __init__(self, k: int, metric: int = faiss.METRIC_L2, allow_gpu: bool = True) -> None:
        self._k, self._metric = k, metric
        self._gpu = faiss.StandardGpuResources() if allow_gpu and k <= _MAX_K_ON_GPU and faiss.get_num_gpus() else None

    def __call__(self, queries: NDArray[np.float32], rows: NDArray[np.float32]) -> tuple[NDArray[np.float32], Indices]:
        """Returns the squared distances or inner products of the nearest rows to each query, and their indices."""
        k = min(self._k, len(rows))
        if self._gpu is None:
            return faiss.knn(queries, rows, k, metric=self._metric)
        return faiss.knn_gpu(self._gpu, queries, rows, k, metric=self._metric)
