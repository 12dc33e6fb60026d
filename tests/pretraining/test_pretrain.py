"""`pretrain` as users run it, and `embed` on what it leaves."""

import csv
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.spatial.distance import pdist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.transforms import Normalize

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import collect
from tests.support.hangs import HungFiles
from tests.support.ranks import on_two_ranks
from tilestream.cohorts.slide_list import SlideSource
from tilestream.core import hung_calls
from tilestream.core.tensor_files import read_facts, write_tensors
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.encoders.tile_encoder import load_encoder
from tilestream.pretraining.folder import lock_folder, set_aside
from tilestream.pretraining.method import mean_cosine
from tilestream.pretraining.moco import MoCo
from tilestream.pretraining.monitor import CollapseDetector, MetricsLogger
from tilestream.pretraining.training_set import training_set
from tilestream.runs.results.writer import write_result
from tilestream.stream import hung_slides, random_access
from tilestream.tiling.regions.tile_lists import ROW, TileScores, write_tile_scores
from tilestream.training import loop

pytest.importorskip("nvidia.dali")

ROOT = Path(__file__).parents[2]
SMALL = ["--arch", "test_resnet", "--size", 32, "--mpp", 2, "--batch", 8, "--slides-per-batch", 2, "--device", "cpu"]


def pretrain(slides, out, *flags):
    return tilestream("pretrain", *slides, "--out", out, *SMALL, *flags)


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def losses(out):
    return [(int(row["step"]), float(row["loss"])) for row in rows(out / "metrics.csv")]


