"""The mixture's EM step with component pruning, against plain matrix products on the same rows."""

import numpy as np
import pytest
import torch

from benchmarks.environment import sized
from benchmarks.peer_mixture import PlainGaussians
from benchmarks.test_clusters import K, projected
from tilestream.analyses.common.clustering.gaussians import ExpectationMaximisation
from tilestream.analyses.common.clustering.kmeans import initial_centroids
from tilestream.analyses.common.clustering.matrix import ChunkedMatrix
from tilestream.diagnostics.bench.workload import interleaved_rates


@pytest.mark.parametrize("kind", ["features", "noise"])
def test_pruning_against_plain_products(benchmark, report, request, device, kind):
    """50 components of 128 dimensions. Noise has no clusters, so it is the worst case for pruning."""
    count = sized(device, gpu=4_000_000, cpu=50_000, small=2000)
    torch.manual_seed(0)
    rows = ChunkedMatrix.of(projected(count, device) if kind == "features" else torch.randn(count, 128, device=device))
    em = ExpectationMaximisation(rows, "full", reg_covar=1e-3)
    pruned = em.run(em.start(initial_centroids(rows, K, np.random.default_rng(0))), 2).gaussians
    plain = PlainGaussians(pruned.weights, pruned.means, pruned.covariances)
    ways = {"pruning": (pruned, "highest"), "plain": (plain, "highest")}
    if device == "cuda":
        ways["plain in TF32"] = plain, "high"
    stepped = {}
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))

    def step(name):
        gaussians, precision = ways[name]
        torch.set_float32_matmul_precision(precision)
        stepped[name], _ = em.step(gaussians)
        rows.device.synchronize()
        return count

    works = {name: (lambda _, name=name: step(name), count) for name in ways}
    rates = benchmark.pedantic(interleaved_rates, (works, sized(device, gpu=4, cpu=4, small=2)))
    medians = {name: np.median(own[1:]) for name, own in rates.items()}
    report("pruning, rows/s", medians["pruning"], "20,000,000" * (device == "cuda"))
    for name in list(ways)[1:]:
        ours, theirs = stepped["pruning"].covariances, stepped[name].covariances
        error = float((ours - theirs).norm() / ours.norm())
        report(f"{name}, rows/s", medians[name], f"its covariances differ by {error:.0e}")
        report(f"pruning, times {name}", medians["pruning"] / medians[name], "over 1")
        assert error < 1e-3 or "TF32" in name
