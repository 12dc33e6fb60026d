from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from tests.support.plain_cyclegan import PlainCycleGAN, convolutions
from tilestream.analyses.translate.cyclegan import (
    POOL_SIZE,
    CroppingCycleGAN,
    CycleGAN,
    CycleGANSpec,
    Generator,
    draw_steps,
)
from tilestream.analyses.translate.settings import TranslateSettings
from tilestream.analyses.translate.training import TrainingInputs, make_stepper, resolve_preset
from tilestream.training.loop import CosineSchedule
from tilestream.training.ranks import Ranks
from tilestream.training.settings import LoopSettings

PAPER = resolve_preset(TranslateSettings(), 256, 0.5, 785)
NARROW = CycleGANSpec(width=4, blocks=2, discriminator_width=4)


def test_the_defaults_are_the_papers():
    assert (PAPER.side, PAPER.crop, PAPER.batch, PAPER.steps, PAPER.learning_rate) == (286, 256, 1, 39_250, 2e-4)
    assert PAPER.decay_fraction == 0
    assert {CosineSchedule(50, 2e-4, held=50)(step) for step in range(50)} == {2e-4}
    with torch.device("meta"):
        ours, plain = CycleGAN(PAPER.spec, 256, 1), PlainCycleGAN("meta")
    assert [each.weight.shape for each in convolutions(ours)] == [each.weight.shape for each in convolutions(plain)]


@pytest.mark.parametrize("batch", [1, 3])
def test_one_backward_pass_gives_the_papers_three_updates(torch_device, batch, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tiles = np.random.default_rng(0).integers(256, size=(9, 36, 36, 3), dtype=np.uint8)
    inputs = TrainingInputs(replace(PAPER, spec=NARROW, side=36, crop=32, batch=batch), ["a", "b"], tiles, [4, 5])
    stepper = make_stepper(inputs, Ranks.of_this_process(str(torch_device)), LoopSettings(precision="float32"))
    plain = PlainCycleGAN(torch_device, 4, 2)
    pairs = list(zip(convolutions(stepper.model), convolutions(plain), strict=True))
    pools = [list(pool.uniform_(-1, 1).permute(0, 3, 1, 2).clone()) for pool in stepper.model.gan.pools]

    # Late steps, in which the pools are full.
    for draws in draw_steps([4, 5], POOL_SIZE + 5, batch, 4, seed=1)[POOL_SIZE:]:
        for ours, theirs in pairs:
            theirs.load_state_dict(ours.state_dict(), strict=False)
        before = [ours.weight.detach().clone() for ours, _ in pairs]

        def crops(side, draws=draws):
            cut = [tiles[n, y : y + 32, x : x + 32][:, :: 1 - 2 * flip] for n, y, x, flip in draws[:4, side].T]
            return torch.tensor(np.array(cut) / 127.5 - 1).float().permute(0, 3, 1, 2).to(torch_device)

        def through_pool(side, fakes, draws=draws):
            shown = []
            for fake, (slot, swap) in zip(fakes, draws[4:, side].T, strict=True):
                shown.append(pools[side][slot] if swap else fake)
                pools[side][slot] = fake
            return torch.stack(shown)

        loss = stepper([torch.from_numpy(draws).to(torch_device)], 2e-4)["loss"].item()
        assert loss == pytest.approx(plain.step(crops(0), crops(1), through_pool), rel=1e-4)
        for (ours, theirs), start in zip(pairs, before, strict=True):
            assert (ours.weight.grad - theirs.weight.grad).norm() < 0.02 * theirs.weight.grad.norm()
            assert (ours.weight - theirs.weight).abs().median() < 0.02 * (theirs.weight - start).abs().median()


@given(st.lists(st.integers(1, 40), min_size=2, max_size=2), st.integers(1, 32), st.integers(0, 30), st.integers(0, 9))
def test_draws_are_shuffles_and_a_pool_that_is_read_only_where_it_is_full(counts, batch, slack, seed):
    tile, top, left, _, slot, swap = draw_steps(counts, 120, batch, slack, seed).transpose(1, 2, 0, 3)
    assert 0 <= min(top.min(), left.min()) <= max(top.max(), left.max()) <= slack
    for side, count in enumerate(counts):
        epochs = tile[side].ravel()[: 120 * batch // count * count].reshape(-1, count)
        assert (np.sort(epochs) == side * counts[0] + np.arange(count)).all()
        filled = set()
        for slots, swaps in zip(slot[side], swap[side], strict=True):
            assert len(set(slots)) == batch
            assert set(slots[swaps == 1]) <= filled
            assert not filled & set(slots[swaps == 0])
            filled |= set(slots[slots < POOL_SIZE])
        assert len(filled) == POOL_SIZE
        assert 0.3 < swap[side, POOL_SIZE:].mean() < 0.7


@pytest.mark.parametrize("side", [32, 45, 143])
def test_a_generator_keeps_any_size(side):
    images = torch.rand(1, 3, side, side)
    assert Generator(replace(NARROW, adds_to_input=True))(images).shape == images.shape


def test_a_step_never_reads_a_value_on_the_host():
    """A CUDA graph could not hold one that did. Meta tensors have no values to read."""
    model = CroppingCycleGAN(CycleGAN(NARROW, 32, 1), np.zeros((2, 36, 36, 3), np.uint8), 32).to("meta")
    model(torch.from_numpy(draw_steps([1, 1], 1, 1, 4, 0)[0]).to("meta"))["loss"].backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_the_stored_metadata_is_that_of_version_0_3():
    """A rerun recognises an earlier checkpoint or result by it."""
    inputs = TrainingInputs(PAPER, ["a", "b"], np.zeros((2, 4, 4, 3), np.uint8), [1, 1])
    assert inputs.metadata == {
        "design": {
            "width": 64,
            "blocks": 9,
            "halvings": 2,
            "outer_kernel": 7,
            "adds_to_input": False,
            "judge_width": 64,
            "judge_halvings": 3,
            "judges_cells": False,
            "cycle_weight": 10.0,
            "identity_weight": 5.0,
        },
        "side": 286,
        "crop": 256,
        "batch": 1,
        "steps": 39250,
        "learning_rate": 0.0002,
        "decaying_share": 0.0,
        "seed": 0,
        "classes": ["a", "b"],
        "counts": [1, 1],
        "tiles": "2ea9ab9198d16380",
    }
