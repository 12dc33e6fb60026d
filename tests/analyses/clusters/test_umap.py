"""umap-learn compiles for over a minute after an installation, so only one test imports it."""

import sys

import numba
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness

from tilestream.analyses.clusters.pictures import _import_umap, umap_embedding

CACHED_FUNCTION = """
import numba

@numba.njit(cache=True)
def answer():
    return 42
"""


@pytest.fixture
def umap_compiled_on_demand():
    """umap-learn and pynndescent would compile dozens of functions as they are imported, and we call few of them."""

    def without_signatures(*arguments, original=numba.core.decorators._jit, **options):
        return original(None, *arguments[1:], **options)

    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba.core.decorators, "_jit", without_signatures)
        _import_umap()
    yield
    torch.set_num_threads(threads)  # Numba raises OpenMP's number of threads, which would slow all later tests.


def test_umap_keeps_neighbours_is_reproducible_and_takes_identical_rows(torch_device, umap_compiled_on_demand):
    rows = load_digits().data[:600].astype(np.float32) + 5000
    points, again = (umap_embedding(torch.tensor(rows, device=torch_device), 2**40) for _ in range(2))
    rows -= 5000
    assert trustworthiness(rows, PCA(2).fit_transform(rows)) < 0.9 < 0.98 < trustworthiness(rows, points)
    assert np.array_equal(points, again)
    assert np.isfinite(umap_embedding(torch.ones(20, 1), 0)).all()


def test_a_umap_that_caches_compiled_code_is_imported_with_no_writable_cache(tmp_path):
    """A small module that caches as umap-learn does takes its place. Files take the place of both cache folders."""
    (tmp_path / "umap.py").write_text(CACHED_FUNCTION)
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "umap", None)  # This puts back the real module afterwards, if it was imported.
        del sys.modules["umap"]
        patch.syspath_prepend(tmp_path)
        patch.setenv("HOME", str(tmp_path / "home"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
        patch.setenv("NUMBA_CACHE_DIR", "")
        numba.config.reload_config()
        answer, cache = _import_umap().answer(), numba.config.CACHE_DIR
    numba.config.reload_config()
    assert answer == 42 and "tilestream-compiled-" in cache
