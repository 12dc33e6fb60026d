import shutil
import sys

import numpy as np
import pytest
from scipy.special import softmax

import tilestream as ts
from tests.support.command import tilestream
from tests.support.http_server import HttpServer
from tilestream.core.tensor_files import read_facts
from tilestream.studies.file import read_steps
from tilestream.studies.settings import STEP_JOBS

STUDY = """
slides = "slides"
out = "made"
size = [64, 128]

[embed]
each = "size"
slides = "{slides}"
out = "{out}/run-{size}"
encoder = "tilestream.demo.encoder:small"
size = "{size}"
mpp = 2
workers = 0

[select-tumour]
run = "{out}/run-64"
out = "{out}/tumour"
annotations = "annotations"

[report]
run = "{out}/tumour"
"""


@pytest.fixture
def study(tmp_path, synthetic):
    (tmp_path / "slides").mkdir()
    for number in (1, 2):
        shutil.copy(synthetic.slides / f"demo-{number}.svs", tmp_path / "slides")
    shutil.copytree(synthetic.annotations, tmp_path / "annotations")
    (tmp_path / "study.toml").write_text(STUDY, "utf-8-sig", newline="\r\n")
    return tmp_path / "study.toml"


def ran(study, *flags, status=0):
    result = tilestream("study", study, *flags)
    assert result.status == status, result.err
    lines = [line.split("] ")[1] for line in result.err.splitlines() if line.startswith("[")]
    return [line.split(":")[0] for line in lines if ": would run" in line or ":" not in line]


def test_a_signature_is_not_printed_and_signing_again_repeats_no_step(six_slides, tmp_path):
    text = '[tile]\neach = "url"\nslides = "{url}"\nout = "run"\nsize = 64\nmpp = 4\nworkers = 0'
    with HttpServer(six_slides[0].parent, signature="first-secret-text") as server:
        (study := tmp_path / "study.toml").write_text(f'url = "{server.url("a.svs")}"\n{text}')
        printed = tilestream("study", study, "--dry-run").err
        assert "a.svs" in printed and "secret" not in printed
        assert len(ts.study(study).executed) == 1
        server.signature = "second-secret-text"
        assert ts.study(study, set=f"url={server.url('a.svs')}").executed == []


def test_only_steps_that_are_out_of_date_run(study, synthetic):
    folder, everything = study.parent, ["embed size=64", "embed size=128", "select-tumour", "report"]
    assert ran(study, "--dry-run") == everything
    assert not (folder / "made").exists()
    assert ran(study) == everything
    assert ts.open_run(folder / "made/run-128").info["settings"]["size"] == 128
    assert ran(study) == ran(study, "--dry-run") == []

    annotation = folder / "annotations/demo-1.geojson"
    annotation.touch()
    assert ran(study) == []
    shutil.copy(folder / "annotations/demo-2.geojson", annotation)
    assert ran(study, "--dry-run") == ran(study) == ["select-tumour", "report"]
    (folder / "made/tumour/report.html").unlink()
    assert ran(study) == ran(study, "--redo", "report") == ran(study, "--set", "report.title=A title") == ["report"]
    assert "<h1>A title</h1>" in (folder / "made/tumour/report.html").read_text()

    shutil.copy(synthetic.slides / "demo-3.svs", folder / "slides")
    assert ran(study) == everything
    assert len(ts.open_run(folder / "made/tumour").slides) == 3


@pytest.fixture
def filtered(tmp_path, synthetic):
    """A study of a finished run, in a folder with a space in its name."""
    shutil.copytree(synthetic.run.path, (folder := tmp_path / "my study") / "run")
    shutil.copy(synthetic.table, folder / "clinical.csv")
    (folder / "s.toml").write_text(
        f"""[filter_outlines]\nrun = "run"\ntable = "clinical.csv"\nannotations = '{synthetic.annotations}'\n"""
        '[report]\nrun = "run"\nmasks = 0\n'
    )
    return folder / "s.toml"


def test_a_failed_slide_is_tried_again_and_costs_no_other_work(study):
    (study.parent / "slides/bad.svs").write_bytes(b"not a slide")
    assert ran(study, status=1) == ["embed size=64", "embed size=128", "select-tumour", "report"]
    assert ran(study, "--dry-run") == []
    assert ran(study, status=1) == ["embed size=64", "embed size=128"]


def test_what_changes_no_result_redoes_nothing_and_what_does_is_noticed(filtered, monkeypatch):
    folder, both = filtered.parent, ["filter_outlines", "report"]
    next((folder / "run/slides").glob("*.zarr/coords/zarr.json")).unlink()
    assert ran(filtered, status=1) == both
    assert ran(filtered, "--set=filter_outlines.label=misspelt", status=2) == both[:1]
    copy = shutil.copytree(folder, folder.with_name("copy"), copy_function=shutil.copy)
    assert ran(filtered, status=1) == ran((copy / "s.toml").rename(copy / "t.toml"), status=1) == []

    with (folder / "run/filter/slides.csv").open("a") as table:
        table.write("\n")
    assert ran(filtered, "--dry-run") == ["report"]
    (folder / "run/filter/slides.csv").unlink()
    assert ran(filtered, "--dry-run") == both
    shutil.copytree(copy / "run/filter", copy / "run/made-by-hand")
    assert ran(copy / "t.toml", "--dry-run") == ["report"]

    monkeypatch.setenv("HOME", str(folder))
    assert f"--out={folder}/r.html" in tilestream("study", filtered, "--dry-run", "--set=report.out=~/r.html").err


