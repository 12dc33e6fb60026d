"""The mixture, k-means and PCA against scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from hypothesis import given, strategies as st
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn import mixture
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

import tilestream as ts
from tilestream.analyses.common.clustering import gaussian_mixture, matrix as matrix_module
from tilestream.analyses.common.clustering.gaussians import FullGaussians
from tilestream.analyses.common.clustering.kmeans import fit_kmeans
from tilestream.analyses.common.clustering.matrix import ChunkedMatrix, fit_pca
from tilestream.core.devices import Device

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

both_kinds = pytest.mark.parametrize("kind", ["full", "diag"])


@pytest.fixture
def on(torch_device):
    return Device(torch_device, kernels=False)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(matrix_module, "working_bytes", lambda device: 1)
    monkeypatch.setattr(matrix_module, "_CACHE_BYTES_ON_CPU", 50_000)
    monkeypatch.setattr(gaussian_mixture, "_VALUES_PER_BLOCK", 4000)


def overlapping(count=3000, width=6):
    rng = np.random.default_rng(0)
    parts = [rng.normal(size=(count // 4, width)) @ rng.normal(size=(width, width)) for _ in range(4)]
    return np.concatenate([part + 3 * rng.normal(size=width) for part in parts])


def from_one_start(rows, kind, device, steps=8):
    """Ours, and scikit-learn's in float64."""
    exact = rows.astype(np.float64)
    options = {"n_components": 4, "covariance_type": kind, "tol": 0, "max_iter": steps, "weights_init": [0.25] * 4}
    precision = np.eye(rows.shape[1]) / exact.var(0) if kind == "full" else 1 / exact.var(0)
    options |= {"means_init": exact[[0, 800, 1600, -1]], "precisions_init": np.stack([precision] * 4)}
    return ts.GaussianMixture(**options, device=device).fit(rows), mixture.GaussianMixture(**options).fit(exact)


@both_kinds
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-8), (np.float32, 2e-4), (np.float16, 2e-4)])
def test_every_step_is_scikit_learns(on, little_memory, kind, dtype, error):
    rows = overlapping().astype(dtype)
    ours, theirs = from_one_start(rows, kind, on)
    for name in "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "lower_bound_", "n_iter_":
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=error, atol=error)
    for method in "predict_proba", "score_samples", "score", "bic", "aic", "predict":
        expected = getattr(theirs, method)(rows.astype(np.float64))
        np.testing.assert_allclose(getattr(ours, method)(rows), expected, rtol=error, atol=error)


def test_wide_rows_are_scikit_learns_too(on):
    """They are multiplied in strips."""
    rows = np.random.default_rng(0).normal(size=(2000, 75)).astype(np.float32)
    ours, theirs = from_one_start(rows, "full", on, steps=3)
    np.testing.assert_allclose(ours.covariances_, theirs.covariances_, atol=1e-4)
    np.testing.assert_allclose(ours.predict_proba(rows), theirs.predict_proba(rows.astype(np.float64)), atol=1e-3)


@both_kinds
@pytest.mark.parametrize("case", ["offset", "duplicates", "far duplicates"])
def test_float32_keeps_float64s_answer(on, kind, case):
    rows = overlapping()
    if case == "offset":
        rows = rows / 50 + 9999
    else:
        rows[-1200:] = 9999 if case == "far duplicates" else rows[-1]
    rows = rows.astype(np.float32)
    ours, theirs = from_one_start(rows, kind, on, steps=20)
    # scikit-learn's diagonal form squares uncentred rows, and so loses digits here even in float64.
    error = 1e-4 if kind == "full" else 0.05
    assert ours.score(rows) == pytest.approx(theirs.score(rows.astype(np.float64)), abs=error)
    np.testing.assert_allclose(ours.weights_, theirs.weights_, atol=error)
    for own, expected in zip(ours.covariances_, theirs.covariances_, strict=True):
        np.testing.assert_allclose(own, expected, atol=10 * error * expected.max())


@both_kinds
def test_two_values_get_the_floor_as_their_variance(on, kind):
    rows = np.repeat(np.float32([[9999], [0]]), [700, 300], axis=0)
    found = ts.GaussianMixture(2, kind, device=on).fit(rows)
    assert sorted(found.weights_) == pytest.approx([0.3, 0.7])
    assert found.covariances_.ravel() == pytest.approx([1e-6] * 2, rel=1e-9)


@both_kinds
def test_from_its_own_start_it_finds_what_scikit_learn_does(on, kind):
    rows, truth = make_blobs(4000, 16, centers=8, cluster_std=2.5, random_state=0)
    ours, again = (ts.GaussianMixture(8, kind, device=on).fit(rows) for _ in range(2))
    theirs = mixture.GaussianMixture(8, covariance_type=kind, random_state=0).fit(rows)
    assert ours.converged_ and ours.score(rows) == pytest.approx(theirs.score(rows), abs=1e-3)
    assert adjusted_rand_score(truth, ours.predict(rows)) > 0.99
    assert np.array_equal(ours.covariances_, again.covariances_)


