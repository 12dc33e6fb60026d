"""DINOv2's model, losses and optimiser, against a plain version in float64."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from scipy.ndimage import label
from torch.utils._python_dispatch import TorchDispatchMode

import tilestream as ts
from tests.pretraining.plain_dinov2 import PlainDinov2, as_passes, sinkhorn
from tilestream.core.devices import resolve_device
from tilestream.encoders.checkpoint import Architecture
from tilestream.pretraining import dinov2_losses
from tilestream.pretraining.dinov2 import DinoMethod
from tilestream.pretraining.dinov2_losses import CentredTargets, SinkhornTargets, kde_loss, koleo_loss
from tilestream.pretraining.initial_weights import IMAGENET, untrained_model
from tilestream.pretraining.masked_vit import MaskedViT, draw_masks, run_block
from tilestream.pretraining.method import mean_cosine
from tilestream.training.ranks import Ranks

VIT = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "init_values": 0.5, "dynamic_img_size": True}
SMALL = {"size": 20, "local_crop": 8, "local_crops": 3, "batch": 8, "prototypes": 48, "head_width": 24, "bottleneck": 8}


def configure(**settings):
    return ts.pretrain.job.configure("slides", out="out", method="dinov2", **settings).resolved(1)


def create(device="cpu", vit=VIT, **settings):
    config = configure(**SMALL | settings)
    initial = untrained_model(config, Architecture("vit_tiny_patch16_224", vit), IMAGENET)
    with torch.no_grad():  # Trained models have no tokens or biases of zero, which would hide mistakes.
        for parameter in initial.backbone.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return DinoMethod(config, initial, Ranks(0, 1, resolve_device(device)))


def inputs_of(method, step):
    generator = torch.Generator().manual_seed(step)
    shapes = [(method.config.batch, 3, view.size, view.size) for view in method.views]
    views = [torch.randint(256, shape, dtype=torch.uint8, generator=generator) for shape in shapes]
    return method.inputs(views, step)


def train(method, steps, first=0, stepper=None, total=10):
    stepper, outputs = stepper or method.stepper(), []
    for step in range(first, first + steps):
        torch.manual_seed(step)
        method.before_step(step, total)
        own = stepper(inputs_of(method, step), method.schedule(total)(step))
        outputs.append({name: value.item() for name, value in own.items()})
    return outputs


@pytest.mark.parametrize(
    ("vit", "settings"),
    [
        ({"reg_tokens": 2, "no_embed_class": True}, {"warm_up": 0.2}),
        ({"reg_tokens": 1}, {"targets": "centring", "spread": "koleo", "shared_head": True, "warm_up": 0}),
        ({"pre_norm": True}, {"accumulate": 2, "checkpoint_activations": True, "layer_decay": 0.5}),
    ],
)
def test_steps_are_those_of_the_recipe(torch_device, monkeypatch, vit, settings):
    monkeypatch.setattr(dinov2_losses, "_LOGITS_AT_A_TIME", {"cpu": 48 * 7, "gpu": 48 * 7})
    settings |= {"drop_path": 0, "teacher_momentum": 0.7, "learning_rate": 0.03, "precision": "float32"}
    method = create(torch_device, VIT | vit, **settings)
    reference = timm.create_model("vit_tiny_patch16_224", img_size=20, num_classes=0, **VIT | vit)
    plain = PlainDinov2(reference, method.model.student, method.config, torch.float64)
    tolerance = 2e-4 if torch_device.type == "cpu" else 5e-3
    for step, ours in enumerate(train(method, 6)):
        expected = plain.step(as_passes(inputs_of(method, step), 25), step, 10)
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=tolerance)
    for ours, theirs in ((method.model.student, plain.student), (method.model.teacher, plain.teacher)):
        for name, weight in ours.vit.backbone.named_parameters():
            if "qkv.bias" not in name:  # The keys' bias has no gradient, so Adam follows the rounding errors.
                expected = theirs.vit.get_parameter(name).float()
                torch.testing.assert_close(weight.cpu(), expected, atol=tolerance / 10, rtol=tolerance, msg=name)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32_and_resumes(torch_device, precision):
    settings = {"targets": "centring" if precision == "float16" else "sinkhorn", "accumulate": 2}
    exact, whole, resumed = (create(torch_device, precision=each, **settings) for each in ("float32", *[precision] * 2))
    stepper, restored = whole.stepper(), resumed.stepper()
    # The default loss scale would skip the first steps.
    stepper.restore(stepper.state() | {"scaler.scale": torch.tensor(16.0)})
    losses = [each["loss"] for each in train(whole, 3, stepper=stepper)]
    restored.restore(stepper.state())
    losses += [each["loss"] for each in train(whole, 2, 3, stepper)]
    assert [each["loss"] for each in train(resumed, 2, 3, restored)] == pytest.approx(losses[3:], rel=1e-3)
    assert losses == pytest.approx([each["loss"] for each in train(exact, 5)], rel=0.02)


def test_every_step_runs_the_same_operations_and_never_reads_a_value():
    """A CUDA graph needs both."""
    traces = []

    class Trace(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            described = [each.shape if torch.is_tensor(each) else each for each in args]
            traces[-1].append((str(operation), [each for each in described if isinstance(each, tuple | int | float)]))
            return operation(*args, **kwargs or {})

    for settings in ({"accumulate": 2}, {"targets": "centring", "spread": "koleo", "checkpoint_activations": True}):
        method = create(**settings)
        stepper = method.stepper()
        for step in range(3):
            inputs = inputs_of(method, step)
            method.before_step(step, 150)
            traces.append([])
            with Trace():
                stepper(inputs, step / 1000)
        assert traces[-1][1:] == traces[-2][1:]  # The first operation sets the rate, outside of the graph.
        reading = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")
        assert not [name for name, _ in traces[-1] if any(word in name for word in reading)]


def test_a_block_compiles_as_one_graph():
    block, x = create().model.student.vit.backbone.blocks[0], torch.rand(4, 5, 16)
    kept = torch.tensor([3, 0]), torch.tensor([1, 3])
    compiled = torch.compile(run_block, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(block, x, *kept), run_block(block, x, *kept))


def test_stochastic_depth_is_timms_but_computes_only_the_kept_crops(monkeypatch):
    backbone = create().initial.backbone
    vit, images, seen = MaskedViT(backbone, 8), torch.rand(8, 3, 20, 20), []
    vit.drop_path = 0.25
    kept, patches = vit._draw_kept(8, images.device), torch.tensor([0, 24, 25, 77, 199])
    assert len({tuple(sorted(each.tolist())) for pair in kept for each in pair}) > 1
    monkeypatch.setattr(vit, "_draw_kept", lambda *_: kept)
    backbone.blocks[0].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    ours = vit(images, patches)
    for block, pair in zip(backbone.blocks, kept, strict=True):
        for layer, own in zip((block.drop_path1, block.drop_path2), pair, strict=True):
            factors = torch.isin(torch.arange(8), own)[:, None, None] / 0.75
            layer.register_forward_hook(lambda _, __, output, factors=factors: output * factors)
    tokens = backbone.forward_features(images)
    torch.testing.assert_close(ours, torch.cat([tokens[:, 0], tokens[:, 1:].flatten(0, 1)[patches]]))
    assert seen == [6, 8]


@pytest.mark.parametrize("loss", [koleo_loss, lambda tokens: kde_loss(tokens, 5)], ids=["koleo", "kde"])
def test_the_spreading_term_spreads(loss):
    torch.manual_seed(0)
    points = (1 + torch.randn(48, 32)).requires_grad_()
    optimiser, before = torch.optim.Adam([points], 0.05), mean_cosine(points)
    for _ in range(80):
        optimiser.zero_grad(), loss(points).backward(), optimiser.step()
    assert before > 0.4 and mean_cosine(points) < 0.1
    equal = torch.ones(4, 8, requires_grad=True)
    assert loss(equal).isfinite() and torch.autograd.grad(loss(equal), equal)[0].isfinite().all()


def test_targets_are_balanced_over_all_ranks_and_survive_large_logits(monkeypatch):
    torch.manual_seed(0)
    embeddings, prototypes = torch.nn.functional.normalize(torch.randn(24, 8)), 2 * torch.randn(16, 8)
    logits, temperature = embeddings.double() @ prototypes.double().T, torch.tensor(0.04)
    assert (logits / 0.04).float().exp().isinf().any()
    barrier, offered = threading.Barrier(2, timeout=60), {}

    def reduce(tensor, operation="SUM"):
        offered[threading.get_ident()] = tensor.clone()
        barrier.wait()
        both = torch.stack(list(offered.values()))
        barrier.wait()
        return both.sum(dim=0) if operation == "SUM" else both.amax(dim=0)

    def rank(own):
        centred = CentredTargets(16)
        centred(own, prototypes, temperature)
        return SinkhornTargets()(own, prototypes, temperature), centred.centre

    monkeypatch.setattr(dinov2_losses, "reduce_over_ranks", reduce)
    with ThreadPoolExecutor(2) as ranks:
        targets, centres = zip(*ranks.map(rank, embeddings.chunk(2)), strict=True)
    torch.testing.assert_close(torch.cat(targets), sinkhorn(logits, 0.04).float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.stack(centres), 0.1 * logits.mean(dim=0).float().expand(2, -1))


def test_half_of_the_crops_are_masked_in_blocks_with_evenly_spread_ratios():
    patches, weights = draw_masks(16, 16, (0.1, 0.5), random.Random(0))
    masks = np.isin(np.arange(16 * 256), patches).reshape(16, 16, 16)
    ratios = np.sort(masks.mean(axis=(1, 2)))
    np.testing.assert_allclose(ratios, [0] * 8 + [*np.arange(0.125, 0.5, 0.05)], atol=0.002)
    np.testing.assert_allclose(np.bincount(patches // 256, weights, 16), masks.any(axis=(1, 2)) / 16, rtol=1e-6)
    assert sum(label(mask)[1] for mask in masks) < len(patches) / 10


def test_the_defaults_are_those_for_pathology():
    config = configure()
    assert (config.size, config.input_size, config.stain, config.steps) == (256, 224, "none", 125_000)
    assert [config.mpp, *config.extra_mpp] == [0.5, 1, 2] and configure(mpp=1).extra_mpp is None
    assert (config.learning_rate, configure(init="uni").learning_rate, configure(size=299).size) == (4e-3, 2e-4, 299)
    vit = VIT | {"patch_size": 14}
    views = create(vit=vit, size=256, local_crop=None).views
    assert [(view.size, view.blur_chance) for view in views[:3]] == [(224, 1), (224, 0.1), (98, 0.5)]
    assert {(view.hed, view.rotate90, view.flip_chance, view.solarise_chance) for view in views} == {
        (0.05, True, 0.5, 0)
    }
    moved = create(vit=vit, size=None, local_crop=None, extended_context=True).views
    assert [*moved[0].area, *moved[2].area] == pytest.approx([0.294, 0.359, 0.056, 0.069], abs=1e-3)