def test_a_copied_study_checks_its_slides_and_redoes_nothing_else(study, tmp_path_factory):
    ran(study)
    copy = shutil.copytree(study.parent, tmp_path_factory.mktemp("elsewhere") / "copy", copy_function=shutil.copy)
    shutil.rmtree(study.parent / "slides")
    assert ran(copy / study.name) == ["embed size=64", "embed size=128"]
    assert ran(copy / study.name) == []


def test_python_gets_each_steps_output_and_errors_that_name_keywords(study):
    result = ts.study(study, set="size=[64]")
    assert result.executed == ["embed size=64", "select-tumour", "report"]
    assert len(ts.open_run(result.outputs["select-tumour"]).slides) == 2
    assert ts.study(study, set="size=[64]").executed == []
    with pytest.raises(ts.InputError, match="`redo` finds no step 'raport'; did you mean 'report'"):
        ts.study(study, redo="raport")


def test_a_model_given_by_its_run_counts_as_an_input(tmp_path, monkeypatch):
    (tmp_path / "s.toml").write_text('[classify]\nruns = "other"\nmodel = "run"\n')
    for folder in ("other", "run/classify"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "run/run.json").write_text('{"format": 1}')
    monkeypatch.setattr("tilestream.studies.job._execute", lambda *_: False)
    assert (ran(tmp_path / "s.toml"), ran(tmp_path / "s.toml")) == (["classify"], [])
    (tmp_path / "run/classify/model").write_text("another")
    assert ran(tmp_path / "s.toml") == ["classify"]


PRETRAIN = """[pretrain]
slides = "slides"
out = "my encoder"
annotations = "annotations"
arch = "test_resnet"
size = 32
mpp = 2
batch = 8
slides-per-batch = 2
steps = 2
device = "cpu"
"""


def test_a_finished_encoder_stays_until_its_tiles_change(study):
    pytest.importorskip("nvidia.dali")
    study.write_text(PRETRAIN)
    assert ran(study) == ["pretrain"]
    outline = study.parent / "annotations/demo-1.geojson"
    before = outline.read_bytes()
    shutil.copy(outline.with_stem("demo-2"), outline)
    assert "trained on other tiles" in tilestream("study", study).err
    outline.write_bytes(before)
    (study.parent / "my encoder/training.safetensors").unlink()
    assert ran(study) == []


def test_redo_trains_again_and_embeds_with_the_new_encoder(study):
    pytest.importorskip("nvidia.dali")
    study.write_text(PRETRAIN + '[embed]\nslides = "slides"\nout = "run"\nencoder = "my encoder"\nworkers = 0\n')
    weights = study.parent / "my encoder/model.safetensors"
    assert ran(study) == ["pretrain", "embed"]
    before, digests = weights.read_bytes(), ts.open_run(study.parent / "run").slide_digests()
    assert ran(study, "--redo=pretrain", "--dry-run") == ["pretrain", "embed"]
    assert weights.read_bytes() == before

    assert ran(study, "--redo=pretrain", "--set=pretrain.seed=1") == ["pretrain", "embed"]
    assert weights.read_bytes() != before
    assert (study.parent / "my encoder/earlier-1/model.safetensors").read_bytes() == before
    assert not digests.items() & ts.open_run(study.parent / "run").slide_digests().items()
    assert ran(study, "--set=pretrain.seed=1") == []


ENCODER = """
from torch import nn
from encoder_parts.pooling import POOL

def make():
    return nn.Sequential(POOL(2), nn.Flatten()), {"mean": (0.5,) * 3, "std": (0.5,) * 3}
"""


def test_an_edit_of_the_encoders_code_is_noticed_and_redo_embeds_again(study, monkeypatch):
    folder = study.parent
    (folder / "mine.py").write_text(ENCODER)
    (folder / "encoder_parts").mkdir()
    (folder / "encoder_parts/pooling.py").write_text("from torch.nn import AdaptiveAvgPool2d as POOL\n")
    study.write_text('[embed]\nslides = "slides"\nout = "run"\nencoder = "mine.py:make"\nmpp = 2\nworkers = 0\n')
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert (ran(study), ran(study)) == (["embed"], [])
    before = ts.open_run(folder / "run").features("demo-1")

    (folder / "unrelated.py").write_text("")
    assert ran(study, "--dry-run") == []
    with (folder / "encoder_parts/pooling.py").open("a") as file:
        file.write("# A comment.\n")
    assert (ran(study), ran(study)) == (["embed"], [])

    (folder / "mine.py").write_text(ENCODER.replace("nn.Flatten()", "nn.Flatten(), nn.Softmax(1)"))
    assert ran(study, status=2) == ["embed"]
    np.testing.assert_array_equal(ts.open_run(folder / "run").features("demo-1"), before)
    assert (ran(study, "--redo=embed"), ran(study)) == (["embed"], [])
    expected = softmax(before.astype(np.float32), axis=1)
    np.testing.assert_allclose(ts.open_run(folder / "run").features("demo-1"), expected, atol=2e-3)


