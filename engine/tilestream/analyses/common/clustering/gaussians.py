"""The components of a Gaussian mixture, and the EM algorithm that fits them. Parameters and sums are float64."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ....core.devices import Device
from .kmeans import Centroids
from .matrix import ChunkedMatrix


@dataclass(frozen=True)
class Moments:
    """The sums of the posteriors times 1, x and x², where x is a row minus the component's mean."""

    counts: Tensor
    first: Tensor
    second: Tensor


class Gaussians(ABC):
    """The components of a mixture."""

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor, whitening: Tensor, scales: Tensor) -> None:
        self.weights, self.means, self.covariances = weights, means, covariances
        self.whitening = whitening
        """The Cholesky factors of the precision matrices."""
        self.log_peaks = weights.log() + scales.log().sum(1) - means.shape[1] / 2 * math.log(2 * math.pi)
        """The log of each component's weight times its density at its mean."""

    def values_per_row(self) -> int:
        return 8 * self.means.shape[1] + 16 * len(self.means)

    def zero_moments(self) -> Moments:
        return Moments(*(each.new_zeros(each.shape) for each in (self.weights, self.means, self.covariances)))

    def posteriors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the posteriors [N, k], and a score of how typical each row is of its most likely component."""
        joint = self.log_joint(rows)
        return joint.softmax(1), joint.amax(1)

    def accumulate(self, moments: Moments, rows: Tensor, posteriors: Tensor) -> None:
        """Adds rows to `moments`. Most posteriors are zero, so each component processes only a few rows."""
        posteriors = torch.threshold(posteriors, torch.finfo(rows.dtype).eps, 0)
        components, members, sizes = _nonzero_by_component(posteriors > 0)
        roots = posteriors[members, components].sqrt()
        moments.counts.add_(posteriors.sum(0))
        for own, root, mean, first, second in zip(
            members.split(sizes), roots.split(sizes), self.means, moments.first, moments.second, strict=True
        ):
            if len(own):
                scaled = rows.index_select(0, own).double().sub_(mean).mul_(root[:, None])
                first.addmv_(scaled.T, root)
                self._add_squares(second, scaled, 1)

    def estimates(self, moments: Moments) -> tuple[Tensor, Tensor]:
        """Returns the new means and covariances. It overwrites `moments`, because a copy could take a gigabyte."""
        counts = moments.counts.clamp(min=1e-30)
        shifts = moments.first / counts[:, None]
        covariances = moments.second.div_(_by_component(counts, moments.second))
        for shift, covariance in zip(shifts[:, None], covariances, strict=True):
            self._add_squares(covariance, shift, -1)
        return self.means + shifts, covariances

    @abstractmethod
    def log_joint(self, rows: Tensor) -> Tensor:
        """Returns [N, k] logs of weight times density. A term too small to change its row's sum may be -inf."""

    @staticmethod
    @abstractmethod
    def _add_squares(total: Tensor, rows: Tensor, sign: int) -> None: ...

    @staticmethod
    @abstractmethod
    def identity(means: Tensor) -> Tensor:
        """Returns an identity covariance for each component."""


