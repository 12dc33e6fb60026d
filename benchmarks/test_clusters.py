"""The mixture beside scikit-learn's, `cluster` on a cohort's worth of rows, and what it finds in lung tissue."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import cluster, mixture
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness
from sklearn.metrics import normalized_mutual_info_score
from tests.support.runs import feature_run

import tilestream as ts
from benchmarks.environment import sized
from benchmarks.lung import SIDE, needs_images, shuffled_images, write_mosaic
from tilestream.analyses.clusters.pictures import umap_embedding
from tilestream.analyses.common.clustering.gaussians import ExpectationMaximisation
from tilestream.analyses.common.clustering.kmeans import fit_kmeans, initial_centroids
from tilestream.analyses.common.clustering.matrix import ChunkedMatrix, fit_pca
from tilestream.analyses.common.clustering.model import TileFeatures, fit_cluster_model
from tilestream.analyses.common.clustering.settings import ClusterSettings
from tilestream.core.devices import resolve_device

K, SLIDES, TRAINING = 50, 20, 14

# ru_maxrss would count the parent's memory, which a child starts from.
PEAK_MEMORY = """
import atexit, re, sys
from tilestream.cli.main import run
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
run()
"""


def features(count, width, seed=0, device="cpu"):
    """Like an encoder's: a curved sheet of 12 dimensions with noise, and no gaps that would make clustering easy."""
    fixed, own = (torch.Generator(device).manual_seed(each) for each in (0, seed + 1))
    rows = torch.randn(count, 12, generator=own, device=device)
    for shape in (12, 256), (256, width):
        rows = (rows @ torch.randn(shape, generator=fixed, device=device) / shape[0] ** 0.5).relu()
    return rows + 0.1 * torch.randn(rows.shape, generator=own, device=device)


def projected(count, device="cpu"):
    rows = features(count, 512, device=device)
    return fit_pca(ChunkedMatrix.of(rows), 128)(rows)


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


@pytest.mark.parametrize("kind", ["features", "noise"])
def test_one_pass(benchmark, report, device, kind):
    """Noise has no clusters, so that every row is near most components: the worst case."""
    count = sized(device, gpu=4_000_000, cpu=50_000, small=1000)
    matrix = projected(count, device) if kind == "features" else torch.randn(count, 128, device=device)
    em = ExpectationMaximisation(rows := ChunkedMatrix.of(matrix), "full")
    start = em.run(em.start(initial_centroids(rows, K, np.random.default_rng(0))), 2).gaussians
    benchmark.pedantic(em.step, (start,), rounds=3)
    rate = count / benchmark.stats["min"]
    report("rows/s", rate, "20 million on an H100" if device == "cuda" else "")
    for dtype in np.float64, np.float32:
        sample, peer = matrix[:20_000].cpu().numpy().astype(dtype), mixture.GaussianMixture(K, reg_covar=1e-3)
        stored = (each.cpu().numpy().astype(dtype) for each in (start.weights, start.means, start.whitening))
        peer.weights_, peer.means_, peer.precisions_cholesky_ = stored
        (_, posteriors), expecting = timed(peer._e_step, sample)
        peer_rate = len(sample) / (expecting + timed(peer._m_step, sample, posteriors)[1])
        report(f"scikit-learn's, {dtype.__name__}", peer_rate)
        report("times that", rate / peer_rate, "3" if device == "cpu" else "1,000 on an H100")


def run_command(benchmark, report, run, device, *flags, targets=("", "")):
    command = [sys.executable, "-c", PEAK_MEMORY, "cluster", run.path, "--device", device, *flags]
    done = benchmark.pedantic(subprocess.run, (command,), {"check": True, "capture_output": True, "text": True})
    report("seconds", benchmark.stats["min"], targets[0])
    report("GB of host memory", int(done.stdout.split()[-1]) * 1024 / 1e9, targets[1])


def test_a_cohort_from_disk(benchmark, report, device, tmp_path):
    """10 million rows of 1024 on a GPU, and 100,000 on a CPU."""
    slides = 1000 if device == "cuda" else 10
    run = feature_run(tmp_path, ((f"{n}", features(10_000, 1024, n, device).cpu().numpy()) for n in range(slides)))
    run_command(benchmark, report, run, device, targets=("120 on an H100", "8") if device == "cuda" else ("", ""))


