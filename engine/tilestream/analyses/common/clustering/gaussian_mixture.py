"""scikit-learn's `GaussianMixture`, fitted by our streaming EM."""

import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data
from torch import Tensor

from ....core.devices import DeviceLike, resolve_device
from ....core.errors import InputError
from .gaussians import COVARIANCE_TYPES, ExpectationMaximisation, Gaussians
from .kmeans import Centroids, initial_centroids
from .matrix import ChunkedMatrix

_VALUES_PER_BLOCK = 1 << 23
_INITIALISATIONS = ("kmeans", "k-means++", "random_from_data")
_MINIMUM_INTEGERS = {"n_components": 1, "n_init": 1, "max_iter": 0, "verbose_interval": 1}


class GaussianMixture(mixture.GaussianMixture):  # type: ignore[misc]
    """A Gaussian mixture with scikit-learn's interface, for a GPU and for data that does not fit in memory.

    `X` may also be a tensor on any device, a memory map, or a zarr or HDF5 array. `prior` shrinks each covariance
    toward the pooled one, with the weight of this many rows per dimension.
    """

    lower_bound_: float

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "full",
        *,
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: int | np.random.RandomState | None = 0,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        prior: float = 0,
        device: DeviceLike = "auto",
    ) -> None:
        self.n_components, self.covariance_type, self.init_params = n_components, covariance_type, init_params
        self.tol, self.reg_covar, self.verbose, self.verbose_interval = tol, reg_covar, verbose, verbose_interval
        self.weights_init, self.means_init, self.precisions_init = weights_init, means_init, precisions_init
        self.max_iter, self.n_init, self.random_state, self.warm_start = max_iter, n_init, random_state, warm_start
        self.prior, self.device = prior, device

    def fit(self, X: Any, y: object = None) -> Self:
        is_warm = self.warm_start and hasattr(self, "converged_")
        self._check_settings(is_warm)
        rows = self._rows(X, is_new=not is_warm).keep()
        if len(rows) < max(2, self.n_components):
            raise InputError(f"n_samples={len(rows)} is too few for {self.n_components} components; give more rows")
        em = ExpectationMaximisation(rows, self.covariance_type, self.reg_covar, self.prior * rows.width)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(1 << 31))
        starts = [self._gaussians(rows)] if is_warm else (self._start(em, rows, rng) for _ in range(self.n_init))
        previous = self.lower_bound_ if is_warm else -np.inf
        fits = (em.run(start, self.max_iter, self.tol, self._print_step, previous) for start in starts)
        best = max(fits, key=lambda fit: fit.likelihoods[-1:])
        found, whitening = best.gaussians, best.gaussians.whitening
        precisions = whitening @ whitening.mT if self.covariance_type == "full" else whitening.square()
        self.weights_, self.means_, self.covariances_, self.precisions_cholesky_, self.precisions_ = (
            each.cpu().numpy() for each in (found.weights, found.means, found.covariances, whitening, precisions)
        )
        self.converged_, self.n_iter_, self.lower_bounds_ = best.converged, len(best.likelihoods), best.likelihoods
        self.lower_bound_ = best.likelihoods[-1] if self.max_iter else -np.inf
        if self.max_iter and not best.converged:
            warnings.warn(f"EM has not converged in {self.max_iter} steps; raise max_iter", ConvergenceWarning, 2)
        if empty := int((self.weights_ * len(rows) < 1e-6).sum()):
            message = f"{empty} of the {self.n_components} components are empty; X may have too few distinct rows"
            warnings.warn(message, ConvergenceWarning, 2)
        return self

    def fit_predict(self, X: Any, y: object = None) -> NDArray[np.int64]:
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> NDArray[np.int64]:
        return self._reduce_log_joint(X, lambda joint: joint.argmax(1))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        return self._reduce_log_joint(X, lambda joint: joint.softmax(1))

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        return self._reduce_log_joint(X, lambda joint: joint.logsumexp(1))

    def bic(self, X: Any) -> float:
        scores = self.score_samples(X)
        return float(self._parameter_count() * np.log(len(scores)) - 2 * scores.sum())

    def aic(self, X: Any) -> float:
        return float(2 * self._parameter_count() - 2 * self.score_samples(X).sum())

    def _parameter_count(self) -> int:
        k, width = self.means_.shape
        per_covariance = width * (width + 1) // 2 if self.covariance_type == "full" else width
        return int(k * (per_covariance + width) + k - 1)

    def _check_settings(self, is_warm: bool) -> None:
        for name, minimum in _MINIMUM_INTEGERS.items():
            if not (isinstance(value := getattr(self, name), Integral) and int(value) >= minimum):
                raise InputError(f"{name} must be a whole number of {minimum} or more, not {value!r}")
        for name in ("tol", "reg_covar", "prior"):
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) < np.inf):
                raise InputError(f"{name} must be a finite number of 0 or more, not {value!r}")
        for name, choices in {"covariance_type": COVARIANCE_TYPES, "init_params": _INITIALISATIONS}.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        shape = self.n_components, self.covariance_type == "full"
        if is_warm and shape != (len(self.means_), self.covariances_.ndim == 3):
            raise InputError("n_components or covariance_type changed since the last fit; set warm_start=False")

    def _print_step(self, step: int, likelihood: float) -> None:
        if self.verbose and step % self.verbose_interval == 0:
            print(f"step {step}: log likelihood {likelihood:.5f}")

    def _reduce_log_joint(self, X: Any, reduce: Callable[[Tensor], Tensor]) -> NDArray[Any]:
        check_is_fitted(self, "means_")
        rows = self._rows(X, is_new=False)
        gaussians = self._gaussians(rows)
        parts = [reduce(gaussians.log_joint(chunk)).cpu() for chunk in rows.chunks(gaussians.values_per_row())]
        return torch.cat(parts).numpy()

    def _gaussians(self, rows: ChunkedMatrix) -> Gaussians:
        stored = self.weights_, self.means_, self.covariances_
        return COVARIANCE_TYPES[self.covariance_type](*(_on_device(each, rows) for each in stored))

    def _start(self, em: ExpectationMaximisation, rows: ChunkedMatrix, rng: np.random.Generator) -> Gaussians:
        """Initial parameters that the user did not give are estimated from the rows nearest to each mean."""
        k, width, is_full = self.n_components, rows.width, self.covariance_type == "full"
        weights, means = self._given("weights_init", rows, (k,)), self._given("means_init", rows, (k, width))
        precisions = self._given("precisions_init", rows, (k, width, width) if is_full else (k, width))
        if weights is not None and not (weights.min() >= 0 and abs(weights.sum() - 1) < 1e-6):
            raise InputError("weights_init must be non-negative and sum to 1")
        if precisions is not None and (torch.linalg.eigvalsh(precisions) if is_full else precisions).min() <= 0:
            raise InputError("precisions_init must be positive definite")
        found = em.start(self._centroids(rows, rng) if means is None else Centroids(means))
        if weights is None and means is None and precisions is None:
            return found
        invert = torch.linalg.inv if is_full else torch.reciprocal
        return COVARIANCE_TYPES[self.covariance_type](
            found.weights if weights is None else weights,
            found.means if means is None else means,
            found.covariances if precisions is None else invert(precisions),
        )

    def _centroids(self, rows: ChunkedMatrix, rng: np.random.Generator) -> Centroids:
        if self.init_params == "random_from_data":
            return Centroids(rows.take(np.sort(rng.choice(len(rows), self.n_components, replace=False))).double())
        return initial_centroids(rows, self.n_components, rng, refine=self.init_params == "kmeans")

    def _given(self, name: str, rows: ChunkedMatrix, shape: tuple[int, ...]) -> Tensor | None:
        if (values := getattr(self, name)) is None:
            return None
        given = _on_device(values, rows)
        if given.shape != shape or not given.isfinite().all():
            raise InputError(f"{name} must be finite and of shape {shape}; its shape is {tuple(given.shape)}")
        return given

    def _rows(self, X: Any, is_new: bool) -> ChunkedMatrix:
        """float16 and float32 inputs are computed in float32, and all others in float64."""
        is_sliceable = isinstance(X, Tensor | np.ndarray) or hasattr(X, "chunks")
        matrix = X if is_sliceable else check_array(X, dtype=[np.float64, np.float32], ensure_all_finite=False)
        if len(matrix.shape) != 2 or 0 in matrix.shape:
            check_array(np.empty(matrix.shape))  # This raises scikit-learn's own error.
        validate_data(self, X, reset=is_new, skip_check_array=True)
        count, width = matrix.shape
        step = max(1, _VALUES_PER_BLOCK // width)

        def read(number: int) -> Tensor:
            part = matrix[number * step : (number + 1) * step]
            if not isinstance(part, Tensor):
                floats = [np.float64, np.float32, np.float16]
                part = torch.from_numpy(check_array(part, dtype=floats, ensure_all_finite=False).copy())
            if not part.sum(dtype=torch.float64).isfinite():
                row = number * step + int(part.isfinite().all(1).byte().argmin())
                raise InputError(f"X has NaN or infinity, first in row {row}; drop such rows")
            return part.detach()

        is_single = str(matrix.dtype).endswith(("float16", "float32"))
        sizes = [min(step, count - start) for start in range(0, count, step)]
        return ChunkedMatrix(
            sizes, width, read, resolve_device(self.device), torch.float32 if is_single else torch.float64
        )


def _on_device(values: Any, rows: ChunkedMatrix) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
    return tensor.to(rows.device.memory, torch.float64, copy=True)