def described(out):
    return json.loads((out / "encoder.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory, six_slides):
    folder = tmp_path_factory.mktemp("trained")
    Image.fromarray(generate_tissue(300, 300, stains=[(0.5, 0.8, 0.3), (0.2, 0.9, 0.4)])).save(folder / "target.png")
    result = pretrain(six_slides, folder / "out", "--epochs", 2, "--stain-target", folder / "target.png")
    assert result.status == 0, result.err
    return folder, result


def test_an_epoch_has_one_step_for_each_slide_and_every_metric_is_shown(trained):
    folder, result = trained
    assert [(row["step"], row["slides"]) for row in rows(folder / "out/metrics.csv")] == [
        (str(n), "2") for n in range(1, 13)
    ]
    assert all(word in result.err for word in ("loss", "accuracy", "tiles/s", "waiting", "batch effect"))
    board = EventAccumulator(str(folder / "out/tensorboard")).Reload()
    assert {"loss", "accuracy", "tiles_per_second", "waiting_fraction", "batch_effect"} <= set(board.Tags()["scalars"])
    assert board.Scalars("loss")[-1].value == pytest.approx(
        np.mean([loss for _, loss in losses(folder / "out")[1:]]), rel=0.2
    )


def test_embed_gives_timms_pooled_features_of_tiles_prepared_as_in_training(
    torch_device, trained, six_slides, tmp_path
):
    folder, _ = trained
    moved = shutil.copy(folder / "out/model.safetensors", tmp_path)
    model = timm.create_model("test_resnet", num_classes=0, checkpoint_path=moved).eval()
    images, coords, _ = collect(
        six_slides[0], size=32, mpp=2, overlap=0.25, stain="vahadane", stain_target=folder / "target.png"
    )
    for encoder in (folder / "out", moved):
        assert (
            tilestream(
                "embed", six_slides[0], "--out", tmp_path / "run", "--encoder", encoder, "--device", torch_device
            ).status
            == 0
        )
    run = ts.open_run(tmp_path / "run")
    np.testing.assert_array_equal(run.coords("a"), coords)
    with torch.no_grad():
        np.testing.assert_allclose(run.features("a"), model(torch.tensor(images).permute(0, 3, 1, 2) / 255), 0.02, 0.02)
    assert run.info["encoder"]["pretrained_on"]["slides"] == list("abcdef")
    loaded = load_encoder(folder / "out", device="cpu")
    features = torch.cat([loaded(batch.images) for batch in loaded.stream(six_slides[0])])
    np.testing.assert_allclose(run.features("a"), features, 0.02, 0.02)


def test_a_checkpoint_loads_whole_or_not_at_all(trained, six_slides, tmp_path):
    file, copy = trained[0] / "out/model.safetensors", tmp_path / "model.safetensors"
    weights, facts = load_file(file), {"encoder": read_facts(file, "encoder")}
    for spoil, named in [
        (lambda: write_tensors(copy, {f"module.{name}": value for name, value in weights.items()}, facts), "Missing"),
        (lambda: write_tensors(copy, dict(list(weights.items())[:-1]), facts), "does not fit"),
        (lambda: write_tensors(copy, weights, facts | {"format": 2}), "upgrade tilestream"),
        (lambda: copy.write_bytes(file.read_bytes()[:-100]), "cannot read the checkpoint"),
        (copy.unlink, "there is no checkpoint"),
    ]:
        spoil()
        result = tilestream("embed", six_slides[0], "--out", tmp_path / "run", "--encoder", tmp_path)
        assert result.status == 2 and named in result.err


def interrupt(monkeypatch, at, how):
    def add(self, step, metrics, original=MetricsLogger.add):
        original(self, step, metrics)
        if step == at:
            how()

    monkeypatch.setattr(MetricsLogger, "add", add)


@pytest.mark.parametrize(
    "flags", [["--jitter", "--arch", "test_efficientnet"], ["--slides-per-batch", "Random", "--queue", 20, "--pool", 3]]
)
def test_a_job_that_is_stopped_then_killed_resumes_to_the_same_losses_and_weights(
    six_slides, tmp_path, monkeypatch, flags
):
    flags = [*flags, "--steps", 9]
    assert pretrain(six_slides, tmp_path / "whole", *flags).status == 0
    with monkeypatch.context() as patch:
        interrupt(patch, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert pretrain(six_slides, tmp_path / "parts", *flags).status == 143
    assert described(tmp_path / "parts")["step"] == 4
    with monkeypatch.context() as patch:
        interrupt(patch, 7, lambda: sys.exit(137))
        assert pretrain(six_slides, tmp_path / "parts", *flags).status == 137
    for _ in range(2):
        assert pretrain(six_slides[::-1], tmp_path / "parts", *flags).status == 0
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("parts", "whole")), rtol=0, atol=0
    )


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(six_slides, tmp_path):
    result = pretrain(six_slides, tmp_path, "--steps", 30, "--learning-rate", 1e12, "--checkpoint-minutes", 0)
    assert result.status == 2 and "lower --learning-rate" in result.err
    assert 0 < described(tmp_path)["step"] < 30
    assert all(value.isfinite().all() for value in load_file(tmp_path / "training.safetensors").values())


def test_a_lower_rate_goes_on_from_the_checkpoint(six_slides, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt(patch, 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
        pretrain(six_slides, tmp_path, "--steps", 6)
    assert pretrain(six_slides, tmp_path, "--steps", 6, "--learning-rate", 0.003).status == 0
    assert float(rows(tmp_path / "metrics.csv")[3]["learning_rate"]) == pytest.approx(0.0015)


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_outage_of_the_storage_is_waited_out_or_ends_with_a_checkpoint(
    six_slides, tmp_path, monkeypatch, comes_back
):
    here, away, out = shutil.copytree(six_slides[0].parent, tmp_path / "here"), tmp_path / "away", tmp_path / "out"
    monkeypatch.setattr(random_access, "_MOST_STEPS_A_CHUNK", 1)
    clock = SimpleNamespace(sleep=lambda _: comes_back and away.rename(here), perf_counter=time.perf_counter)
    monkeypatch.setattr("tilestream.pretraining.job.time", clock)
    interrupt(monkeypatch, 2, lambda: here.rename(away))
    result = pretrain([here], out, "--steps", 40, "--precision", "bfloat16")
    assert described(out)["step"] == len(losses(out)) > 2
    assert (described(out)["step"] == 40) == comes_back == ("is saved" not in result.err)
    if comes_back:
        before = [(out / name).read_bytes() for name in ("slides.csv", "encoder.json")]
        assert pretrain([here], out, "--steps", 40).status == result.status
        assert [(out / name).read_bytes() for name in ("slides.csv", "encoder.json")] == before


@pytest.fixture
def hanging(six_slides, tmp_path, monkeypatch):
    """Three slides, and the means to make their reads hang."""
    monkeypatch.setattr(random_access, "_MOST_STEPS_A_CHUNK", 1)
    monkeypatch.setattr(hung_calls, "HUNG_SECONDS", 0.4)
    with HungFiles() as files:
        yield [shutil.copy(path, tmp_path) for path in six_slides[:3]], files


def test_if_every_slide_hangs_the_job_saves_and_ends_and_can_be_resumed(hanging, tmp_path, monkeypatch):
    (slides, files), out = hanging, tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(hung_slides, "_LONGEST_WAIT", 1)
        interrupt(patch, 1, lambda: files.hang(*slides))
        result = pretrain(slides, out, "--steps", 20)
    assert result.status == 2 and "error: reads hang on 3 of 3 slides, such as a, and the rest" in result.err
    assert f"step {described(out)['step']} is saved" in result.err and described(out)["step"] == len(losses(out))
    assert [row["reason"] for row in rows(out / "slides.csv")] == [hung_slides.HUNG] * 3
    files.restore(*slides)
    assert pretrain(slides, out, "--steps", 20).status == 0
    assert [row["status"] for row in rows(out / "slides.csv")] == ["done"] * 3


def test_a_slide_that_joins_after_its_planning_hung_is_listed_as_seen(hanging, tmp_path, monkeypatch):
    (slides, _), out, unblocked, opened = hanging, tmp_path / "out", threading.Event(), SlideSource.open

    def hang(source, *arguments):
        assert source.id != "b" or unblocked.wait()
        return opened(source, *arguments)

    def let_it_be_planned():
        unblocked.set()
        while len(list((tmp_path / "plans").glob("*.plan"))) < 3:
            time.sleep(0.05)

    monkeypatch.setattr(SlideSource, "open", hang)
    interrupt(monkeypatch, 1, let_it_be_planned)
    first, again = (pretrain(slides, out, "--epochs", 8, "--plan-cache", tmp_path / "plans") for _ in range(2))
    assert (
        (first.status, again.status) == (0, 0) and "b: reading it hangs" in first.err and "b: it answers" in first.err
    )
    assert (described(out)["step"], described(out)["seen"]["slides"]) == (24, ["a", "b", "c"])


def test_a_slide_that_hangs_is_not_taken_for_no_copy_of_a_test_slide(hanging, tmp_path, monkeypatch):
    (slides, _), unblocked = hanging, threading.Event()
    (tmp_path / "splits_0.csv").write_text(",train,val,test\n0,a,,c\n1,b,,\n")
    monkeypatch.setattr(
        SlideSource,
        "open",
        lambda source, *_, opened=SlideSource.open: (source.id != "c" or unblocked.wait()) and opened(source),
    )
    result = pretrain(slides, tmp_path / "out", "--splits", tmp_path / "splits_0.csv")
    unblocked.set()
    assert result.status == 2 and "reading c hangs, so copies of held-out slides cannot be found" in result.err


# Batches that were read before the hang take the job to an evaluation, which reads tiles of its own.
HANGS_BEFORE_AN_EVALUATION = """
import os, signal, sys, threading
from tests.support.hangs import HungFiles
from tilestream.cli import main
from tilestream.core import process
from tilestream.pretraining import job, monitor
from tilestream.stream import random_access
from tilestream.training import loop

def evaluate(*arguments, original=monitor.FeatureEvaluator.evaluate):
    HungFiles().hang(sys.argv[2])
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
    return original(*arguments)

monitor.FeatureEvaluator.evaluate, job._EVALUATION_STEPS = evaluate, 2
loop._TIMEOUT_AFTER_SIGNAL, process._SECONDS_TO_EXIT, random_access._MOST_STEPS_A_CHUNK = 0.5, 1000, 1
main.run()
"""


def test_a_read_that_hangs_does_not_keep_sigterm_from_saving(six_slides, tmp_path):
    slides, out = [shutil.copy(path, tmp_path) for path in six_slides[:2]], tmp_path / "out"
    arguments = ["-c", HANGS_BEFORE_AN_EVALUATION, "pretrain", *slides, "--out", out, *SMALL, "--steps", 10**6]
    job = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200, cwd=ROOT)
    assert job.returncode == 143, job.stderr
    assert described(out)["step"] == len(losses(out)) == 3


def test_sigterm_saves_a_job_that_is_waiting_for_a_batch(hanging, tmp_path, monkeypatch):
    (slides, files), check = hanging, loop._check_timeout
    monkeypatch.setattr(hung_calls, "HUNG_SECONDS", 30)
    monkeypatch.setattr(loop, "_TIMEOUT_AFTER_SIGNAL", 0)

    def hang():
        files.hang(*slides)
        monkeypatch.setattr(loop, "_check_timeout", lambda *given: (signal.raise_signal(signal.SIGTERM), check(*given)))

    interrupt(monkeypatch, 1, hang)
    assert pretrain(slides, tmp_path / "out", "--steps", 10**6).status == 143
    assert described(tmp_path / "out")["step"] == len(losses(tmp_path / "out"))


@pytest.mark.filterwarnings("ignore:.*slides that the cohort lacks")
def test_a_slide_listed_twice_keeps_its_patient(six_slides, tmp_path):
    (tmp_path / "list.csv").write_text(f"path,patient_id\n{six_slides[0]},P1\n{six_slides[5]},P1\n")
    (tmp_path / "splits_0.csv").write_text(",train,val,test\n0,a,c,f\n1,b,,\n")
    result = pretrain([*six_slides, tmp_path / "list.csv"], tmp_path / "out", "--splits", tmp_path / "splits_0.csv")
    assert result.status == 2 and "patients on two sides" in result.err


def test_listed_only_leaves_out_slides_that_the_split_did_not_use(six_slides, tmp_path):
    rows = [f"{name},p{number // 2},{'fixed' if number % 2 else 'frozen'}" for number, name in enumerate("abcdef")]
    (tmp_path / "table.csv").write_text("\n".join(["slide_id,patient_id,preparation", *rows]))
    flags = "--folds", 3, "--validation", 0, "--where", "preparation=frozen"
    tilestream("split", tmp_path / "table.csv", "--out", tmp_path / "splits.json", *flags)
    used = ts.load_splits(tmp_path / "splits.json")[0].slides["train"]
    everything, listed = (training_set(six_slides, tmp_path / "splits.json", 0, only).slides for only in (False, True))
    assert (len(everything), len(used), [slide.id for slide in listed]) == (4, 2, used)


def test_only_training_patients_are_seen(six_slides, tmp_path):
    (tmp_path / "table.csv").write_text("slide_id,patient_id\na,p1\nb,p1\nc,p2\nd,p3\ne,p4\ncopy,p1\n")
    stored = {
        "patients": {"train": ["p1", "p2"], "val": ["p3"], "test": ["p4"]},
        "slides": {"train": ["a", "b", "c"], "val": ["d"], "test": ["e"]},
    }
    patient_of = {row["slide_id"]: row["patient_id"] for row in rows(tmp_path / "table.csv")}
    (tmp_path / "splits.json").write_text(
        json.dumps({"splits_format": 1, "splits": [stored], "patient_of": patient_of})
    )
    slides = [*six_slides, shutil.copy(six_slides[4], tmp_path / "copy.svs")]
    assert pretrain(slides, tmp_path / "out", "--steps", 1, "--splits", tmp_path / "splits.json").status == 0
    assert described(tmp_path / "out")["seen"] == {"slides": ["a", "b", "c"], "patients": ["p1", "p2"]}
    assert {
        row["slide_id"]: row["reason"] for row in rows(tmp_path / "out/slides.csv") if row["status"] == "left out"
    } == {
        "d": "from a validation patient",
        "e": "from a test patient",
        "f": "not in the split",
        "copy": "a copy of a held-out slide",
    }


def test_patients_come_from_the_slide_table_or_barcodes(six_slides, tmp_path):
    tcga = shutil.copy(six_slides[2], tmp_path / "TCGA-AB-1234-01Z-00-DX1.svs")
    (tmp_path / "list.csv").write_text(f"path,Patient ID\n{six_slides[0]},007\n{six_slides[1]},007\n{tcga},\n")
    assert pretrain([tmp_path / "list.csv"], tmp_path / "out", "--steps", 1, "--arch", "test_vit").status == 0
    assert described(tmp_path / "out")["seen"]["patients"] == ["007", "TCGA-AB-1234"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--slides-per-batch", 8], "--slides-per-batch is 8, but only 6 slides"),
        (["--slides-per-batch", "some"], "a count or random"),
        (["--arch", "inceptionv4"], "use inception_v4"),
        (["--arch", "inception_v4"], "cannot take 32 px tiles"),
        (["--epochs", 1, "--steps", 1], "give one"),
        (["--split", 1], "give --splits too"),
        (["--slides-per-batch", "random", "--queue", 4], "--queue 4"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(six_slides, tmp_path, flags, named):
    result = pretrain(six_slides, tmp_path / "out", *flags)
    assert (result.status, named in result.err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_folder_in_other_use_is_left_alone(trained, six_slides, tmp_path):
    out, same = trained[0] / "out", ["--epochs", 2, "--stain-target", trained[0] / "target.png"]
    assert "--batch 8 (now 16)" in pretrain(six_slides, out, *same, "--batch", 16).err
    assert "other slides (6, now 5, such as f)" in pretrain(six_slides[:5], out, *same).err
    with lock_folder(out), ThreadPoolExecutor(1) as other_job, pytest.raises(ts.InputError, match="another job is"):
        other_job.submit(set_aside, out).result()
    (tmp_path / "slides.csv").write_text("mine")
    assert "has its own slides.csv" in pretrain(six_slides, tmp_path).err


def test_a_gpu_job_learns_and_resumes_on_the_cpu(torch_device, six_slides, tmp_path, monkeypatch):
    flags = ["--steps", 62, "--batch", 32, "--key-momentum", 0.9]
    with monkeypatch.context() as patch:
        interrupt(patch, 59, lambda: os.kill(os.getpid(), signal.SIGINT))
        assert pretrain(six_slides, tmp_path, *flags, "--device", torch_device).status == 130
    assert pretrain(six_slides, tmp_path, *flags).status == 0
    values = [loss for _, loss in losses(tmp_path)]
    assert len(values) == 62 and np.mean(values[-10:]) < values[0] - 0.3


def torchrun(slides, out, *flags):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = ["-m", "tilestream", "pretrain", *slides, "--out", out, *SMALL, *flags]
    return subprocess.Popen([*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True)


def test_two_ranks_on_uneven_slides_stop_on_sigterm_and_resume_to_the_same_losses(six_slides, tmp_path, tissue):
    slides = [*six_slides[:2], write_slide(tmp_path / "small.svs", tissue[:70, :130], 1.0)]
    flags = ["--epochs", 40, "--slides-per-batch", "random", "--queue", 40]
    assert on_two_ranks("pretrain", *slides, "--out", tmp_path / "whole", *SMALL, *flags).succeeded
    assert len(losses(tmp_path / "whole")) == 40 * 3 // 2
    assert load_file(tmp_path / "whole/training.safetensors")["model.queued"] == 60 * 2 * 8

    job, table = torchrun(slides, tmp_path / "parts", *flags), tmp_path / "parts/metrics.csv"
    while job.poll() is None and not (table.exists() and len(rows(table)) > 2):
        time.sleep(0.01)
    job.terminate()
    job.communicate(timeout=60)
    assert 2 < described(tmp_path / "parts")["step"] < 60
    assert on_two_ranks("pretrain", *slides, "--out", tmp_path / "parts", *SMALL, *flags).succeeded
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    assert "2 ranks (now 1)" in pretrain(slides, tmp_path / "parts", *flags).err
    assert tilestream("embed", slides[0], "--out", tmp_path / "run", "--encoder", tmp_path / "parts").status == 0


LOSE_THE_SECOND_SLIDE = """
import os, sys
from tests.support.hangs import HungFiles
from tilestream.core import hung_calls
from tilestream.pretraining.job import _ViewLoader
from tilestream.stream import random_access

def metrics(self, step, original=_ViewLoader.metrics):
    hung_calls.HUNG_SECONDS = 1  # Not before the first step, which may have to compile.
    if (step, os.environ["RANK"]) == (1, "0"):
        {lose}(sys.argv[3])
    return original(self, step)

_ViewLoader.metrics, random_access._MOST_STEPS_A_CHUNK = metrics, 1
"""


@pytest.mark.parametrize(
    ("lose", "message"), [("os.unlink", "b: cannot read the file"), ("HungFiles().hang", "b: reading it hangs")]
)
def test_a_slide_that_vanishes_or_hangs_under_two_ranks_stops_neither(six_slides, tmp_path, lose, message):
    slides, out = [shutil.copy(path, tmp_path) for path in six_slides[:3]], tmp_path / "out"
    prepare = LOSE_THE_SECOND_SLIDE.format(lose=lose)
    assert message in on_two_ranks("pretrain", *slides, "--out", out, *SMALL, "--steps", 20, prepare=prepare).err
    assert [row["status"] for row in rows(out / "slides.csv")] == ["done", "failed", "done"]
    assert described(out)["step"] == 20


def test_a_tag_starts_from_those_weights_with_their_normalisation(six_slides, tmp_path):
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded ({type(error).__name__})")
    flags = "--arch", "resnet18.a1_in1k", "--steps", 1, "--learning-rate", 1e-9, "--stain", "none"
    for _ in range(2):  # the second call writes the encoder again from the stored state
        assert pretrain(six_slides[:2], tmp_path / "out", *flags).status == 0
    weights = load_file(tmp_path / "out/model.safetensors")
    for name, pretrained in model.named_parameters():
        torch.testing.assert_close(weights[name], pretrained.detach())

    model.load_state_dict(weights)
    images = torch.tensor(collect(six_slides[0], size=32, mpp=2, overlap=0.25)[0]).permute(0, 3, 1, 2)
    normalisation = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    run = ts.embed(six_slides[:1], tmp_path / "run", tmp_path / "out", device="cpu", workers=0)
    with torch.no_grad():
        expected = model(Normalize(**normalisation)(images / 255))
        in_training = MoCo(model, 512, 0.07, 0.999, normalisation=normalisation).query.features(images)
    np.testing.assert_allclose(run.features("a"), expected, 0.02, 0.02)
    np.testing.assert_allclose(in_training, expected, 0.001, 0.001)


@pytest.mark.parametrize(("arch", "rate", "decay"), [("test_vit", 3, 1e-4), ("test_resnet", 0.1, 0.9)])
def test_a_collapsed_model_is_a_failure(six_slides, tmp_path, arch, rate, decay):
    flags = "--arch", arch, "--steps", 60, "--learning-rate", rate, "--weight-decay", decay, "--stain", "none"
    for _ in range(2):
        result = pretrain(six_slides[:2], tmp_path / "out", *flags)
        assert (result.status, "collapsed" in result.err) == (2, True)
    assert np.mean([loss for _, loss in losses(tmp_path / "out")[-10:]]) > 0.95 * np.log(8)
    result = tilestream("embed", six_slides[0], "--out", tmp_path / "run", "--encoder", tmp_path / "out")
    assert (result.status, "collapsed in training" in result.err) == (2, True)


def test_a_short_job_of_a_deep_model_is_not_a_collapse_and_its_encoder_tells_tiles_apart(six_slides, tmp_path):
    settings = {"arch": "inception_v4", "size": 75, "mpp": 2, "batch": 4, "slides_per_batch": 2, "stain": "none"}
    result = ts.pretrain(six_slides[:2], tmp_path, steps=10, device="cpu", **settings)
    encoder = load_encoder(result, device="cpu")
    features = encoder(next(iter(encoder.stream(six_slides[2], batch_size=8))).images)
    assert pdist(features, "cosine").mean() > 0.01


@pytest.mark.parametrize(("first_cosine", "collapsed_at"), [(0.9995, 500), (0.5, 11)])
def test_similar_projections_are_no_collapse_in_a_model_that_has_just_started_there(first_cosine, collapsed_at):
    detector, cosines = CollapseDetector(), [first_cosine] + [0.9995] * 499
    verdicts = [detector.update(step, {"cosine": cosine}) for step, cosine in enumerate(cosines, 1)]
    assert verdicts.index(True) + 1 == collapsed_at


def test_pretrain_from_python_and_again_after_setting_the_job_aside(six_slides, tmp_path):
    table = pd.DataFrame({"path": list(map(str, six_slides[:2])), "patient_id": ["p", "q"]})
    settings = {"arch": "test_vit", "size": 32, "mpp": 2, "batch": 4, "slides_per_batch": 2, "device": "cpu"}
    assert set_aside(tmp_path) is None
    result = ts.pretrain(table, str(tmp_path), steps=2, **settings)
    assert (result.steps, result.metrics["step"].tolist()) == (2, [1, 2])
    assert described(tmp_path)["seen"]["patients"] == ["p", "q"]
    run = ts.embed(six_slides[0], tmp_path / "run", result, device="cpu", workers=0)
    assert run.encoder["name"] == "test_vit from pretrain"
    images = torch.from_numpy(collect(six_slides[0], size=64, mpp=2)[0])
    unresized, resized = (load_encoder(result, input_size=size, device="cpu")(images) for size in (0, 64))
    torch.testing.assert_close(unresized, resized, atol=1e-4, rtol=1e-4)

    with pytest.raises(ts.InputError, match=r"made with `steps=2` \(now 3\)"):
        ts.pretrain(table, tmp_path, steps=3, **settings)
    assert set_aside(tmp_path) == tmp_path / "earlier-1"
    assert ts.pretrain(table, tmp_path, steps=3, **settings).steps == 3
    assert described(tmp_path / "earlier-1")["step"] == 2


def test_mean_cosine_is_that_of_all_pairs():
    rows = torch.rand(7, 5, generator=torch.Generator().manual_seed(0))
    assert mean_cosine(rows).item() == pytest.approx(1 - pdist(rows, "cosine").mean(), abs=1e-5)
    assert mean_cosine(0 * rows).item() == pytest.approx(1, abs=1e-5)


def as_version_0_3_0(out):
    """That version had another tissue detector, so its slides had other numbers of tiles."""
    state, weights = out / "training.safetensors", out / "model.safetensors"
    progress, encoder = read_facts(state, "training"), read_facts(weights, "encoder")
    del progress["detector"], progress["settings"]["segmenter"], progress["settings"]["min_focus"]
    for name in ("architecture", "earlier_steps", "job_id"):
        del progress[name]
    del progress["settings"]["method"], progress["settings"]["init"]
    encoder = {name: encoder[name] for name in ("arch", "step", "precision", "tiles", "stain_target", "seen")}
    write_tensors(state, load_file(state), {"training": progress | {"tile_counts": "other"}})
    write_tensors(weights, load_file(weights), {"encoder": encoder})
    (out / "training.json").unlink()
    (out / "config.json").unlink()


def test_a_job_of_version_0_3_0_resumes_and_keeps_checkpoints_that_timm_loads(six_slides, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt(patch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert pretrain(six_slides[:2], tmp_path, "--steps", 3).status == 143
    as_version_0_3_0(tmp_path)
    (tmp_path / "config.json").write_text("the user's own")
    assert pretrain(six_slides[:2], tmp_path, "--steps", 3, "--keep-every", 3).status == 0
    model = timm.create_model(f"local-dir:{tmp_path / 'checkpoints/step-0000003'}", pretrained=True)
    torch.testing.assert_close(dict(model.state_dict()), load_file(tmp_path / "model.safetensors"))
    assert (tmp_path / "config.json").read_text() == "the user's own"


@pytest.mark.parametrize(("is_old", "has_state"), [(True, True), (True, False), (False, False)])
def test_a_finished_job_is_kept_as_it_is(trained, six_slides, tmp_path, is_old, has_state):
    out = shutil.copytree(trained[0] / "out", tmp_path / "out")
    same = "--epochs", 2, "--stain-target", trained[0] / "target.png"
    if is_old:
        as_version_0_3_0(out)
    if not has_state:
        (out / "training.safetensors").unlink()
    before = {file: file.read_bytes() for file in out.glob("[a-z]*.*")}
    result = pretrain(six_slides, out, *same)
    assert result.status == 0 and "12 steps done" in result.out
    assert "--min-focus None (now 0.3)" in pretrain(six_slides, out, *same, "--min-focus", 0.3).err
    assert "--mpp 2.0 (now 4.0)" in pretrain(six_slides, out, *same, "--mpp", 4).err
    assert "other slides" in pretrain(six_slides[1:], out, *same).err
    assert pretrain(six_slides, out, *same, "--epochs", 3).status == 2
    if has_state or not is_old:
        assert "--seed 0 (now 1)" in pretrain(six_slides, out, *same, "--seed", 1).err
    assert {file: file.read_bytes() for file in out.glob("[a-z]*.*")} == before


@pytest.mark.parametrize("form", ["file", "callable"])
def test_the_segmenter_and_min_focus_choose_the_training_tiles(tmp_path, monkeypatch, form):
    pixels = generate_tissue(1024, 1024, 2.0)
    pixels[:, 512:] = cv2.GaussianBlur(pixels[:, 512:], (0, 0), 4)
    slide = write_slide(tmp_path / "a.svs", pixels, 2.0)
    file = tmp_path / "top.py"
    file.write_text("import numpy as np\ndef top(rgb, mpp):\n    return np.indices(rgb.shape[:2])[0] < len(rgb) // 2")
    segmenter = f"{file}:top" if form == "file" else runpy.run_path(str(file))["top"]
    drawn, sampled = [], ts.TileStream.sampled

    def recorded(stream):
        for batch in sampled(stream):
            drawn.extend(batch.coords.tolist())
            yield batch

    monkeypatch.setattr(ts.TileStream, "sampled", recorded)
    options = {"arch": "test_resnet", "size": 64, "mpp": 2, "batch": 8, "slides_per_batch": 1, "steps": 3}
    ts.pretrain(slide, tmp_path / "out", segmenter=segmenter, min_focus=0.3, device="cpu", **options)
    assert len(drawn) >= 24 and np.max(drawn) < 512


def test_the_checkpoint_lists_the_patients_of_its_filter(six_slides, tmp_path):
    run = ts.tile(six_slides[:2], tmp_path / "run", size=32, mpp=2, workers=0)
    rows = {name: np.array([(*xy, 1, True) for xy in run.coords(name)], ROW) for name in "ab"}
    with write_result(tmp_path / "filter", "filter") as draft:
        draft.facts["fitted_on"] = {"patients": ["other"], "slides": ["other-1"]}
    write_tile_scores(tmp_path / "filter", [TileScores(name, rows[name], 64, (1100, 900), False) for name in rows])
    assert pretrain(six_slides[:2], tmp_path / "out", "--steps", 1, "--keep", tmp_path / "filter").status == 0
    assert described(tmp_path / "out")["seen"] == {"slides": ["a", "b", "other-1"], "patients": ["a", "b", "other"]}