@both_kinds
def test_surplus_components_are_empty_and_said_to_be(on, kind):
    rows = np.repeat(np.float32([[0, 1], [5, 5], [9, 0]]), 40, axis=0)
    with pytest.warns(ConvergenceWarning, match="2 of the 5 components are empty"):
        found = ts.GaussianMixture(5, kind, device=on).fit(rows)
    assert sorted(found.weights_) == pytest.approx([0, 0, 1 / 3, 1 / 3, 1 / 3])
    assert np.isfinite(found.score_samples(rows + 1)).all()


def test_components_with_fewer_rows_than_dimensions(on):
    rows = 1e5 * np.random.default_rng(0).normal(size=(60, 40)).astype(np.float32)
    found = ts.GaussianMixture(4, device=on).fit(rows)
    assert np.isfinite(found.score(rows)) and len(set(found.predict(rows))) == 4


def test_the_prior_is_rows_of_the_pooled_covariance(on):
    rows, labels = make_blobs([20, 200], 3, centers=[[0] * 3, [99] * 3], cluster_std=[3, 1], random_state=0)
    scatters = [np.cov(rows[labels == each].T, ddof=0) * (labels == each).sum() for each in (0, 1)]
    found = ts.GaussianMixture(2, prior=2, reg_covar=0, device=on).fit(rows)
    expected = (scatters[0] + 6 * sum(scatters) / 220) / (20 + 6)
    np.testing.assert_allclose(found.covariances_[found.weights_.argmin()], expected)


@pytest.mark.parametrize("is_fast", [True, False])
@given(st.integers(0, 1 << 30), st.sampled_from([1, 2, 7, 40]), st.floats(-3, 3), st.floats(0, 3))
def test_pruning_drops_no_component_that_matters(torch_device, is_fast, seed, width, reach, range_of_scales):
    rng = np.random.default_rng(seed)
    means = 10**reach * rng.normal(size=(3, width)).repeat(2, axis=0) + 0.1 * rng.normal(size=(6, width))
    factors = np.linalg.qr(rng.normal(size=(6, width, width)))[0] * 10 ** rng.uniform(
        -range_of_scales, 0, (6, 1, width)
    )
    covariances, weights = factors @ factors.mT, rng.dirichlet(np.ones(6))
    rows = (means[:, None] + rng.normal(size=(6, 30, width)) @ factors.mT).reshape(-1, width).astype(np.float32)
    joint = np.log(weights) + np.transpose(
        [multivariate_normal.logpdf(rows, *each) for each in zip(means, covariances, strict=True)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Device, "has_bfloat16", is_fast)
        gaussians = FullGaussians(*(torch.tensor(each, device=torch_device) for each in (weights, means, covariances)))
        found = gaussians.log_joint(torch.tensor(rows, device=torch_device)).cpu().numpy()
    assert np.isfinite(found[joint > joint.max(axis=1, keepdims=True) - 15]).all()
    np.testing.assert_allclose(logsumexp(found, axis=1), logsumexp(joint, axis=1), atol=5e-3)


def test_pruning_holds_when_all_roundings_line_up(torch_device, monkeypatch):
    """Each value lies all but midway between two of bfloat16's, and rounds along the one narrow direction."""
    monkeypatch.setattr(Device, "has_bfloat16", True)
    signs = np.resize([1.0, -1.0], 128)
    covariances = np.stack([np.eye(128) - (1 - 1e-8) * np.outer(signs, signs) / 128, np.eye(128)])
    rows = np.float32([1 + 2**-8 + 1e-6 * signs])
    parts = (torch.tensor(each, device=torch_device) for each in (np.full(2, 0.5), np.zeros((2, 128)), covariances))
    found = FullGaussians(*parts).log_joint(torch.tensor(rows, device=torch_device))
    expected = [np.log(0.5) + multivariate_normal.logpdf(rows[0], cov=each) for each in covariances]
    np.testing.assert_allclose(found[0].cpu(), expected, atol=0.01)


def test_rows_on_disk_give_what_rows_in_memory_do(on, little_memory, tmp_path):
    rows = overlapping().astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    expected = ts.GaussianMixture(4, device=on).fit(torch.tensor(rows, device=on.memory))
    for stored in np.load(tmp_path / "rows.npy", mmap_mode="r"), zarr.array(rows):
        assert np.array_equal(ts.GaussianMixture(4, device=on).fit(stored).means_, expected.means_)


@given(st.lists(st.integers(0, 3000), max_size=6), st.integers(0, 40_000))
def test_chunks_are_the_rows_in_order_whatever_is_kept(sizes, room):
    matrix = torch.arange(float(sum(sizes)))[:, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix_module, "_CACHE_BYTES_ON_CPU", room)
        rows = ChunkedMatrix(sizes, 1, matrix.split(sizes).__getitem__, Device.of(matrix.device)).keep()
    assert [each.tolist() for each in rows.chunks(1 << 40)] == [
        each.tolist() for each in matrix.split(1024) if len(each)
    ]


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"n_components": 5}, np.eye(3), "n_samples=3 is too few for 5"),
        ({}, np.array([[0], [1], [np.inf]]), "first in row 2"),
        ({}, torch.tensor([[0], [torch.nan]]), "first in row 1"),
        ({}, np.arange(5.0), "2D"),
        ({"covariance_type": "tied"}, np.eye(3), "full, diag"),
        ({"init_params": "random"}, np.eye(3), "random_from_data"),
        ({"n_components": 0}, np.eye(3), "n_components"),
        ({"max_iter": 1.5}, np.eye(3), "max_iter"),
        ({"reg_covar": -1}, np.eye(3), "reg_covar"),
        ({"weights_init": [2]}, np.eye(3), "sum to 1"),
        ({"precisions_init": -np.eye(3)[None]}, np.eye(3), "positive definite"),
        ({"means_init": np.eye(2)}, np.eye(3), "means"),
    ],
)
def test_bad_input_is_named(options, rows, message):
    with pytest.raises(ValueError, match=message):
        ts.GaussianMixture(**options).fit(rows)