def test_memory_of_ten_million_rows(benchmark, report, tmp_path):
    """At a CPU's pace: the rows are as narrow as after PCA, all slides share one file, and k-means takes one step."""
    run = feature_run(tmp_path, {"0": features(10_000, 128).numpy()})
    for name in map(str, range(1, 1000)):
        run.record_path(name).write_text(json.dumps(run.record("0") | {"slide_id": name}))
        run.store_path(name).symlink_to(run.store_path("0"))
    run_command(benchmark, report, run, "cpu", "--method", "kmeans", "--iterations", "1", targets=("", "8"))


def test_the_papers_dimensions(benchmark, report, device, tmp_path):
    """Two passes without PCA."""
    slides = 100 if device == "cuda" else 1
    run = feature_run(tmp_path, ((f"{n}", features(4000, 1536, n, device).cpu().numpy()) for n in range(slides)))
    run_command(benchmark, report, run, device, "--pca", "0", "--iterations", "2", "--umap", "0")


def test_kmeans(benchmark, report, device):
    matrix = projected(200_000, device)
    found = benchmark.pedantic(fit_kmeans, (ChunkedMatrix.of(matrix), K, np.random.default_rng(0)))
    peer, seconds = timed(cluster.KMeans(K, random_state=0).fit, matrix.cpu().numpy())
    report("times scikit-learn's speed", seconds / benchmark.stats["min"])
    report("% more inertia", 100 * (found.inertia * len(matrix) / peer.inertia_ - 1))


def test_umap(benchmark, report):
    """The first call includes importing umap-learn, and compiling it if Numba's cache is empty."""
    digits = load_digits().data.astype(np.float32)
    started = time.process_time()
    points = umap_embedding(torch.from_numpy(digits), 0)
    report("digits, first call: CPU seconds", time.process_time() - started)
    report("digits: % trustworthiness", 100 * trustworthiness(digits, points, n_neighbors=15))
    benchmark.pedantic(umap_embedding, (projected(10_000), 0), warmup_rounds=1)
    report("10,000 rows: seconds", benchmark.stats["min"])


@pytest.fixture(scope="module")
def lung(tmp_path_factory):
    """Slides with a row of five images for each tissue. An image gives four tiles."""
    folder = tmp_path_factory.mktemp("lung")
    for number, own in enumerate(np.split(shuffled_images(np.random.default_rng(0)), SLIDES, axis=1)):
        write_mosaic(folder / f"{number:02}.svs", own)
    options = {"size": SIDE // 2, "mpp": 1.0, "max_background": 1, "workers": 0, "quiet": True}
    return ts.embed(sorted(folder.iterdir()), tmp_path_factory.mktemp("run"), "resnet50", **options)


@needs_images
@pytest.mark.parametrize("k", [3, 10, 50])
def test_lung_tissues(benchmark, report, lung, k):
    """Each cluster is named after its commonest tissue on the training slides, and tested on the others."""
    ids, default = list(lung.slides.slide_id), ClusterSettings(k=k)
    tissues = np.concatenate([lung.coords(each)[:, 1] // SIDE for each in ids])
    is_test = np.repeat(np.arange(SLIDES) >= TRAINING, lung.slides.tiles)
    training = TileFeatures.for_fitting(lung, ids[:TRAINING], default.pca, resolve_device("auto"))

    def scores(settings):
        labels = fit_cluster_model(training, settings).assign(lung, ids).labels
        votes = np.bincount(3 * labels[~is_test] + tissues[~is_test], minlength=3 * k).reshape(k, 3)
        right = votes.argmax(axis=1)[labels] == tissues
        information = normalized_mutual_info_score(tissues[is_test], labels[is_test])
        return 100 * right[is_test].mean(), information, len(set(labels[is_test]))

    def compare():
        others = {"--prior 0": {"prior": 0}, "diag": {"covariance": "diag"}, "k-means": {"method": "kmeans"}}
        for name, changes in ({"default": {}} | others).items():
            right, information, used = np.mean([scores(replace(default, seed=n, **changes)) for n in range(3)], axis=0)
            report(f"{name}: % right", right, f"NMI {information:.2f}; held-out tiles use {used:.0f} clusters")

    benchmark.pedantic(compare)
