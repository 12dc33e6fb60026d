"""An EM step without pruning: every row meets every component in plain matrix products."""

import torch

from tilestream.analyses.common.clustering.gaussians import FullGaussians


class PlainGaussians(FullGaussians):
    def values_per_row(self):
        return 3 * self.means.numel()

    def log_joint(self, rows):
        offsets = (self.means[:, None] @ self.whitening).flatten().to(rows.dtype)
        whitened = torch.addmm(-offsets, rows, self.whitening.transpose(0, 1).flatten(1).to(rows.dtype))
        lengths = torch.linalg.vector_norm(whitened.view(len(rows), *self.means.shape), dim=2)
        return self.log_peaks - lengths.double().square() / 2

    def accumulate(self, moments, rows, posteriors):
        weights = posteriors.to(rows.dtype)
        # One product gives every component's sums about the origin, which are then moved to its mean.
        second = ((weights[:, :, None] * rows[:, None]).flatten(1).T @ rows).view_as(moments.second).double()
        counts, first = posteriors.sum(0), (weights.T @ rows).double()
        centred = first - counts[:, None] * self.means
        moments.counts.add_(counts)
        moments.first.add_(centred)
        moments.second.add_(
            second - first[:, :, None] * self.means[:, None] - self.means[:, :, None] * centred[:, None]
        )
