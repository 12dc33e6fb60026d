"""MoCo, the stepper and the loop, against plain PyTorch."""

import copy
import itertools
import math
import time

import numpy as np
import pytest
import timm
import torch
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn.functional import normalize

from tilestream.core.devices import resolve_device
from tilestream.pretraining.moco import MoCo
from tilestream.pretraining.monitor import batch_effect, batch_effect_by_chance
from tilestream.training.backbones import create_backbone
from tilestream.training.loop import CosineSchedule, DivergedError, TrainingLoop
from tilestream.training.ranks import Ranks
from tilestream.training.settings import LoopSettings
from tilestream.training.stepper import Stepper, sgd


def tiny(norm=nn.Identity, queue=0):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return MoCo(backbone, 32, temperature=0.07, momentum=0.9, queue=queue)


def pairs(steps, count=16, device="cpu"):
    random = torch.Generator().manual_seed(1)
    return [
        torch.randint(256, (2, count, 3, 6, 6), dtype=torch.uint8, generator=random).to(device).unbind()
        for _ in range(steps)
    ]


def stepper_for(model, device="cpu", **settings):
    return Stepper(model, sgd(0.9, 1e-4), Ranks(0, 1, resolve_device(device)), LoopSettings(**settings))


@pytest.mark.parametrize("queue", [0, 40])
def test_steps_are_those_of_the_papers_pseudocode(torch_device, queue):
    model, schedule = tiny(queue=queue), CosineSchedule(8, 0.03)
    query, key = (copy.deepcopy(nn.Sequential(model.query.backbone, model.query.head)) for _ in "qk")
    negatives, optimiser = model.queue.clone(), torch.optim.SGD(query.parameters(), 0.03, 0.9, weight_decay=1e-4)
    stepper = stepper_for(model, torch_device, precision="float32")
    for step, (first, second) in enumerate(pairs(8)):
        for slow, fast in zip(key.parameters(), query.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        q, k = normalize(query(first / 255)), normalize(key(second / 255)).detach()
        positive = ((q * k).sum(dim=1) / 0.07).exp()
        others = (q @ (negatives if queue else k).T / 0.07).exp().sum(dim=1)
        loss = -(positive / (others + positive if queue else others)).log().mean()
        optimiser.param_groups[0]["lr"] = 0.03 * (1 + math.cos(math.pi * step / 8)) / 2
        optimiser.zero_grad(), loss.backward(), optimiser.step()
        negatives = torch.cat([negatives, k])[16:]
        ours = stepper([first.to(torch_device), second.to(torch_device)], schedule(step))["loss"].item()
        assert ours == pytest.approx(loss.item(), rel=1e-4 if torch_device.type == "cpu" else 5e-3, abs=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32_and_resumes(torch_device, precision):
    batches = pairs(12, device=torch_device)
    exact, whole, resumed = (
        stepper_for(tiny(nn.BatchNorm2d), torch_device, precision=each) for each in ("float32", precision, precision)
    )
    losses = [whole(batch, 0.01)["loss"].item() for batch in batches[:6]]
    resumed.restore(whole.state())
    losses += [whole(batch, 0.01)["loss"].item() for batch in batches[6:]]
    assert [resumed(batch, 0.01)["loss"].item() for batch in batches[6:]] == pytest.approx(losses[6:], rel=2e-3)
    assert losses == pytest.approx([exact(batch, 0.01)["loss"].item() for batch in batches], rel=0.15)


@pytest.mark.parametrize(("queue", "most_shared"), [(0, 1 / 2), (64, 1 / 4)])
def test_on_one_device_no_key_is_normalised_with_its_querys_batch(queue, most_shared):
    model, groups = tiny(nn.BatchNorm2d, queue), {"query": [], "key": []}
    for name, seen in groups.items():
        getattr(model, name).register_forward_pre_hook(
            lambda _, inputs, seen=seen: seen.append(set(inputs[0][:, 0, 0, 0].tolist()))
        )
    numbered = torch.arange(32, dtype=torch.uint8)[:, None, None, None].expand(32, 3, 6, 6)
    model(numbered, numbered)
    assert all(sorted(itertools.chain(*seen)) == list(range(32)) for seen in groups.values())
    assert max(len(own & other) / len(own) for own in groups["query"] for other in groups["key"]) == most_shared


def test_inception_keeps_timms_names_and_features_with_its_pooling_moved():
    (ours, width), theirs = create_backbone("inception_v4", 107), timm.create_model("inception_v4", num_classes=0)
    theirs.load_state_dict(ours.state_dict())
    assert sum(type(own) is not type(other) for own, other in zip(ours.modules(), theirs.modules(), strict=True)) == 14
    x = torch.rand(3, 3, 139, 139, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(ours.double()(x), theirs.double()(x))
    assert width == 1536


def test_more_ranks_warm_up_to_a_multiple_of_the_rate():
    one, eight = CosineSchedule(1000, 0.03), CosineSchedule(1000, 0.03, ranks=8)
    assert [one(0), one(500), eight(0), eight(500), eight(50) / one(50)] == pytest.approx([0.03, 0.015, 0.03, 0.12, 8])


def run(model, batches, steps, device="cpu"):
    saved, observed = [], []
    loop = TrainingLoop(
        stepper_for(model, device),
        CosineSchedule(steps, 0.03),
        0,
        lambda step, _: saved.append(step),
        0,
        lambda _, each: observed.append(each),
    )
    try:
        loop.run(iter(batches))
    except DivergedError as error:
        return saved, str(error)
    return saved, observed


@pytest.mark.parametrize(
    ("poison", "cause"), [("loss", "the loss is nan at step 3"), ("weights", "not finite after step 3")]
)
def test_nothing_is_saved_from_a_step_that_is_not_finite(poison, cause):
    model, calls = tiny(), itertools.count(1)
    spoil = lambda value: value * (math.nan if next(calls) == 3 else 1)  # noqa: E731
    if poison == "loss":
        model.query.head.register_forward_hook(lambda _, __, output: spoil(output))
    else:
        model.query.head.bias.register_hook(spoil)
    saved, error = run(model, pairs(5), 5)
    assert saved == [1, 2] and cause in error


def test_waiting_is_the_time_without_a_batch(torch_device):
    slow = (time.sleep(0.3 if step == 6 else 0) or batch for step, batch in enumerate(pairs(8, device=torch_device)))
    waits = [each["waiting"] for each in run(tiny(), slow, 8, torch_device)[1]]
    assert waits[5] > 0.2 and np.argmax(waits) == 5


def test_the_batch_effect_is_scikit_learns_neighbours():
    rng = np.random.default_rng(0)
    slides = np.repeat(np.arange(4), [30, 30, 50, 90])
    features = rng.normal(size=(200, 8)) + rng.normal(size=(4, 8))[slides]
    nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features).kneighbors(return_distance=False)
    assert batch_effect(torch.tensor(features), torch.tensor(slides)) == pytest.approx(
        (slides[nearest] == slides[:, None]).mean()
    )
    blind = np.mean([batch_effect(torch.tensor(rng.normal(size=(200, 8))), torch.tensor(slides)) for _ in range(30)])
    assert batch_effect_by_chance(torch.tensor(slides)) == pytest.approx(blind, abs=0.015)
