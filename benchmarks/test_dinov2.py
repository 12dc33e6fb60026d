"""The speed of DINOv2, and whether it learns. The targets for a GPU are an H100's."""

import time

import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tests.pretraining.plain_dinov2 import PlainDinov2, as_passes

import tilestream as ts
from benchmarks.conftest import GPU, needs_gpu
from benchmarks.environment import SMALL
from benchmarks.lung import SIDE, needs_images
from benchmarks.test_learning import TRAINING, slides  # noqa: F401
from tilestream.core.devices import resolve_device
from tilestream.pretraining.dinov2 import DinoMethod
from tilestream.pretraining.initial_weights import initial_model
from tilestream.training.ranks import Ranks

VIT_SMALL, VIT_LARGE = "vit_small_patch14_reg4_dinov2", "vit_large_patch16_224"
REHEARSAL = {"arch": "test_vit", "size": 32, "batch": 4, "prototypes": 64, "head_width": 16, "compile": False}


def step_functions(device, **settings):
    """Return our step and the plain one, on the same random crops.

    The plain step does the work of lightly's DINOv2 example, which also runs its heads only on masked patches. It has
    our settings, including Sinkhorn targets, which lightly's losses lack.
    """
    config = ts.pretrain.job.configure("slides", out="out", method="dinov2", **settings).resolved(1)
    method = DinoMethod(config, initial_model(config), Ranks(0, 1, resolve_device(device)))
    vit = timm.create_model(
        config.arch, num_classes=0, img_size=config.input_size, dynamic_img_size=True, drop_path_rate=config.drop_path
    )
    plain = PlainDinov2(vit, method.model.student, config, torch.float32, device)
    shapes = [(config.batch, 3, view.size, view.size) for view in method.views]
    inputs = method.inputs([torch.randint(256, shape, dtype=torch.uint8, device=device) for shape in shapes], 0)
    passes, stepper = as_passes(inputs, vit.patch_embed.num_patches), method.stepper()
    return lambda: stepper(inputs, 1e-4), lambda: plain.step(passes, 50, 100, autocast=device == "cuda")


def seconds_per_step(step, clock, steps):
    step()
    started = clock()
    for _ in range(steps):
        step()
    return (clock() - started) / steps


def test_step_on_the_cpu(benchmark, report):
    settings = {"arch": VIT_SMALL, "batch": 8} | (REHEARSAL if SMALL else {})
    ours, plain = step_functions("cpu", **settings)
    seconds = benchmark.pedantic(seconds_per_step, (ours, time.process_time, 2))
    report("CPU seconds for a step", seconds)
    report("times the plain step", seconds_per_step(plain, time.process_time, 2) / seconds, "1.5x")


@needs_gpu
@pytest.mark.parametrize(("arch", "batch", "target"), [(VIT_LARGE, 64, "300"), (VIT_SMALL, 128, "1,000")], ids="LS")
def test_from_slides(benchmark, report, real_slides, tmp_path, arch, batch, target):
    """Train with the defaults, and read the job's own metrics after the first quarter of the steps."""
    model = {"arch": arch, "batch": batch, "compile": True} | (REHEARSAL if SMALL else {})
    settings = model | {"method": "dinov2", "steps": 4 if SMALL else 80, "device": GPU}
    metrics = benchmark.pedantic(ts.pretrain, (real_slides("40x"), tmp_path / "out"), settings).metrics
    timed = metrics[["seconds", "waiting"]][settings["steps"] // 4 :]
    seconds, waiting = timed.sum()
    report("tiles/s", ours := model["batch"] * len(timed) / seconds, target)
    report("% of time waiting", 100 * waiting / seconds, "under 3")
    report("seconds for the first step", metrics["seconds"][0])
    if arch == VIT_LARGE:

        def clock():
            resolve_device(GPU).synchronize()
            return time.perf_counter()

        resolve_device(GPU).release_cached_memory()
        plain = model["batch"] / seconds_per_step(step_functions(GPU, **model)[1], clock, 5)
        report("plain bfloat16 step tiles/s", plain)
        report("times the plain step", ours / plain, "2x")


def probe(encoder, paths, size, mpp):
    """Return the percentage of held-out tiles that a linear probe gets right, as test_learning.py does."""
    (batch,) = ts.TileStream(paths, size, mpp, batch_size=10_000, max_background=1)
    model = ts.load_encoder(encoder, input_size=size)
    features = torch.cat([model(images) for images in batch.images.split(64)]).cpu()
    is_training, label = batch.slide < TRAINING, batch.coords[:, 1] // SIDE
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=2000))
    linear.fit(features[is_training], label[is_training])
    return 100 * linear.score(features[~is_training], label[~is_training])


def learn(benchmark, report, paths, out, init, target, **settings):
    settings |= {"method": "dinov2", "init": init, "mpp": 2.0, "max_background": 1, "jitter": True}
    result = benchmark.pedantic(ts.pretrain, (paths[:TRAINING], out), settings | ({"steps": 2} if SMALL else {}))
    report("% right before", probe(init, paths, settings["size"], 2.0))
    report("% right after", probe(result, paths, settings["size"], 2.0), target)
    report("mean cosine of different tiles at the end", result.metrics["cosine"][-20:].mean(), "under 0.999")


@needs_images
@pytest.mark.parametrize("seed", range(3))
def test_learning_from_random_weights(benchmark, report, slides, tmp_path, seed):  # noqa: F811
    torch.manual_seed(seed)
    shape = {"img_size": 28, "patch_size": 7, "embed_dim": 48, "depth": 3, "num_heads": 2}
    untrained = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape)
    timm.models.save_for_hf(untrained, tmp_path / "untrained", model_args=shape, safe_serialization=True)
    settings = {"size": 28, "local_crops": 2, "batch": 32, "steps": 1000, "seed": seed, "drop_path": 0.1}
    settings |= {"prototypes": 256, "head_width": 128, "bottleneck": 32, "learning_rate": 0.008}
    learn(
        benchmark, report, slides, tmp_path / "out", tmp_path / "untrained", "more", teacher_momentum=0.97, **settings
    )


@needs_images
def test_continuing_dinov2_small(benchmark, report, slides, tmp_path):  # noqa: F811
    settings = {"size": 56, "local_crops": 2, "batch": 8, "steps": 200, "prototypes": 2048, "head_width": 512}
    learn(benchmark, report, slides, tmp_path / "out", "facebook/dinov2-small", "", teacher_momentum=0.97, **settings)
