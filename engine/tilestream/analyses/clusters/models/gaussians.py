"""A mixture's components, and the E and M steps for each kind of covariance. Parameters and sums are float64."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .screen import Screen

_PADDED_ROWS = 256


@dataclass(frozen=True)
class Moments:
    """Sums of posteriors times 1, x and x², where x counts from the component's mean."""

    counts: Tensor
    first: Tensor
    second: Tensor


class Gaussians(ABC):
    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor, whitening: Tensor, scales: Tensor) -> None:
        self.weights, self.means, self.covariances = weights, means, covariances
        self.whitening = whitening
        """The precisions' Cholesky factors."""
        self.log_peaks = weights.log() + scales.log().sum(1) - means.shape[1] / 2 * math.log(2 * math.pi)

    def values_a_row(self) -> int:
        return 8 * self.means.shape[1] + 16 * len(self.means)

    def no_moments(self) -> Moments:
        return Moments(*(each.new_zeros(each.shape) for each in (self.weights, self.means, self.covariances)))

    def posteriors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[N, k], and how typical each row is of its likeliest cluster."""
        joint = self.log_joint(rows)
        return joint.softmax(1), joint.amax(1)

    def add(self, moments: Moments, rows: Tensor, posteriors: Tensor) -> None:
        """Most posteriors are nil, so each component works only on its own few rows."""
        posteriors = torch.threshold(posteriors, torch.finfo(rows.dtype).eps, 0)
        components, members, sizes = _pairs(posteriors > 0)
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
        """The weighted rows' means and covariances. Uses up `moments`, which may be a gigabyte."""
        counts = moments.counts.clamp(min=1e-30)
        shifts, covariances = moments.first / counts[:, None], moments.second.div_(by_component(counts, moments.second))
        for shift, covariance in zip(shifts[:, None], covariances, strict=True):
            self._add_squares(covariance, shift, -1)
        return self.means + shifts, covariances

    @abstractmethod
    def log_joint(self, rows: Tensor) -> Tensor:
        """[N, k] logs of weight times density. -inf may stand for one that is lost in the rounding of the row's sum."""

    @staticmethod
    @abstractmethod
    def _add_squares(total: Tensor, rows: Tensor, sign: int) -> None: ...

    @staticmethod
    @abstractmethod
    def identity(means: Tensor) -> Tensor:
        """Unit covariances."""


class FullGaussians(Gaussians):
    """Each component measures only the rows that pass a screen, centred on its own mean so that float32 will do."""

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor) -> None:
        covariances, factors = _factorised(covariances)
        whitening = torch.linalg.solve_triangular(factors.mT, self.identity(means), upper=True)
        super().__init__(weights, means, covariances, whitening, whitening.diagonal(dim1=1, dim2=2))
        self._rounded: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}

    @staticmethod
    def identity(means: Tensor) -> Tensor:
        return torch.eye(means.shape[1], dtype=means.dtype, device=means.device).expand(len(means), -1, -1)

    def log_joint(self, rows: Tensor) -> Tensor:
        components, members, sizes = _pairs(self._screen.candidates(rows))
        lengths = rows.new_empty(len(members))
        for own, length, (mean, whitening, remainder) in zip(
            members.split(sizes), lengths.split(sizes), self._in_precision(rows.dtype), strict=True
        ):
            if len(own):
                torch.linalg.vector_norm(_whitened(rows, own, mean, whitening, remainder), dim=1, out=length)
        joint = self.weights.new_full((len(rows), len(sizes)), -torch.inf)
        joint[members, components] = self.log_peaks[components] - lengths.double().square() / 2
        return joint

    @staticmethod
    def _add_squares(total: Tensor, rows: Tensor, sign: int) -> None:
        """A CPU works in strips that cover the upper triangle, which `estimates` mirrors."""
        height = max(32, len(total) // 4) if rows.is_cpu else len(total)
        for top in range(0, len(total), height):
            total[top : top + height, top:].addmm_(rows[:, top : top + height].T, rows[:, top:], alpha=sign)

    def estimates(self, moments: Moments) -> tuple[Tensor, Tensor]:
        means, covariances = super().estimates(moments)
        return means, covariances.triu_().add_(covariances.triu(1).mT)

    @cached_property
    def _screen(self) -> Screen:
        return Screen(self.weights, self.means, self.whitening, self.log_peaks)

    def _in_precision(self, dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
        """Each component's mean and transposed whitening, and what makes up for the rounding of its mean."""
        if dtype not in self._rounded:
            means = self.means.to(dtype)
            remainders = ((means - self.means)[:, None] @ self.whitening)[:, 0]
            transposed = self.whitening.mT.to(dtype).contiguous()
            self._rounded[dtype] = list(zip(means, transposed, remainders.to(dtype), strict=True))
        return self._rounded[dtype]


class DiagonalGaussians(Gaussians):
    """Measures every row, in float64 and about the mixture's mean."""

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


KINDS: dict[str, type[FullGaussians | DiagonalGaussians]] = {"full": FullGaussians, "diag": DiagonalGaussians}


def by_component(values: Tensor, like: Tensor) -> Tensor:
    """[k] shaped to multiply `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def _pairs(chosen: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """The components and rows that are True in [N, k], by component, and how many each has."""
    components, members = chosen.T.nonzero().T.contiguous()
    return components, members, chosen.sum(0).tolist()


def _whitened(rows: Tensor, own: Tensor, mean: Tensor, whitening: Tensor, remainder: Tensor) -> Tensor:
    """On AMD's CPUs, oneDNN multiplies twice as fast as PyTorch's default. It compiles for each shape, so we pad."""
    if rows.is_cpu and rows.dtype == torch.float32 and len(own) > _PADDED_ROWS and torch.backends.mkldnn.is_available():
        centred = rows.index_select(0, torch.nn.functional.pad(own, (0, -len(own) % _PADDED_ROWS))).sub_(mean)
        return torch.ops.mkldnn._linear_pointwise(centred, whitening, remainder, "none", [], "")[: len(own)]
    return torch.nn.functional.linear(rows.index_select(0, own).sub_(mean), whitening, remainder)


def _factorised(covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Where rounding has left one short of positive definite, its diagonal is raised until it is."""
    factors, faults = torch.linalg.cholesky_ex(covariances)
    for power in range(-14, 1):
        if not faults.any():
            break
        scales = covariances.diagonal(dim1=1, dim2=2).abs().amax(1).clamp(min=1e-16) * 10.0**power * (faults > 0)
        covariances = covariances + torch.diag_embed(scales[:, None].expand(covariances.shape[:2]))
        factors, faults = torch.linalg.cholesky_ex(covariances)
    return covariances, factors
