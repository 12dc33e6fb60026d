from pathlib import Path

from tests.support.command import tilestream
from tilestream.demo import job
from tilestream.studies.file import read_steps
from tilestream.studies.settings import STEP_JOBS


def test_the_flags_reach_the_study(monkeypatch, tiny_weights):
    monkeypatch.chdir(tiny_weights.parent)
    options = {"encoder": "test_resnet", "weights": Path(tiny_weights.name), "no_compile": True, "device": "cpu"}
    study = Path(job.__file__).with_name("demo-study.toml")
    first, *rest = read_steps(study, STEP_JOBS, job.study_changes(options))
    assert first.keywords["encoder"] == ["test_resnet"]
    assert first.keywords["weights"] == [str(tiny_weights)]
    assert first.keywords["no_compile"] is True
    assert {step.keywords["device"] for step in rest if "device" in step.keywords} == {"cpu"}


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "holds other files" in tilestream("demo", tmp_path).err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
