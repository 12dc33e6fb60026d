import asyncio
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tests.reporting.viewer.conftest import ODD_ID, serving
from tests.reporting.viewer.test_pictures import decoded
from tests.support.runs import as_version_0_3_0, feature_run
from tilestream.core.errors import InputError
from tilestream.reporting.viewer import similar
from tilestream.reporting.viewer.review import Review
from tilestream.reporting.viewer.settings import ViewConfig
from tilestream.reporting.viewer.viewed_run import ViewedRun

OVERLAYS = ["tissue", "annotations", "tiles", "focus", "filter", "filter/keep", "clusters", "classify"]


@pytest.fixture
def copied(analysed, tmp_path):
    return ts.open_run(shutil.copytree(analysed.run.path, tmp_path / "run"))


def test_the_table_has_every_slide_with_its_held_out_prediction(client, analysed):
    rows = {row["id"]: row for row in client.get("/rows").json()}
    assert list(rows) == [ODD_ID, *(f"demo-{number}" for number in range(1, 31)), "gone", "unreadable", "white"]
    assert [rows[name]["status"] for name in ("gone", "unreadable", "white")] == ["done", "failed", "empty"]
    assert rows["unreadable"]["flags"] == analysed.run.record("unreadable")["reason"]
    tested = pd.read_csv(analysed.run.path / "classify/predictions.csv").query("part == 'test'")
    assert len(tested) == 30
    for each in tested.itertuples():
        shown = [rows[each.slide_id][f"prediction{number}"] for number in range(3)]
        assert shown == [each.predicted, pytest.approx(max(each.p_negative, each.p_positive)), each.label]