def test_scikit_learns_own_checks_of_an_estimator():
    results = check_estimator(ts.GaussianMixture(2, max_iter=5, device="cpu"), on_skip=None, on_fail=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []


def test_a_warm_start_goes_on(on):
    rows, stepwise = overlapping(), ts.GaussianMixture(4, max_iter=2, tol=0, warm_start=True, device=on)
    at_once = ts.GaussianMixture(4, max_iter=4, tol=0, device=on).fit(rows)
    np.testing.assert_allclose(stepwise.fit(rows).fit(rows).means_, at_once.means_)
    with pytest.raises(ValueError, match="changed since the last fit"):
        stepwise.set_params(n_components=3).fit(rows)


def test_a_warm_start_that_has_converged_takes_one_step(on):
    rows = make_blobs(300, centers=2, random_state=1)[0]
    assert ts.GaussianMixture(2, warm_start=True, device=on).fit(rows).fit(rows).n_iter_ == 1


@pytest.mark.parametrize("start", ["kmeans", "k-means++", "random_from_data"])
def test_it_takes_every_parameter_of_scikit_learns(on, capsys, start):
    rows = make_blobs(300, centers=2, random_state=1)[0]
    theirs = mixture.GaussianMixture(2, init_params=start, n_init=3, random_state=0).fit(rows)
    ours = ts.GaussianMixture(**theirs.get_params() | {"verbose": 1, "verbose_interval": 2}, device=on).fit(rows)
    assert ours.score(rows) == pytest.approx(theirs.score(rows), abs=1e-3)
    assert capsys.readouterr().out.startswith("step 2: ")


@pytest.mark.parametrize("form", [np.ndarray.tolist, pd.DataFrame, torch.tensor, lambda rows: rows[::-1]])
def test_rows_may_come_in_any_form(on, form):
    rows = np.column_stack([overlapping(400), np.ones(400)])
    ours = pickle.loads(pickle.dumps(ts.GaussianMixture(device=on).fit(form(rows))))
    theirs = mixture.GaussianMixture().fit(rows)
    assert (ours.aic(form(rows)), ours.bic(form(rows))) == pytest.approx((theirs.aic(rows), theirs.bic(rows)))
    assert ours.score(form(rows[:1])) == pytest.approx(theirs.score(rows[:1]))


def test_kmeans_is_as_good_as_scikit_learns(torch_device, little_memory):
    rows = (make_blobs(9000, 8, centers=6, cluster_std=2, random_state=0)[0] + 5000).astype(np.float32)
    found = fit_kmeans(ChunkedMatrix.of(torch.tensor(rows, device=torch_device)), 6, np.random.default_rng(0))
    theirs = KMeans(6, n_init=3, random_state=0).fit(rows.astype(np.float64))
    assert found.inertia * len(rows) == pytest.approx(theirs.inertia_, rel=1e-3)
    assert sorted(found.counts.tolist()) == pytest.approx(sorted(np.bincount(theirs.labels_)), abs=3)


def test_pca_is_scikit_learns(torch_device, little_memory):
    rows = torch.tensor(overlapping(width=12) + 5000, dtype=torch.float32, device=torch_device)
    found, theirs = fit_pca(ChunkedMatrix.of(rows), 5), PCA(5, svd_solver="full")
    np.testing.assert_allclose(found(rows).cpu(), theirs.fit_transform(rows.cpu().double().numpy()), atol=2e-3)
    assert found.explained == pytest.approx(theirs.explained_variance_ratio_.sum(), abs=1e-5)
