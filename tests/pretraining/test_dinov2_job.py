"""`pretrain --method dinov2`, `--init`, and the series of checkpoints, as users run them."""

import json
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms import Normalize

import tilestream as ts
from tests.pretraining.test_pretrain import SMALL, described, interrupt, losses, rows
from tests.support import outlines
from tests.support.command import tilestream
from tests.support.files import collect
from tests.support.ranks import on_two_ranks
from tilestream.core.devices import CPU
from tilestream.core.threads import run_in_threads
from tilestream.encoders import catalogue
from tilestream.encoders.settings import EncoderSettings
from tilestream.encoders.sources import load_model
from tilestream.pretraining.dinov2 import DinoMethod
from tilestream.pretraining.evaluation.evaluator import CheckpointEvaluator
from tilestream.pretraining.evaluation.images import ImageSource
from tilestream.pretraining.folder import CheckpointManager, set_aside
from tilestream.pretraining.initial_weights import initial_model
from tilestream.pretraining.monitor import CollapseDetector
from tilestream.stream.samplers import Sampler
from tilestream.training import loop
from tilestream.training.ranks import Ranks

pytest.importorskip("nvidia.dali")

TILES = ["--size", 40, "--mpp", 2, "--batch", 4, "--device", "cpu"]
DINO = ["--method", "dinov2", "--crop", 32, "--local-crops", 1, "--prototypes", 32, "--head-width", 16]
VIT = ["--arch", "test_vit", "--registers", 2]
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 48}


def pretrain(slides, out, *flags):
    return tilestream("pretrain", *slides[:2], "--out", out, *TILES, *flags)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def randomised(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_transformers(folder, kind, **arguments):
    model = randomised(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **arguments)))
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=[0.6] * 3, image_std=[0.2] * 3).save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def images(six_slides):
    return torch.from_numpy(collect(six_slides[0], size=32, mpp=2)[0][:6])