@pytest.mark.parametrize(("command", "flag"), [("embed", "--redo"), ("tile", "--redo"), ("translate", "--restart")])
def test_redo_reaches_every_command_that_resumes(study, command, flag):
    keys = 'run = "slides"' if command == "translate" else 'slides = "slides"\nout = "run"'
    study.write_text(f"[{command}]\n{keys}\n" + 'encoder = "resnet50"' * (command == "embed"))
    assert f" {flag} " in tilestream("study", study, "--dry-run", "--redo", command).err
    assert f" {flag} " not in tilestream("study", study, "--dry-run").err


def test_two_ranks_finish_though_a_slide_failed(study, capfd):
    pytest.importorskip("nvidia.dali")
    (study.parent / "slides/bad.svs").write_bytes(b"not a slide")
    study.write_text(PRETRAIN + "ranks = 2")
    assert (ran(study, status=1), ran(study, status=1)) == (["pretrain"], [])
    assert read_facts(study.parent / "my encoder/training.safetensors", "training")["settings"]["ranks"] == 2
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "annotations =",
            "anotations =",
            "[select-tumour] has the unknown key 'anotations'; did you mean 'annotations'?",
        ),
        ("[report]", "[raport]", "did you mean 'report'?"),
        ('out = "made"', 'uot = "made"', "no value 'out'; did you mean 'uot'?"),
        ('out = "made"', 'out = "made"\nepochs = 3', "no step uses 'epochs'"),
        ('out = "made"', 'out = "{out}/x"', "made from itself"),
        ('out = "made"', 'out = "ma{de"', "an unmatched brace"),
        ('out = "made"', "out = made", "line 3"),
        ("[report]", "[report]\nmasks = -1", "[report]: --masks must be 0 or more"),
        ("[report]", '[report]\nmasks = "many"', "--masks must be a whole number, not 'many'"),
        ("[report]", "[report.page]", "unknown key 'page'"),
        ("[report]", "[[report]]", "[[report]] is not a step"),
        ("mpp = 2", 'icc = "false"', "icc must be true or false"),
        ('each = "size"', "", "size takes one value, not 2"),
        ("/run-{size}", "/run", "an earlier step writes made/run too"),
        ('"annotations"', '"outlines"', "outlines does not exist"),
        ('run = "{out}/tumour"', "", "[report]: run is missing"),
    ],
)
def test_a_mistake_anywhere_is_refused_before_any_step_runs(study, old, new, message):
    study.write_text(STUDY.replace(old, new))
    result = tilestream("study", study)
    assert result.status == 2
    assert message in result.err
    assert not (study.parent / "made").exists()


def test_lists_repeat_a_step_or_fill_one_key(tmp_path):
    (tmp_path / "s.toml").write_text(
        'n = [1, "random"]\nsplit = [0, 1]\nnone = []\nrun = "r-{n}"\n'
        '[classify]\neach = ["n"]\nruns = "{run}/{split}"\nlabel = "{{n}} $HOME"\nfolds = "3"\nsubtyping = false\n'
        '[classify-never]\neach = "none"\nruns = "{none}"'
    )
    steps = read_steps(tmp_path / "s.toml", STEP_JOBS)
    assert [step.keywords["runs"] for step in steps] == [["r-1/0", "r-1/1"], ["r-random/0", "r-random/1"]]
    assert steps[0].keywords == {"runs": ["r-1/0", "r-1/1"], "label": "{n} $HOME", "folds": 3}


@pytest.mark.parametrize(
    ("paper", "changes", "steps"),
    [
        ("zhu-2022", [], 20),
        ("zhu-2022", ['sweep=[1, 16, 32, "random"]'], 20 + 4 * 11),
        ("adachi-2024", [], 8),
        ("adachi-2024", ["external=tcga", "counts=clinical.csv"], 11),
    ],
)
def test_the_papers_files_pass_every_check(study, paper, changes, steps):
    (study.parent / "clinical.csv").touch()
    shutil.copytree(study.parent, study.parent / "tcga")
    assert tilestream("study", study, "--new", paper).status == 2
    assert tilestream("study", file := study.with_name("paper.toml"), "--new", paper).status == 0
    assert len(ran(file, "--dry-run", *(f"--set={change}" for change in changes))) == steps
