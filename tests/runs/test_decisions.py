"""How a run stores the slides that a user accepted or rejected, and how they reach other runs and exports."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tests.support.runs import as_version_0_3_0, feature_run
from tilestream.core.errors import InputError

FEATURES = {name: np.random.default_rng(number).random((4, 3)) for number, name in enumerate("abcd")}
PATIENTS = pd.DataFrame({"slide_id": list("abcd"), "patient_id": ["p", "p", "q", "r"]})


@pytest.fixture
def run(tmp_path):
    return feature_run(tmp_path / "run", FEATURES)


def statuses(path):
    return {slide_id: each.status for slide_id, each in ts.open_run(path).decisions().items()}


def test_decisions_are_saved_at_once_and_outlast_embedding_again(run):
    as_version_0_3_0(run)
    assert run.decisions() == {}
    run.decide(["a", "b", "c"], "rejected", comment := '=SUM(A1) "é"\n<script>')
    run.decide("b", "accepted")
    run.decide("c", None)
    feature_run(run.path, {"a": 2 * FEATURES["a"]})
    assert statuses(run.path) == {"a": "rejected", "b": "accepted"}
    assert run.rejected() == {"a": comment}
    np.testing.assert_allclose(run.features("a"), 2 * FEATURES["a"], atol=1e-3)
    assert list(run.slide_features().index) == ["b", "c", "d"]
    assert list(run.slide_features(slide_ids=["a"]).index) == ["a"]


def test_a_comment_without_a_decision_is_saved_and_overrides_no_inherited_decision(run, tmp_path):
    selected = ts.select(run, tmp_path / "selected")
    selected.decide(["a", "b"], None, "ask")
    assert (selected.decisions(), selected.comments()) == ({}, {"a": "ask", "b": "ask"})
    run.decide("a", "rejected", "ink")
    assert ts.select(run, selected.path).rejected() == {"a": "ink"}
    run.decide("a", None)
    selected.decide("b", "accepted")
    assert ts.select(run, selected.path).comments() == {"a": "ask"}
    selected.decide("a", None)
    assert selected.comments() == {}


def test_format_1_is_read_and_other_contents_are_refused(run):
    file, decision = (
        run.path / "decisions.json",
        {"status": "rejected", "comment": "ink", "time": "2027-01-04T20:00:00"},
    )
    file.write_text(json.dumps({"format": 1, "slides": {"a": decision}}))
    assert run.rejected() == {"a": "ink"}
    for text, fault in {'{"format": 2}': "upgrade", "{": "damaged", '{"format": 1, "slides": []}': "damaged"}.items():
        file.write_text(text)
        with pytest.raises(InputError, match=fault):
            run.decide("a", "accepted")
        assert file.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [((["a", "z"], "rejected"), "no slide 'z'"), (("a", "reject"), "'rejected', not"), (("a", "rejected", 1), "text")],
)
def test_a_wrong_decision_changes_nothing(run, arguments, fault):
    with pytest.raises(InputError, match=fault):
        run.decide(*arguments)
    assert run.decisions() == {}


def test_several_users_lose_no_decision(tmp_path):
    run = feature_run(tmp_path / "run", {f"s{number}": FEATURES["a"] for number in range(24)})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: ts.open_run(run.path).decide(f"s{number}", "rejected"), range(24)))
    assert len(run.rejected()) == 24


def test_a_result_does_not_claim_a_decision_that_was_made_while_it_ran(run):
    def reject_meanwhile(features, *_):
        run.decide("d", "rejected")
        return features.mean(axis=0)

    result = ts.pool(run, method=reject_meanwhile)
    assert ("d" in result.slide_features.index, result.rejected) == (True, {})
    assert "rejected after it was made (1, such as d)" in result.cautions()[0]


def test_a_selection_follows_its_source_unless_it_has_its_own_decision(run, tmp_path):
    run.decide(["a", "b", "c"], "rejected")
    ts.select(run, tmp_path / "selected").decide("a", "accepted")
    run.decide("b", None)
    ts.select(run, tmp_path / "selected")
    assert statuses(tmp_path / "selected") == {"a": "accepted", "c": "rejected"}


def test_a_selection_of_version_0_3_0_resumes_although_it_did_not_store_the_regions_of_its_source(run, tmp_path):
    kept = ts.select(run, tmp_path / "kept", keep=PATIENTS[["slide_id"]].assign(x=0, y=0))
    again = ts.select(kept, tmp_path / "again")
    assert again.info["settings"]["keep"] == "given"
    again.info["settings"]["keep"] = None
    as_version_0_3_0(again)
    assert ts.select(kept, again.path).failure == ""


def test_a_study_passes_decisions_through_a_runs_table_of_slides(six_slides, tmp_path):
    step = '[tile-{0}]\nslides = {1}\nout = "{0}"\nsize = 64\nmpp = 4\nworkers = 0\n'
    text = step.format("first", json.dumps(list(map(str, six_slides[:2])))) + step.format("next", '"first/slides.csv"')
    (study := tmp_path / "study.toml").write_text(text)
    ts.study(study)
    for status in ("rejected", "accepted"):
        ts.open_run(tmp_path / "first").decide("a", status)
        assert ts.study(study).executed == ["tile-next"]
        assert statuses(tmp_path / "next") == {"a": status}
    ts.open_run(tmp_path / "next").decide("b", "rejected")
    ts.study(study, redo="tile-next", set="tile-next.size=32")
    assert statuses(tmp_path / "next") == {"a": "accepted", "b": "rejected"}


def test_the_runs_of_several_encoders_share_their_decisions(six_slides, tmp_path):
    (own := tmp_path / "own.py").write_text("from tilestream.demo.encoder import small as first, small as second")
    options = {"size": 64, "workers": 0, "quiet": True}
    source = ts.tile(six_slides[:2], tmp_path / "tiles", mpp=4, **options)
    source.decide("a", "rejected")
    encoders = [f"{own}:first", f"{own}:second"]
    first, second = ts.embed(six_slides[:2], tmp_path / "out", encoders, coords_from=source, **options).runs
    unrelated = shutil.copytree(first.path, tmp_path / "out/backup")
    second.decide("b", "accepted")
    assert statuses(first.path) == statuses(second.path) == {"a": "rejected", "b": "accepted"}
    assert statuses(unrelated) == statuses(source.path) == {"a": "rejected"}
    second.decide("b", None, "ask")
    assert first.comments() == {"b": "ask"}
    with pytest.raises(InputError, match=r"give a run inside it, such as .*backup"):
        ts.open_run(tmp_path / "out")


@pytest.mark.parametrize("method", [None, "mean"])
def test_export_leaves_out_a_rejected_slide_and_removes_its_earlier_files(run, method, tmp_path):
    def exported():
        result = ts.export(run, tmp_path / "out", format="trident", method=method)
        return {file.stem[0] for file in result.path.rglob("*.h5")}, result

    assert exported()[0] == set("abcd")
    run.decide("b", "rejected", "ink")
    names, result = exported()
    assert (names, result.failure) == (set("acd"), "")
    assert "1 rejected slide was left out: b ('ink')." in result.summary()


def test_stored_patient_vectors_are_refused_after_a_decision_changes(run, tmp_path):
    options = {"format": "stamp", "method": "mean", "by_patient": True, "overwrite": True}
    ts.pool(run, table=PATIENTS, by_patient=True)
    for status in ("rejected", "accepted"):
        run.decide("a", status)
        with pytest.raises(InputError, match="rejected or accepted after the patients were pooled"):
            ts.export(run, tmp_path / "out", **options)
        ts.pool(run, table=PATIENTS, by_patient=True)
        assert ts.export(run, tmp_path / "out", **options).counts.statuses["done"] == 3


@pytest.mark.parametrize("is_old", [False, True])
def test_rejecting_a_slide_that_a_result_did_not_use_changes_nothing(run, is_old):
    result = ts.cluster(run, table=PATIENTS[:3], k=2, pca=2, maps=0, umap=0)
    if is_old:
        del result.facts["runs"]
    run.decide("d", "rejected")
    assert result.changed_decisions() == ""
    run.decide("c", "rejected")
    assert "rejected after it was made (1, such as c)" in result.changed_decisions()


def test_a_study_runs_only_the_steps_that_a_decision_changes(run, tmp_path):
    (study := tmp_path / "study.toml").write_text('[pool]\nrun = "run"\n[report]\nrun = "run"')
    assert ts.study(study).executed == ["pool", "report"]
    for decision, steps in [
        (("a", "accepted"), ["report"]),
        (("a", "rejected"), ["pool", "report"]),
        (("a", "rejected", "another comment"), ["report"]),
        (("a", None), ["pool", "report"]),
    ]:
        run.decide(*decision)
        assert ts.study(study).executed == steps
    assert ts.study(study).executed == []
    assert not (run.path / "pool/rejected.csv").exists()
