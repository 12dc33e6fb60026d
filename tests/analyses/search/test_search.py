"""`search`, against scikit-learn's cosine similarity."""

import faiss
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import tilestream as ts
from tests.support.clusters import three_kinds, three_kinds_run, write_patients
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.search import job


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return three_kinds_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("table") / "patients.csv")


@pytest.mark.parametrize("other_patients", [False, True])
def test_search_is_exact(run, table, tmp_path, other_patients, monkeypatch):
    monkeypatch.setattr(job, "_VALUES_PER_CHUNK", 12 * 25)
    flags = ("--other-patients", "--table", table) if other_patients else ()
    done = tilestream("search", run.path, "004", 300, 10, "--count", 30, "--out", tmp_path, *flags)
    cosines = {
        (name, *corner): cosine
        for name in three_kinds()[0].keys() - ({"004", "005"} if other_patients else set())
        for corner, cosine in zip(
            run.coords(name).tolist(),
            cosine_similarity(run.features(name), run.features("004")[1:2])[:, 0],
            strict=True,
        )
    }
    cosines.pop(("004", 256, 0), None)
    found, expected = ts.open_result(tmp_path).nearest, sorted(cosines.values())[::-1][:30]
    assert found.cosine.tolist() == pytest.approx(expected, abs=2e-6)
    assert [cosines[tuple(each)] for each in found.values[:, :3]] == pytest.approx(expected, abs=2e-6)
    assert done.status == 0 and done.out.splitlines()[1].split()[:3] == list(map(str, found.values[0, :3]))


def test_search_shows_the_tiles(synthetic, tmp_path):
    x, y = synthetic.run.coords("demo-1")[30]
    assert tilestream("search", synthetic.run.path, "DEMO-1.svs", x, y, "--count", 7, "--out", tmp_path).status == 0
    with Image.open(tmp_path / "nearest.jpg") as sheet:
        assert sheet.size == (5 * 132 - 4, 2 * 132 - 4)
    assert ts.open_result(tmp_path).section().to_html().count("<img") == 1 + 7


@pytest.mark.parametrize(
    ("slide", "x", "message"),
    [("nobody", 0, "has no slide 'nobody'"), ("000", 10**30, "has no tile at"), ("blank", 0, "has no tile at")],
)
def test_bad_input_is_one_line(run, tmp_path, slide, x, message):
    done = tilestream("search", run.path, slide, x, 0, "--out", tmp_path / "out")
    assert done.status == 2 and message in done.err and done.err.count("\n") == 1 and not any(tmp_path.iterdir())


def test_python_takes_runs_and_data_frames_and_reads_one_row_of_the_query_slide(run, table, tmp_path, monkeypatch):
    rows_read, features = [], ts.Run.features

    def counted(self, slide_id, *rows):
        found = features(self, slide_id, *rows)
        rows_read.append((slide_id, len(found)))
        return found

    monkeypatch.setattr(ts.Run, "features", counted)
    frame = pd.read_csv(table, dtype=str)
    result = ts.search(run, "004", 300, 10, table=frame, other_patients=True, count=5, out=str(tmp_path))
    assert result.query == {"slide_id": "004", "x": 256, "y": 0} and len(result.nearest) == 5
    assert [count for slide_id, count in rows_read if slide_id in ("004", "005")] == [1]
    with pytest.raises(ts.InputError, match="`count` must be"):
        ts.search(run, "004", 0, 0, count=0)


def test_a_query_that_is_not_finite_is_located(tmp_path):
    features = three_kinds()[0]
    features["003"][2, 5] = np.inf
    with pytest.raises(ts.InputError, match="003 has features that are not finite, first at x=512, y=0"):
        ts.search(feature_run(tmp_path, features), "003", 512, 0, other_patients=True)


@pytest.mark.parametrize(("count", "uses_gpu"), [(2047, True), (2048, False)])
def test_faiss_gpu_is_used_up_to_its_largest_k(run, tmp_path, monkeypatch, count, uses_gpu):
    """The search asks for one more than `count`, because it finds the query too."""
    expected, calls = ts.search(run, "004", 0, 0, count=count, out=tmp_path / "cpu").nearest, []

    def knn_gpu(res, xq, xb, k, D=None, I=None, metric=faiss.METRIC_L2):  # noqa: E741
        calls.append(res)
        return faiss.knn(xq, xb, k, metric)

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "StandardGpuResources", lambda: "resources", raising=False)
    monkeypatch.setattr(faiss, "knn_gpu", knn_gpu)
    found = ts.search(run, "004", 0, 0, count=count, out=tmp_path / "gpu").nearest
    assert found.equals(expected) and len(found) == count
    assert set(calls) == ({"resources"} if uses_gpu else set())


@pytest.mark.parametrize("other_patients", [False, True])
def test_similar_slides(run, table, tmp_path, other_patients):
    flags = ("--other-patients",) if other_patients else ()
    done = tilestream("search", run.path, "004", "--count", 5, "--table", table, "--out", tmp_path, *flags)
    means = {name: run.features(name).mean(0, dtype=np.float64) for name in three_kinds()[0]}
    others = means.keys() - ({"004", "005"} if other_patients else {"004"})
    cosines = {name: cosine_similarity([means[name]], [means["004"]])[0, 0] for name in others}
    result, expected = ts.open_result(tmp_path), sorted(others, key=cosines.get, reverse=True)[:5]
    assert done.status == 0 and f"of {len(others)} slides" in done.out
    assert result.nearest.slide_id.tolist() == expected
    assert result.nearest.cosine.tolist() == pytest.approx([cosines[name] for name in expected], abs=2e-6)
    assert expected[0] in result.section().to_html()


def test_a_search_is_for_a_tile_or_for_a_slide(run):
    with pytest.raises(ts.InputError, match="both x and y"):
        ts.search(run, "004", 300)
    with pytest.raises(ts.InputError, match="leave out `method`"):
        ts.search(run, "004", 300, 10, method="mean")