@pytest.fixture(scope="module")
def labelled(six_slides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for number, tile in enumerate(collect(six_slides[2], size=32, mpp=2)[0][:24]):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(tile - (tile // 8 if number % 2 else 0)).save(folder / f"{number % 2}/{number}.png")
    return folder


@pytest.fixture(scope="module")
def flags(labelled):
    method = ["--targets", "centring", "--accumulate", 2, "--teacher-momentum", 0.5, "--learning-rate", 0.02]
    return [*DINO, *VIT, *method, "--steps", 7, "--keep-every", 3, "--evaluate", labelled]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, six_slides, flags):
    out = tmp_path_factory.mktemp("dinov2") / "out"
    result = pretrain(six_slides, out, *flags)
    assert result.status == 0, result.err
    return out


def test_the_teacher_is_the_encoder_for_embed_timm_and_transformers(trained, six_slides, images, tmp_path):
    kept = sorted((trained / "checkpoints").iterdir())
    assert [described(folder)["step"] for folder in kept] == [3, 6, 7]
    state = load_file(trained / "training.safetensors")
    for name, weight in weights_of(kept[-1]).items():
        assert torch.equal(weight, state[f"model.teacher.vit.backbone.{name}"])
    assert not torch.equal(*(weights_of(folder)["reg_token"] for folder in kept[:2]))

    model = timm.create_model(f"local-dir:{kept[0]}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.fromarray(tile.numpy())) for tile in images])
    with torch.no_grad():
        expected = model(pixels)
        torch.testing.assert_close(transformers.AutoModel.from_pretrained(kept[0])(pixels).pooler_output, expected)
    run = ts.embed(six_slides[0], tmp_path, kept[0], device="cpu", workers=0)
    np.testing.assert_allclose(run.features("a")[:6], expected, 0.01, 0.01)
    assert ts.load_encoder(kept[0], input_size=48, device="cpu")(images).shape == (6, 64)


def test_each_checkpoint_gets_the_scores_of_evaluate(trained, labelled, tmp_path):
    scores = rows(trained / "evaluation.csv")
    assert [row["step"] for row in scores] == ["0", "3", "6", "7"]
    encoder = trained / "checkpoints/step-0000003"
    assert tilestream("evaluate", labelled, "--encoder", encoder, "--out", tmp_path, "--device", "cpu").status == 0
    (expected,) = json.loads((tmp_path / "metrics.json").read_text())["encoders"]
    for name in ("linear", "knn"):
        assert float(scores[1][name]) == pytest.approx(expected[name])


def test_a_job_that_is_stopped_then_killed_resumes_to_the_same_results(
    trained, six_slides, flags, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        interrupt(patch, 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert pretrain(six_slides, tmp_path, *flags).status == 143
    with monkeypatch.context() as patch:
        interrupt(patch, 5, lambda: sys.exit(137))
        assert pretrain(six_slides, tmp_path, *flags).status == 137
    assert pretrain(six_slides, tmp_path, *flags, "--checkpoint-activations").status == 0
    assert losses(tmp_path) == losses(trained)
    assert rows(tmp_path / "evaluation.csv") == rows(trained / "evaluation.csv")
    for place in (".", "checkpoints/step-0000003"):
        torch.testing.assert_close(weights_of(tmp_path / place), weights_of(trained / place), rtol=0, atol=0)
    assert "--drop-path 0.3 (now 0.1)" in pretrain(six_slides, tmp_path, *flags, "--drop-path", 0.1).err
    assert "made with --method dinov2 (now moco);" in pretrain(six_slides, tmp_path, "--slides-per-batch", 2).err
    set_aside(tmp_path)
    assert [path.name for path in tmp_path.glob("[a-z]*")] == ["earlier-1"]


def test_a_job_killed_while_saving_scores_the_weights_of_the_step_that_it_names(
    six_slides, labelled, tmp_path, monkeypatch
):
    flags, write = [*DINO, *VIT, "--steps", 3, "--keep-every", 1], CheckpointManager._write_encoder
    with monkeypatch.context() as patch:
        patch.setattr(
            CheckpointManager,
            "_write_encoder",
            lambda self, state: sys.exit(137) if self.progress.step == 2 else write(self, state),
        )
        assert pretrain(six_slides, tmp_path, *flags).status == 137
    monkeypatch.setattr(CheckpointEvaluator, "score", lambda _, folder, read: {"linear": described(folder)["step"]})
    assert pretrain(six_slides, tmp_path, *flags, "--evaluate", labelled).status == 0
    assert [(row["step"], row["linear"]) for row in rows(tmp_path / "evaluation.csv")] == [("2", "2"), ("3", "3")]


def test_evaluation_tiles_that_hang_in_every_thread_cost_one_score(six_slides, labelled, tmp_path, monkeypatch):
    unblocked, check, stuck = threading.Event(), loop._check_timeout, threading.Event()

    def hang(*_):
        stuck.set()
        run_in_threads(100, lambda *_: unblocked.wait())

    def time_out_once_stuck(asked_at, caught):
        if stuck.is_set():
            stuck.clear()
            patch.undo()
            asked_at -= 3600
        check(asked_at, caught)

    monkeypatch.setattr(loop, "_check_timeout", time_out_once_stuck)
    with monkeypatch.context() as patch:
        interrupt(monkeypatch, 1, lambda: patch.setattr(ImageSource, "_pixels", hang))
        result = pretrain(six_slides, tmp_path, *DINO, *VIT, "--steps", 2, "--keep-every", 1, "--evaluate", labelled)
    unblocked.set()
    assert result.status == 0 and "step 1 was not evaluated: no batch has arrived" in result.err
    assert [row["step"] for row in rows(tmp_path / "evaluation.csv")] == ["0", "2"]


def test_other_tiles_get_their_own_scores_and_may_be_annotated_slides(trained, six_slides, flags, labelled, tmp_path):
    out, slides, annotations = shutil.copytree(trained, tmp_path / "out"), tmp_path / "slides", tmp_path / "outlines"
    slides.mkdir()
    halves = {"upper": (0, 0, 4096, 256), "lower": (0, 256, 4096, 4096)}
    features = [outlines.feature(outlines.ring(*box), name=name) for name, box in halves.items()]
    for slide in six_slides[2:]:
        shutil.copy(slide, slides)
        outlines.write(annotations / f"{slide.stem}.geojson", features)
    for _ in range(2):
        result = pretrain(six_slides, out, *flags, "--evaluate", slides, "--evaluate-annotations", annotations)
        assert result.status == 0, result.err
    *_, before, after = rows(out / "evaluation.csv")
    assert (before["step"], before["tiles"], before["annotations"]) == ("7", str(labelled), "")
    assert (after["step"], after["tiles"], after["annotations"]) == ("7", str(slides), str(annotations))
    scored = ts.evaluate(slides, tmp_path / "scored", [out], annotations=annotations, size=32, mpp=2, device="cpu")
    assert float(after["linear"]) == pytest.approx(scored.encoders[0]["linear"])


def test_a_finished_job_continues_into_a_new_folder(trained, six_slides, tmp_path, monkeypatch):
    batches, draw = [], Sampler.view_seed
    monkeypatch.setattr(Sampler, "view_seed", lambda self, step: batches.append(step) or draw(self, step))
    flags = *DINO, "--init", trained, "--steps", 2, "--learning-rate", 1e-12, "--teacher-momentum", 0.999999
    assert pretrain(six_slides[2:], tmp_path, *flags).status == 0
    before, after = (load_file(folder / "training.safetensors") for folder in (trained, tmp_path))
    networks = [name for name in before if name.startswith(("model.student", "model.teacher"))]
    torch.testing.assert_close([after[name] for name in networks], [before[name] for name in networks])
    assert described(tmp_path)["seen"]["slides"] == list("abcd")
    assert min(batches) == 7
    assert pretrain(six_slides, tmp_path / "other", *flags, "--crop", 36).err.strip().endswith("change --crop")
    assert f"give --init {tmp_path} with a new" in pretrain(six_slides[2:], tmp_path, *flags, "--steps", 4).err
    assert "same folder" in pretrain(six_slides, trained, *flags).err
    assert "leave out --arch" in pretrain(six_slides, tmp_path / "other", *flags, "--arch", "test_vit2").err


def test_two_ranks_accumulate_gradients_with_the_two_level_sampler(six_slides, tmp_path):
    """Twelve steps go past those that DDP takes before a CUDA graph."""
    flags = *SMALL, *DINO, *VIT, "--accumulate", 2, "--steps", 12
    assert on_two_ranks("pretrain", *six_slides[:2], "--out", tmp_path, *flags).succeeded
    metrics = rows(tmp_path / "metrics.csv")
    assert [row["slides"] for row in metrics] == ["2"] * 12
    assert max(float(row["learning_rate"]) for row in metrics) == pytest.approx(4e-3 * (16 / 1024) ** 0.5)


def test_the_ranks_share_a_total_batch_equally():
    config = ts.pretrain.job.configure("slides", out="out", total_batch=64)
    assert config.resolved(4).batch == 16
    with pytest.raises(ts.InputError, match="3 ranks cannot share --total-batch 64"):
        config.resolved(3)


def start(init, method="dinov2", size=32, **settings):
    config = ts.pretrain.job.configure("slides", out="out", method=method, init=init, size=size, **settings)
    return initial_model(config.resolved(1))


def assert_same_features(initial, encoder, images):
    with torch.no_grad():
        ours = initial.backbone.eval()(Normalize(**initial.normalisation)(images.permute(0, 3, 1, 2) / 255))
    torch.testing.assert_close(ours, encoder(images), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("dinov2", {}),
        ("dinov2_with_registers", {"use_swiglu_ffn": True, "num_register_tokens": 3}),
        ("vit", {"intermediate_size": 23, "qkv_bias": False}),
    ],
)
def test_a_vit_of_transformers_starts_with_its_own_features(tmp_path, images, kind, arguments):
    model = save_transformers(tmp_path, kind, **TINY, **arguments)
    initial = start(tmp_path)
    assert initial.architecture.library == "timm" and initial.normalisation == {"mean": [0.6] * 3, "std": [0.2] * 3}
    assert_same_features(initial, ts.load_encoder(tmp_path, input_size=32, device="cpu"), images)
    if kind != "vit":
        assert torch.equal(initial.mask_token, model.embeddings.mask_token[0])


def test_timm_models_start_from_a_folder_a_file_or_a_name(tmp_path, images, monkeypatch):
    arguments = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 8, "mlp_ratio": 3}
    model = randomised(timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=48, **arguments))
    timm.models.save_for_hf(model, tmp_path / "hub", model_args=arguments | {"img_size": 48}, safe_serialization=True)
    encoder = ts.load_encoder(tmp_path / "hub", input_size=32, device="cpu")
    assert_same_features(start(tmp_path / "hub"), encoder, images)

    named = catalogue.NAMED_ENCODERS["virchow2"]
    monkeypatch.setitem(vars(named), "arguments", named.arguments | arguments)
    model = randomised(load_model(EncoderSettings("virchow2"), None, False).model)
    stored = {f"backbone.{name}": value for name, value in model.state_dict().items()}
    torch.save({"teacher": stored}, tmp_path / "weights.pt")
    encoder = ts.load_encoder("virchow2", tmp_path / "weights.pt", input_size=32, pooling="cls", device="cpu")
    assert_same_features(start(tmp_path / "weights.pt", arch="virchow2"), encoder, images)

    weights = timm.create_model("test_vit", num_classes=0).state_dict() | {"mask_token": torch.rand(1, 64)}
    torch.save(weights, tmp_path / "meta.pth")
    config = ts.pretrain.job.configure(
        "s", out="o", method="dinov2", init=tmp_path / "meta.pth", arch="test_vit", size=32, prototypes=2, head_width=2
    )
    method = DinoMethod(config, initial_model(config), Ranks(0, 1, CPU))
    assert torch.equal(method.model.student.vit.mask_token, weights["mask_token"][0])


def test_moco_starts_from_any_model_of_transformers_and_resumes_without_it(six_slides, images, tmp_path):
    source, out = tmp_path / "resnet", tmp_path / "out"
    save_transformers(source, "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    assert_same_features(start(source, "moco"), ts.load_encoder(source, input_size=32, device="cpu"), images)
    assert "needs a plain ViT" in pretrain(six_slides, out, *DINO, "--init", source).err
    flags = "--init", source, "--size", 32, "--steps", 2, "--slides-per-batch", 2, "--stain", "none"
    assert pretrain(six_slides, out, *flags).status == 0
    source.rename(tmp_path / "gone")
    assert pretrain(six_slides, out, *flags).status == 0
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(out)((images.permute(0, 3, 1, 2) / 255 - 0.6) / 0.2)
    torch.testing.assert_close(ts.load_encoder(out, device="cpu")(images), expected.pooler_output.flatten(1))


def test_dinov2_small_starts_with_its_own_features(images):
    try:
        encoder = ts.load_encoder("facebook/dinov2-small", input_size=56, device="cpu")
    except ts.InputError as error:
        pytest.skip(f"the weights cannot be downloaded ({error})")
    larger = images.repeat(1, 2, 2, 1)[:2, :56, :56]
    assert_same_features(start("facebook/dinov2-small", size=56), encoder, larger)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([*DINO, *VIT, "--crop", 36], "divisible by patch size (16).); change --crop"),
        (
            [*DINO, "--arch", "vit_tiny_patch16_224", "--crop", 36],
            "16 px patches do not divide --crop 36; use --crop 32",
        ),
        ([*DINO, *VIT, "--local-crop", 20], "do not divide --local-crop 20; use --local-crop 16"),
        ([*DINO, *VIT, "--crop", 48], "larger than the tile's --size 40"),
        ([*DINO, *VIT, "--crop", 16], "nothing can be masked"),
        ([*DINO, *VIT, "--size", 32, "--extended-context"], "at least 1.1 times --crop"),
        ([*DINO, *VIT, "--accumulate", 3], "--accumulate 3 does not divide"),
        ([*DINO, *VIT, "--total-batch", 8], "leave out --batch"),
        ([*DINO, *VIT, "--queue", 64], "for --method moco; leave out --queue"),
        ([*DINO, *VIT, "--evaluate", "absent"], "--evaluate cannot be used"),
        (["--accumulate", 2], "for --method dinov2; leave out --accumulate"),
        ([*DINO, "--arch", "test_resnet"], "needs a plain ViT"),
        ([*DINO, "--arch", "test_resnet", "--registers", 1], "leave out --registers"),
        ([*DINO, *VIT, "--init", "weights.pt"], "leave out --registers"),
        ([*DINO, "--init", "weights.pt"], "name that with --arch"),
        ([*DINO, "--init", "weights.pt", "--arch", "test_vit2"], "cannot load the weights of test_vit2"),
        ([*DINO, "--init", "absent.pt", "--arch", "test_vit"], "there is no file absent.pt"),
        ([*DINO, "--init", "tilestream.demo.encoder:small"], "cannot hold the code"),
        ([*DINO, "--init", "conch"], "layers that timm lacks"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(six_slides, tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    if "weights.pt" in flags:
        torch.save(timm.create_model("test_vit").state_dict(), "weights.pt")
    result = pretrain(six_slides, "out", *flags)
    assert (result.status, (tmp_path / "out").exists()) == (2, False) and named in result.err


def test_a_model_that_starts_with_equal_outputs_collapses_only_after_it_has_learned_or_had_the_time():
    for cosines, collapsed_at in (([1.0] * 500, 500), ([1.0] * 20 + [0.5] + [1.0] * 20, 31)):
        detector = CollapseDetector(starts_collapsed=True)
        verdicts = [detector.update(step, {"cosine": cosine}) for step, cosine in enumerate(cosines, 1)]
        assert verdicts.index(True) + 1 == collapsed_at


def test_weights_and_biases_gets_the_metrics_and_no_slide_names(six_slides, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    slides = [shutil.copy(path, tmp_path / f"patient-name-{path.name}") for path in six_slides[:2]]
    try:
        assert pretrain(slides, tmp_path / "out", *DINO, *VIT, "--steps", 2, "--wandb", "tests").status == 0
    finally:
        wandb.teardown()
    (record,) = (tmp_path / "out/wandb").glob("offline-run-*/*.wandb")
    assert json.loads((tmp_path / "out/training.json").read_text())["job_id"] in record.name
    logged = record.read_bytes()
    assert all(word in logged for word in (b"ibot_loss", b"batch_effect", b"test_vit"))
    assert repr(losses(tmp_path / "out")[0][1])[:6].encode() in logged and b"patient-name" not in logged
