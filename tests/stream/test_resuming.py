"""Saving and loading a stream's state, in a plain loop and under Lightning."""

import io
import json
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import tilestream as ts
from tests.stream.test_random_access import stream, tiles
from tests.support.outlines import feature, ring, write
from tilestream.stream import chunks


def saved(source):
    """The state after it has been through a checkpoint that allows no pickled objects."""
    torch.save(source.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def contents(batches):
    return [(tiles([batch]), [view.numpy().tobytes() for view in batch.views]) for batch in batches]


@pytest.mark.parametrize("sampler", [None, ts.TwoLevelSampler(2, steps=4, jitter=True, seed=np.int64(3))])
def test_a_state_from_after_any_batch_gives_the_rest_of_the_pass(six_slides, monkeypatch, sampler):
    monkeypatch.setattr(chunks, "_CPU_PIXELS", 400_000)
    whole = stream(six_slides[:3], sampler, size=128, batch_size=22)
    first, states = [], [saved(whole)]
    for batch in whole:
        first += contents([batch])
        states.append(saved(whole))
    after_pass, second = saved(whole), contents(whole)
    assert len(first) >= 4
    for done, state in [*enumerate(states), (None, after_pass)]:
        resumed = stream(six_slides[:3], sampler, size=128, batch_size=22)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        # Only a sampler knows that a batch is the last of its pass.
        if done is not None and not (sampler and done == len(first)):
            assert contents(resumed) == first[done:]
        assert contents(resumed) == second and resumed.step == whole.step


@pytest.mark.parametrize("sampler", [None, ts.UniformSampler()])
def test_views_resume_twice_over_and_batches_made_ahead_do_not_count(six_slides, sampler):
    pytest.importorskip("nvidia.dali")
    options = {"size": 128, "batch_size": 6, "views": ts.Views([ts.View(16)])}
    expected, found, state = contents(islice(stream(six_slides[:2], sampler, **options), 9)), [], None
    for _ in range(3):
        source = stream(six_slides[:2], sampler, **options)
        if state:
            source.load_state_dict(state)
        found += contents(islice(source, 3))
        state = saved(source)
    assert found == expected


def test_a_pass_that_is_left_early_starts_again_and_an_old_batch_rewinds_nothing(six_slides):
    source = stream(six_slides[:1], None)
    assert tiles(islice(source, 2)) == tiles(islice(source, 2))
    source = stream(six_slides[:1], ts.UniformSampler(steps=3))
    for batch in list(source):
        batch.to("cpu")
        assert source.step == 3


def test_to_moves_every_tensor(six_slides):
    batch = next(iter(stream(six_slides[:1], ts.UniformSampler())))
    batch.views = [batch.images[:, :8]]
    moved = batch.to("meta")
    assert all(each.is_meta for each in (moved.images, moved.slide, moved.coords, moved.focus, moved.mpp, *moved.views))
    assert (len(moved), moved.step, batch.images.is_cpu) == (16, 0, True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 8}, "batch_size=16, not 8"),
        ({"size": 32}, "size=64, not 32"),
        ({"mpp": [1.0, 2.0]}, "mpp="),
        ({"stain": "vahadane"}, "stain='none'"),
        ({"min_focus": 0.3}, "min_focus=None"),
        ({"sampler": None}, "sampler='UniformSampler', not None"),
        ({"sampler": ts.TwoLevelSampler(2)}, "sampler="),
        ({"sampler": ts.UniformSampler(seed=1)}, "seed=0, not 1"),
    ],
)
def test_a_state_of_other_settings_is_refused(six_slides, change, named):
    state = stream(six_slides, ts.UniformSampler()).state_dict()
    with pytest.raises(ts.InputError, match=named):
        stream(six_slides, **{"sampler": ts.UniformSampler()} | change).load_state_dict(state)


def test_slides_may_move_but_not_change(six_slides, tmp_path):
    for name in "ab":
        write(tmp_path / "drawn" / f"{name}.geojson", feature(ring(0, 0, 500, 500)))

    def made(slides):
        return stream(slides, None, annotations=tmp_path / "drawn")

    state, moved = made(six_slides[:2]).state_dict(), [shutil.copy(path, tmp_path) for path in six_slides[:2]]
    made(moved).load_state_dict(state)
    for others in (moved[:1], moved[::-1]):
        with pytest.raises(ts.InputError, match="other slides or in another order"):
            made(others).load_state_dict(state)
    shutil.copy(six_slides[2], moved[1])
    with pytest.raises(ts.InputError, match=r"^b has changed"):
        made(moved).load_state_dict(state)
    write(tmp_path / "drawn" / "a.geojson", feature(ring(0, 0, 600, 500)))
    with pytest.raises(ts.InputError, match=r"^a has changed"):
        made(six_slides[:2]).load_state_dict(state)
    for other in ({"step": 3}, 3):
        with pytest.raises(ts.InputError, match="not the state of a TileStream"):
            made(moved).load_state_dict(other)


def test_lightning_fits_and_resumes_on_two_ranks(six_slides, tmp_path):
    pytest.importorskip("lightning")
    script = Path(__file__).with_name("lightning_job.py")
    command = [sys.executable, script, tmp_path, *six_slides[:2]]
    subprocess.run(command, check=True, timeout=600, env=os.environ | {"OMP_NUM_THREADS": "1"})
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        drawn = list(stream(six_slides[:2], ts.UniformSampler(steps=6, rank=rank, ranks=2), size=128, batch_size=4))
        grid = list(stream(six_slides[:2], None, size=128, batch_size=32))
        expected = {"steps": drawn, "epochs": drawn, "endless": drawn, "grid": grid * 2}
        for name, batches in expected.items():
            coords = [batch.coords.tolist() for batch in batches]
            assert seen[name].pop("whole") == coords
            assert len(seen[name]) == (1 if name in ("epochs", "endless") else 3)
            for done, rest in seen[name].items():
                assert rest == coords[int(done) :], (name, done)
        assert len(seen["limited"]["2"]) == 2 and not any(
            each in seen["limited"]["whole"] for each in seen["limited"]["2"]
        )
