"""Expectation-maximisation, one pass over the rows for each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .gaussians import KINDS, Gaussians, Moments, by_component
from .kmeans import Centres
from .rows import Rows


@dataclass(frozen=True)
class MixtureFit:
    gaussians: Gaussians
    likelihoods: list[float]
    """The mean log likelihood of a row, before each step."""
    converged: bool


class Em:
    """`floor` is added to variances. Each covariance is also drawn to the pooled one, as if by `prior_rows` rows."""

    def __init__(self, rows: Rows, covariance: str, floor: float = 1e-6, prior_rows: float = 0) -> None:
        self._rows, self._kind, self._floor, self._prior_rows = rows, KINDS[covariance], floor, prior_rows
        self._pooled: Tensor | None = None

    def start(self, centres: Centres) -> Gaussians:
        """The components of the rows that are nearest to each centre."""
        means = centres.means
        spheres = self._kind(torch.full_like(means[:, 0], 1 / len(means)), means, self._kind.identity(means))
        moments = spheres.no_moments()
        for chunk in self._rows.chunks(spheres.values_a_row()):
            spheres.add(moments, chunk, centres.posteriors(chunk)[0].double())
        return self._maximised(spheres, moments)

    def step(self, gaussians: Gaussians) -> tuple[Gaussians, float]:
        """Better components, and the mean log likelihood of these."""
        moments, total = gaussians.no_moments(), gaussians.weights.new_zeros(())
        for chunk in self._rows.chunks(gaussians.values_a_row()):
            joint = gaussians.log_joint(chunk)
            posteriors = joint.softmax(1)
            total += (joint.amax(1) - posteriors.amax(1).log()).sum()
            gaussians.add(moments, chunk, posteriors)
        return self._maximised(gaussians, moments), float(total) / len(self._rows)

    def run(
        self,
        gaussians: Gaussians,
        most_steps: int,
        tolerance: float = 1e-3,
        tell: Callable[[int, float], object] = lambda *_: None,
        before: float = -math.inf,
    ) -> MixtureFit:
        """`tell` is given each step's number and likelihood. `before` is the last one of a fit that this continues."""
        likelihoods, converged = [before], False
        while len(likelihoods) <= most_steps and not converged:
            gaussians, likelihood = self.step(gaussians)
            tell(len(likelihoods), likelihood)
            converged = abs(likelihood - likelihoods[-1]) < tolerance
            likelihoods.append(likelihood)
        return MixtureFit(gaussians, likelihoods[1:], converged)

    def _maximised(self, gaussians: Gaussians, moments: Moments) -> Gaussians:
        # An emptied component keeps a weight whose logarithm is finite.
        counts = moments.counts + 10 * torch.finfo(torch.float64).eps
        weights, (means, covariances) = counts / counts.sum(), gaussians.estimates(moments)
        if self._prior_rows:
            # That of the start, so that every step climbs the same objective.
            self._pooled = torch.tensordot(weights, covariances, 1) if self._pooled is None else self._pooled
            covariances.lerp_(self._pooled, by_component(self._prior_rows / (self._prior_rows + counts), covariances))
        return self._kind(weights, means, covariances.add_(self._kind.identity(means), alpha=self._floor))