class ComponentPruner:
    """Finds, in low precision, the components whose posterior for a row is negligible.

    Its error bounds are for the worst case of rounding, so it never drops a component that matters.
    """

    def __init__(self, weights: Tensor, means: Tensor, whitening: Tensor, log_peaks: Tensor) -> None:
        device = Device.of(means.device)
        dtype = torch.bfloat16 if device.has_bfloat16 else torch.float32
        self._values_at_once = device.choose(gpu=1 << 28, cpu=1 << 21)
        self._origin, self._log_peaks = (weights @ means).float(), log_peaks.float()
        offsets = ((self._origin - means)[:, None] @ whitening)[:, 0]
        rounded, self._rounding = whitening.to(dtype), torch.finfo(dtype).eps / 2
        # The whitening is triangular, so the first half of a product needs only the first half of a row.
        self._dtype, width = dtype, means.shape[1]
        self._halves = [
            (end, rounded[:, :end, start:end].mT.flatten(0, 1), offsets[:, start:end].flatten().to(dtype))
            for start, end in ((0, width // 2), (width // 2, width))
            if end
        ]
        self._offset_lengths = offsets.norm(dim=1).float()
        # The norm of a row whose values are scaled by `gains` bounds three rounding errors in its product:
        # those of the row, of the whitening and of the float32 sums.
        gains = whitening.norm(dim=2, keepdim=True)
        of_row = self._rounding * _spectral_norm_bound(rounded, gains)
        of_sums = (width + 2) ** 1.5 * torch.finfo(torch.float32).eps
        margins = of_row + _spectral_norm_bound(whitening - rounded, gains) + of_sums
        self._squared_margins = (gains[:, :, 0].T * margins).square().float()

    def candidates(self, rows: Tensor) -> Tensor:
        """Returns [N, k], which is False where the posterior is certainly below the epsilon of the rows' type."""
        centred = (rows - self._origin).float()
        step = max(256, self._values_at_once // self._squared_margins.numel())
        distances = torch.cat([self._distances(part) for part in centred.to(self._dtype).split(step)])
        # The offset, the product, their sum and its length may each be rounded once more.
        errors = (centred.square_() @ self._squared_margins).sqrt_()
        errors.add_(self._offset_lengths, alpha=2.1 * self._rounding).add_(distances, alpha=3.1 * self._rounding)
        at_least = (self._log_peaks - (distances + errors).square_() / 2).amax(1, keepdim=True)
        at_most = self._log_peaks - (distances - errors).clamp_(min=0).square_() / 2
        # The comparison is negated so that a NaN from an overflow keeps the component.
        return ~(at_most < at_least + math.log(torch.finfo(rows.dtype).eps))

    def _distances(self, rows: Tensor) -> Tensor:
        distances = rows.new_zeros(len(rows), len(self._log_peaks), dtype=torch.float32)
        for end, whitening, offsets in self._halves:
            whitened = functional.linear(rows[:, :end].contiguous(), whitening, offsets)
            distances.hypot_(torch.linalg.vector_norm(whitened.view(*distances.shape, -1), dim=2).float())
        return distances


def _spectral_norm_bound(matrices: Tensor, gains: Tensor) -> Tensor:
    """Returns Gershgorin's bound on the spectral norm of each matrix, after dividing its rows by their gains."""
    scaled = matrices.float() / gains.float()
    return (scaled @ scaled.mT).abs_().sum(2).amax(1).sqrt()


class FullGaussians(Gaussians):
    """Full covariances. A component evaluates only the rows that `ComponentPruner` leaves to it.

    The rows are centred on the component's own mean, so that float32 is precise enough.
    """

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor) -> None:
        covariances, factors = _cholesky(covariances)
        whitening = torch.linalg.solve_triangular(factors.mT, self.identity(means), upper=True)
        super().__init__(weights, means, covariances, whitening, whitening.diagonal(dim1=1, dim2=2))
        self._rounded: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}

    @staticmethod
    def identity(means: Tensor) -> Tensor:
        return torch.eye(means.shape[1], dtype=means.dtype, device=means.device).expand(len(means), -1, -1)

    def log_joint(self, rows: Tensor) -> Tensor:
        components, members, sizes = _nonzero_by_component(self._pruner.candidates(rows))
        lengths = rows.new_empty(len(members))
        for own, length, (mean, whitening, remainder) in zip(
            members.split(sizes), lengths.split(sizes), self._in_precision(rows.dtype), strict=True
        ):
            if len(own):
                whitened = functional.linear(rows.index_select(0, own).sub_(mean), whitening, remainder)
                torch.linalg.vector_norm(whitened, dim=1, out=length)
        joint = self.weights.new_full((len(rows), len(sizes)), -torch.inf)
        joint[members, components] = self.log_peaks[components] - lengths.double().square() / 2
        return joint

    @staticmethod
    def _add_squares(total: Tensor, rows: Tensor, sign: int) -> None:
        """On the CPU, only strips that cover the upper triangle are computed, and `estimates` mirrors them."""
        height = Device.of(rows.device).choose(gpu=len(total), cpu=max(32, len(total) // 4))
        for top in range(0, len(total), height):
            total[top : top + height, top:].addmm_(rows[:, top : top + height].T, rows[:, top:], alpha=sign)

    def estimates(self, moments: Moments) -> tuple[Tensor, Tensor]:
        means, covariances = super().estimates(moments)
        return means, covariances.triu_().add_(covariances.triu(1).mT)

    @cached_property
    def _pruner(self) -> ComponentPruner:
        return ComponentPruner(self.weights, self.means, self.whitening, self.log_peaks)

    def _in_precision(self, dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
        """Returns each component's mean, its transposed whitening, and a correction for the rounding of its mean."""
        if dtype not in self._rounded:
            means = self.means.to(dtype)
            remainders = ((means - self.means)[:, None] @ self.whitening)[:, 0]
            transposed = self.whitening.mT.to(dtype).contiguous()
            self._rounded[dtype] = list(zip(means, transposed, remainders.to(dtype), strict=True))
        return self._rounded[dtype]


class DiagonalGaussians(Gaussians):
    """Diagonal covariances. Every row is evaluated in float64, centred on the mixture's mean."""

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor) -> None:
        covariances = covariances.clamp(min=1e-30)
        super().__init__(weights, means, covariances, covariances.rsqrt(), covariances.rsqrt())
        self._origin = weights @ means
        self._slopes = (means - self._origin) / covariances
        self._intercepts = self.log_peaks - (self._slopes * (means - self._origin)).sum(1) / 2

    @staticmethod
    def identity(means: Tensor) -> Tensor:
        return torch.ones_like(means)

    def log_joint(self, rows: Tensor) -> Tensor:
        centred = rows.double() - self._origin
        joint = torch.addmm(self._intercepts, centred, self._slopes.T)
        return joint.addmm_(centred.square_(), -0.5 / self.covariances.T)

    @staticmethod
    def _add_squares(total: Tensor, rows: Tensor, sign: int) -> None:
        total.add_(rows.square().sum(0), alpha=sign)


COVARIANCE_TYPES: dict[str, type[FullGaussians | DiagonalGaussians]] = {
    "full": FullGaussians,
    "diag": DiagonalGaussians,
}


@dataclass(frozen=True)
class MixtureFit:
    gaussians: Gaussians
    likelihoods: list[float]
    """The mean log likelihood of a row, before each step."""
    converged: bool


class ExpectationMaximisation:
    """Fits a mixture with one pass over the rows for each step.

    `reg_covar` is added to the variances. Each covariance is also shrunk toward the pooled covariance, which has
    the weight of `prior_rows` rows.
    """

    def __init__(self, rows: ChunkedMatrix, covariance: str, reg_covar: float = 1e-6, prior_rows: float = 0) -> None:
        self._rows, self._kind = rows, COVARIANCE_TYPES[covariance]
        self._reg_covar, self._prior_rows = reg_covar, prior_rows
        self._pooled: Tensor | None = None

    def start(self, centroids: Centroids) -> Gaussians:
        """Estimates each component from the rows that are nearest to its centroid."""
        means = centroids.means
        spheres = self._kind(torch.full_like(means[:, 0], 1 / len(means)), means, self._kind.identity(means))
        moments = spheres.zero_moments()
        for chunk in self._rows.chunks(spheres.values_per_row()):
            spheres.accumulate(moments, chunk, centroids.posteriors(chunk)[0].double())
        return self._maximise(spheres, moments)

    def step(self, gaussians: Gaussians) -> tuple[Gaussians, float]:
        """Returns the updated components, and the mean log likelihood under the given ones."""
        moments, total = gaussians.zero_moments(), gaussians.weights.new_zeros(())
        for chunk in self._rows.chunks(gaussians.values_per_row()):
            joint = gaussians.log_joint(chunk)
            posteriors = joint.softmax(1)
            total += (joint.amax(1) - posteriors.amax(1).log()).sum()
            gaussians.accumulate(moments, chunk, posteriors)
        return self._maximise(gaussians, moments), float(total) / len(self._rows)

    def run(
        self,
        gaussians: Gaussians,
        max_steps: int,
        tolerance: float = 1e-3,
        on_step: Callable[[int, float], object] = lambda *_: None,
        previous: float = -math.inf,
    ) -> MixtureFit:
        """`on_step` gets each step's number and likelihood. `previous` is the last likelihood before a warm start."""
        likelihoods, converged = [previous], False
        while len(likelihoods) <= max_steps and not converged:
            gaussians, likelihood = self.step(gaussians)
            on_step(len(likelihoods), likelihood)
            converged = abs(likelihood - likelihoods[-1]) < tolerance
            likelihoods.append(likelihood)
        return MixtureFit(gaussians, likelihoods[1:], converged)

    def _maximise(self, gaussians: Gaussians, moments: Moments) -> Gaussians:
        # An empty component keeps a weight whose logarithm is finite.
        counts = moments.counts + 10 * torch.finfo(torch.float64).eps
        weights, (means, covariances) = counts / counts.sum(), gaussians.estimates(moments)
        if self._prior_rows:
            if self._pooled is None:  # It is computed once, so that every step maximises the same objective.
                self._pooled = torch.tensordot(weights, covariances, 1)
            covariances.lerp_(self._pooled, _by_component(self._prior_rows / (self._prior_rows + counts), covariances))
        return self._kind(weights, means, covariances.add_(self._kind.identity(means), alpha=self._reg_covar))


def _by_component(values: Tensor, like: Tensor) -> Tensor:
    """Reshapes one value for each component so that it broadcasts against `like`."""
    return values[:, None, None] if like.ndim == 3 else values[:, None]


def _nonzero_by_component(chosen: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Returns the component and the row of each True in [N, k], sorted by component, and each component's count."""
    components, members = chosen.T.nonzero().T.contiguous()
    return components, members, chosen.sum(0).tolist()


def _cholesky(covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the covariances and their Cholesky factors. A singular one has its diagonal raised as far as needed."""
    factors, failed = torch.linalg.cholesky_ex(covariances)
    for power in range(-14, 1):
        if not failed.any():
            break
        scales = covariances.diagonal(dim1=1, dim2=2).abs().amax(1).clamp(min=1e-16) * 10.0**power * (failed > 0)
        covariances = covariances + torch.diag_embed(scales[:, None].expand(covariances.shape[:2]))
        factors, failed = torch.linalg.cholesky_ex(covariances)
    return covariances, factors
