"""`pool` and `Run.slide_features` with the mean and with a user's function, and the export of their vectors."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.demo.slides import write_slide
from tilestream.runs import slide_vectors
from tilestream.runs.half_sums import column_sums

COUNTS = {"001": 70, "002": 1, "b": 33, "blank": 0}
OWN_CODE = "def top(features, coords, spacing):\n    return [*features.max(0), coords[:, 0].max() / spacing]\n"


@pytest.fixture
def features():
    random = np.random.default_rng(0)
    return {name: random.normal(3, 1, (count, 12)).astype(np.float16) for name, count in COUNTS.items()}


@pytest.fixture
def run(tmp_path, features):
    return feature_run(tmp_path / "run", features)


@pytest.fixture
def means(features):
    return {name: rows.mean(0, dtype=np.float64) for name, rows in features.items() if len(rows)}


def assert_vectors(frame, expected, index="slide_id"):
    assert (frame.index.name, list(frame.index), set(frame.dtypes)) == (index, list(expected), {np.dtype("float32")})
    np.testing.assert_allclose(frame, list(expected.values()), rtol=1e-6)


def test_the_mean(run, means, monkeypatch):
    monkeypatch.setattr(slide_vectors, "_BLOCK_BYTES", 16 * 24)
    assert_vectors(run.slide_features("mean"), means)
    assert_vectors(run.slide_features(slide_ids=["b", "001"]), {name: means[name] for name in ("b", "001")})
    done = tilestream("pool", run.path, "--method", "mean")
    assert done.status == 0 and "12 features for 3 slides" in done.out
    result = ts.open_result(run.path / "pool")
    assert_vectors(result.slide_features, means)
    assert result.slides.set_index("slide_id").tiles.to_dict() == COUNTS
    assert result.slides.reason.tolist() == ["", "", "", "empty in the run"]
    assert "104 tiles" in result.section().to_html()


def test_a_sum_beyond_float16_is_exact(tmp_path):
    run = feature_run(tmp_path, {"a": np.full((100_000, 2), [60_000, 2**-24])})
    assert run.slide_features().loc["a"].tolist() == [60_000, 2**-24]


def test_every_finite_float16_is_read_exactly(tmp_path):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    np.testing.assert_array_equal(feature_run(tmp_path, {"a": values[None]}).slide_features().loc["a"], values)


def test_every_float16_that_is_not_finite_is_found():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    sums = column_sums(np.stack([values, np.ones_like(values)]))
    np.testing.assert_array_equal(np.isnan(sums), ~np.isfinite(values))


def test_only_selected_tiles_are_pooled(run, features, monkeypatch):
    monkeypatch.setattr(slide_vectors, "_BLOCK_BYTES", 16 * 24)
    rows = [0, 15, 16, 50, 69]
    keep = pd.DataFrame(run.coords("001")[rows], columns=["x", "y"]).assign(slide_id="001")
    expected, view = {"001": features["001"][rows].mean(0, dtype=np.float64)}, run.select(keep=keep)
    result = ts.pool(run, keep=keep)
    assert_vectors(result.slide_features, expected)
    for method in "mean", lambda x, *_: x.mean(0), result:
        assert_vectors(view.slide_features(method, ["001"]), expected)
    with pytest.raises(ts.InputError, match="pooled from other tiles"):
        run.slide_features(result)


def test_a_users_function(run, features, tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    last_column = {"001": 8, "002": 0, "b": 5}
    expected = {name: [*features[name].max(0), column] for name, column in last_column.items()}
    assert tilestream("pool", run.path, "--method", f"{tmp_path}/own.py:top").status == 0
    assert_vectors(ts.open_result(run.path / "pool").slide_features, expected)
    assert_vectors(run.slide_features(f"{tmp_path}/own.py:top"), expected)
    result = ts.pool(run, method=lambda x, *_: torch.from_numpy(x)[None, 0])
    assert_vectors(result.slide_features, {name: features[name][0] for name in expected})
    assert len(list(run.path.glob("pool*"))) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, *_: None, "returned NoneType"),
        (lambda x, *_: x.mean(), "returned float32"),
        (lambda x, *_: np.ones((2, 3)), r"the shape \[2, 3\]"),
        (lambda x, *_: [np.nan], "not finite"),
        (lambda x, *_: x[:, 0], "70 values for 001 and 1 values for 002"),
        (lambda x: x, "001 cannot be pooled .TypeError"),
    ],
)
def test_a_function_that_gives_no_vector(run, function, message):
    for call in run.slide_features, lambda method: ts.pool(run, method=method):
        with pytest.raises(ts.InputError, match=message):
            call(function)
    assert not (run.path / "pool").exists()


def test_a_bad_slide_fails_alone(tmp_path, features, means):
    features["b"][20, 3] = np.inf
    run = feature_run(tmp_path / "run", features)
    done = tilestream("pool", run.path)
    assert done.status == 1 and "b has features that are not finite" in done.out
    with pytest.warns(UserWarning, match="1 of the slides, such as b, have no stored"):
        assert_vectors(run.slide_features(run.path / "pool"), {name: means[name] for name in ("001", "002")})
    with pytest.raises(ts.SlideError, match="b has features that are not finite"):
        run.slide_features()


def test_search_and_export_leave_out_a_slide_without_a_vector(tmp_path, features, means):
    features["b"][20, 3] = np.inf
    run = feature_run(tmp_path / "run", features)
    assert tilestream("pool", run.path).status == 1
    cosine = means["001"] @ means["002"] / np.linalg.norm(means["001"]) / np.linalg.norm(means["002"])
    for number, method in enumerate(["mean", run.path / "pool"]):
        done = tilestream("search", run.path, "001", "--method", method)
        assert done.status == 1 and "For example, b has" in done.out and "1 of 1 slides" in done.out
        assert ts.open_result(run.path / "search").nearest.to_dict("list")["cosine"] == [pytest.approx(cosine, 1e-5)]
        assert "b has" in tilestream("search", run.path, "b", "--method", method).err
        out = tmp_path / f"out-{number}"
        assert tilestream("export", run.path, "--format", "stamp", "--method", method, "--out", out).status == 1
        assert {file.stem for file in out.rglob("*.h5")} == {"001", "002"}


def test_patient_vectors_come_from_the_latest_table_and_the_current_code(run, features, tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    method, out = f"{tmp_path}/own.py:top", tmp_path / "out"
    for patients in {"001": "p", "002": "p", "b": "q"}, {"001": "p", "002": "r"}:
        table = pd.DataFrame(patients.items(), columns=["slide_id", "patient_id"])
        ts.pool(run, method=method, table=table, by_patient=True, out=run.path / f"pool-{len(patients)}")
    (run.path / "pool-3/vectors.npz").touch()  # Copying a run changes the times of its files.
    ts.export(run, out, format="stamp", method=method, by_patient=True)
    assert {file.name for file in out.glob("top-pat/*")} == {"p.h5", "r.h5"}
    with h5py.File(out / "top-pat/p.h5") as file:
        assert file["feats"][:-1].tolist() == features["001"].max(0).tolist()
    (tmp_path / "own.py").write_text(OWN_CODE.replace("max", "min"))
    with pytest.raises(ts.InputError, match="has no patient vectors"):
        ts.export(run, out, format="stamp", method=method, by_patient=True)


def test_export_refuses_vectors_of_several_lengths(run, tmp_path):
    (tmp_path / "own.py").write_text("def column(features, *_):\n    return features[:, 0]\n")
    with pytest.raises(ts.InputError, match="one length for all slides"):
        ts.export(run, tmp_path / "out", format="stamp", method=f"{tmp_path}/own.py:column")
    assert not (tmp_path / "out").exists()


def test_stored_vectors_are_refused_once_the_features_change(run, features):
    result = ts.pool(run)
    run.record_path("b").unlink()
    feature_run(run.path, {"b": features["b"] + 1})
    with pytest.raises(ts.InputError, match="other tiles or features"):
        run.slide_features(result)
    with pytest.raises(ts.InputError, match=r"run `tilestream pool .* --method titan` first"):
        run.slide_features("titan")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "median"], "must be mean, feather, chief, titan, prism, or your own function"),
        (["--trust-remote-code"], "leave out --trust-remote-code"),
        (["--method", "titan", "--revision", "main"], "40 characters"),
        (["--by-patient"], "the patient of 001 is unknown; give --table"),
    ],
)
def test_bad_options(run, flags, message):
    done = tilestream("pool", run.path, *flags)
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(("mpp", "overlap", "spacing"), [(0.25, 0, 128), (0.5, 0.5, 32), (0.5, 0.3, 45)])
def test_the_spacing_comes_from_the_run(tmp_path, tissue, mpp, overlap, spacing):
    slide = write_slide(tmp_path / "s.svs", tissue[:256, :700], mpp=mpp)
    options = {"size": 64, "overlap": overlap, "max_background": 1, "workers": 0, "device": "cpu", "quiet": True}
    run = ts.embed(slide, tmp_path / "run", "tilestream.demo.encoder:small", **options)
    imported = ts.import_features(ts.export(run, tmp_path / "files", format="trident").path, tmp_path / "imported")
    assert np.diff(np.unique(run.coords("s")[:, 0])).min() == spacing
    for each in run, imported:
        assert each.slide_features(lambda _, __, spacing: [spacing]).loc["s", 0] == spacing


def test_patients_and_exports(run, means, tmp_path):
    table = pd.DataFrame({"slide_id": ["001", "002", "b"], "patient_id": ["07", "07", "x/../y"]})
    result = ts.pool(run, table=table, by_patient=True)
    patient = (means["001"] + means["002"]) / 2
    assert_vectors(result.patient_features, {"07": patient, "x/../y": means["b"]}, "patient_id")

    out = tmp_path / "out"
    for tool in "trident", "stamp":
        assert tilestream("export", run.path, "--format", tool, "--method", "mean", "--out", out).status == 0
    done = tilestream("export", run.path, "--format", "stamp", "--method", "mean", "--by-patient", "--out", out)
    assert done.status == 1 and "cannot be the name of a file" in done.err
    trident = "20x_256px_0px_overlap/slide_features_mean-made-up"
    files = {f"{folder}/{name}.h5" for folder in (trident, "mean-slide") for name in means} | {"mean-pat/07.h5"}
    assert {str(file.relative_to(out)) for file in out.rglob("*.h5")} == files
    with h5py.File(out / trident / "b.h5") as file:
        np.testing.assert_allclose(file["features"][()], means["b"], rtol=1e-6)
        assert (file["coords"].shape, file["coords"].attrs["patch_size_level0"]) == ((33, 2), 256)
    for name, kind, expected in ("mean-slide/b.h5", "slide", means["b"]), ("mean-pat/07.h5", "patient", patient):
        with h5py.File(out / name) as file:
            np.testing.assert_allclose(file["feats"][()], expected, rtol=1e-6)
            assert (file.attrs["feat_type"], file.attrs["encoder"]) == (kind, "mean")
    with pytest.raises(ts.InputError, match="trident or stamp"):
        ts.export(run, out, format="clam", method="mean")


@pytest.mark.parametrize(
    ("encoder", "pooling", "trident", "stamp"),
    [
        ("conch-v1.5", "auto", "conch_v15", "conch1_5"),
        ("chief-ctranspath", "auto", "ctranspath", "chief-ctranspath"),
        ("ctranspath", "auto", "ctranspath-original", "ctranspath"),
        ("virchow", "cls+mean", "virchow", "virchow-full"),
    ],
)
def test_each_tool_gets_its_own_name_for_the_encoder(tmp_path, encoder, pooling, trident, stamp):
    run = feature_run(tmp_path / "run", {"a": np.ones((2, 2560))}, name=encoder, pooling=pooling)
    exported = ts.export(run, tmp_path / "trident", format="trident").path
    assert (exported / f"20x_256px_0px_overlap/features_{trident}/a.h5").exists()
    ts.export(ts.import_features(exported, tmp_path / "imported"), tmp_path / "stamp", format="stamp")
    assert (tmp_path / "stamp" / stamp / "a.h5").exists()