def test_the_overlays_have_the_stored_values_and_the_colours_of_tile_map(client, analysed, copied):
    run, viewed = analysed.run, ViewedRun(ViewConfig(copied.path, annotations=analysed.annotations))
    overlays = viewed.open_slide("demo-2").overlays
    assert list(overlays) == OVERLAYS
    assert np.array_equal(overlays["focus"].values, run.focus("demo-2"), equal_nan=True)
    assert overlays["focus"].top_rows(1) == np.nanargmin(run.focus("demo-2"))

    clusters = ts.tile_map(run, "demo-2", run.path / "clusters")
    drawn = decoded(client.get("/map/-2/0/0?id=demo-2&overlay=clusters").content)
    x, y = ((clusters.coords + 64) // 4).T
    assert (drawn[y, x, :3] == clusters.scale.colours[clusters.values]).all()
    assert np.count_nonzero(drawn[..., 3]) == len(x) * 32**2

    heatmaps = ts.heatmap(copied, only=["demo-2"], top=1, best=1, device="cpu", out=copied.path.parent / "heatmaps")
    stored = pd.read_csv(heatmaps.path / "maps/demo-2.csv").set_index(["x", "y"]).percentile
    expected = stored.reindex(list(map(tuple, run.coords("demo-2")))).to_numpy()
    assert np.isnan(expected).any() and np.allclose(overlays["classify"].values, expected, atol=1e-3, equal_nan=True)
    assert overlays["classify"].top_rows(1) == np.nanargmax(expected)
    shutil.rmtree(copied.path / "classify")
    view = ViewedRun(ViewConfig(copied.path, include=heatmaps.path)).open_slide("demo-2")
    assert np.allclose(view.overlays["../heatmaps"].values, expected, equal_nan=True)


def test_a_damaged_result_costs_only_its_own_overlay(copied):
    (copied.path / "clusters/tiles/demo-1.npz").write_bytes(b"PK\x03\x04")
    (copied.path / "masks/demo-1.geojson").write_text("{")
    (copied.path / "filter/tilestream-result.json").write_text("[]")
    predictions = copied.path / "classify/predictions.csv"
    predictions.write_bytes(predictions.read_bytes()[:-9])
    view = ViewedRun(ViewConfig(copied.path)).open_slide("demo-1")
    assert list(view.overlays) == ["tiles", "focus"]
    assert len(view.notes) == len(view.snapshot.notes) == 2


def test_results_are_withdrawn_when_a_slide_changes_under_a_running_viewer(copied):
    viewed = ViewedRun(ViewConfig(copied.path))
    assert "clusters" in viewed.open_slide("demo-1").overlays
    file = copied.record_path("demo-1")
    file.write_text(file.read_text().replace(copied.record("demo-1")["checksum"], "0" * 16))
    view = viewed.open_slide("demo-1")
    assert list(view.overlays) == ["tissue", "tiles", "focus"]
    assert ["out of date" in note for note in view.snapshot.notes] == [True] * 3


def test_slides_without_pixels_or_tiles_open_with_the_reason(client, analysed):
    def page(slide_id):
        return client.get("/slide", params={"id": slide_id}).raise_for_status().text

    assert "give its folder as --slides" in page("gone")
    assert client.get("/map/0/0/0?id=gone").status_code == 404
    assert decoded(client.get("/map/0/0/0?id=gone&overlay=clusters").content).any()
    assert "unreadable failed" in page("unreadable")
    assert "cannot be shown" not in page("white")
    assert np.abs(decoded(client.get("/map/0/0/0?id=white").content, "RGB")[:390, :490] - 242).max() <= 2
    assert ViewedRun(ViewConfig(analysed.run.path, slides=analysed.moved)).open_slide("gone").pyramid


def test_old_runs_without_slides_and_runs_without_features_open(tmp_path, slide_file):
    not_utf8 = os.fsdecode(b"caf\xe9")
    old = feature_run(tmp_path / "old", {not_utf8: np.eye(4), "incomplete": np.eye(4)})
    as_version_0_3_0(old, **{not_utf8: {"width": None, "height": None}})
    shutil.rmtree(old.store_path("incomplete"))
    with serving(old) as client:
        first, second = client.get("/rows").json()
        assert second["status"] == "failed" and client.get("/slide?id=incomplete").status_code == 200
        assert client.get("/").status_code == 200
        assert "has no focus scores" in client.get("/slide", params={"id": first["id"]}).raise_for_status().text
        assert decoded(client.get("/map/0/0/0", params={"id": first["id"], "overlay": "tiles"}).content)[..., 3].all()
        assert client.get("/mask?id=incomplete").status_code == 404
    three = feature_run(tmp_path / "three", {"a": np.eye(3)})
    with serving(three) as client:  # Without a mask, the picture shows three tiles in blue and one gap in grey.
        red, _, blue = decoded(client.get("/mask?id=a&small=1").content, "RGB")[40::80, 40::80].transpose(2, 0, 1)
        assert (blue - red > 30).tolist() == [[True, True], [True, False]]
    tiled = ts.tile(slide_file, tmp_path / "tiled", workers=0, device="cpu", quiet=True)
    with serving(tiled) as client:
        x, y = tiled.coords("scene")[3]
        assert "Most blurred" in client.get(f"/slide?id=scene&tile={x},{y}&at=nan,1&show=:&show=a:1").text
        expected = ts.open_slide(slide_file).read(x, y, 192, 192, mpp=0.5 * 256 / 192).numpy()
        assert np.abs(decoded(client.get(f"/tile?id=scene&x={x}&y={y}").content, "RGB") - expected).mean() < 4


@pytest.mark.parametrize("other_slides", [False, True])
def test_similar_tiles_are_the_nearest_on_slides_that_are_not_rejected(tmp_path, monkeypatch, other_slides):
    monkeypatch.setattr(similar, "_SLIDES_PER_STEP", 2)
    rng = np.random.default_rng(0)
    run = feature_run(tmp_path / "run", {name: rng.normal(size=(9, 5)) for name in "abcdef"})
    run.decide("c", "rejected")
    steps = list(similar.similar_tiles(ViewedRun(ViewConfig(run.path)).open_slide("a"), 4, 12, other_slides))

    def unit(row):
        return row.astype(float) / np.linalg.norm(row.astype(float))

    tiles = [(name, row) for name in "abdef"[other_slides:] for row in range(9) if (name, row) != ("a", 4)]
    tiles.sort(key=lambda tile: -unit(run.features(tile[0])[tile[1]]) @ unit(run.features("a")[4]))
    assert len(steps) > 1 and steps[-1][0] == 1
    found = steps[-1][1][["slide_id", "x", "y"]].to_numpy().tolist()
    assert found == [[name, *run.coords(name)[row]] for name, row in tiles[:12]]


def test_changes_are_saved_in_order_and_each_tab_undoes_its_own(tmp_path):
    run = feature_run(tmp_path / "run", {name: np.eye(2) for name in "ab"})

    def stored():
        return {name: (each.status, each.comment) for name, each in run.decisions().items()}

    async def review_slides(review):
        first = (
            review.comment("1", "a", "fold"),
            review.decide("1", "a", "accepted"),
            review.decide("1", "a", "rejected"),
        )
        await asyncio.gather(*first, review.decide("2", "b", "accepted"))
        assert stored() == {"a": ("rejected", "fold"), "b": ("accepted", "")}
        await review.undo("1")
        assert stored()["a"] == ("accepted", "fold")
        assert [(await review.undo("1")).comment for _ in range(2)] == ["fold", ""]
        assert await review.undo("1") is None
        assert stored() == {"b": ("accepted", "")}
        await review.comment("1", "a", "tear")
        assert Review(run).verdicts()["a"].cells() == {"decision": "undecided", "comment": "tear"}
        await review.decide("1", "b", "rejected")
        with pytest.raises(InputError, match="changed elsewhere"):
            await review.undo("2")
        assert stored() == {"b": ("rejected", "")}

    asyncio.run(review_slides(Review(run)))
