"""Which tiles are drawn, from counts alone."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, strategies as st
from scipy.stats import chisquare

import tilestream as ts
from tilestream.tiling.grid import apply_jitter, jitter_bounds


def draws(sampler, counts, batch_size, steps):
    return [sampler.draw(np.array(counts, ndmin=2), batch_size, step) for step in range(steps)]


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 3, 10, 1000]), min_size=6, max_size=6), min_size=1, max_size=3),
    st.sampled_from([None, 1, 2, 4]),
    st.sampled_from([4, 16, 64]),
    st.sampled_from([None, 4]),
    st.integers(0, 10_000),
)
def test_every_batch_is_full_of_distinct_tiles_that_exist(counts, slides, batch_size, pool, step):
    counts = np.array(counts)
    assume(counts.sum() >= batch_size)
    sampler = ts.TwoLevelSampler(slides, pool=pool) if slides else ts.UniformSampler(pool=pool)
    drawn = sampler.draw(counts, batch_size, step)
    assert len(set(map(tuple, drawn.tolist()))) == len(drawn) == batch_size
    assert ((drawn[:, 2] >= 0) & (drawn[:, 2] < counts[drawn[:, 0], drawn[:, 1]])).all()
    np.testing.assert_array_equal(drawn, sampler.draw(counts, batch_size, step))


@pytest.mark.parametrize("slides", [1, 4, 16, 32])
def test_two_levels_give_n_slides_an_equal_share_whatever_their_size(slides):
    counts = [200, 5000] * 20
    batches = draws(ts.TwoLevelSampler(slides), counts, 128, 400)
    assert all(list(Counter(batch[:, 1]).values()) == [128 // slides] * slides for batch in batches)
    assert chisquare(np.bincount(np.concatenate([np.unique(batch[:, 1]) for batch in batches]))).pvalue > 0.01


def test_a_small_slide_gives_all_it_has_and_another_makes_up_the_rest():
    with_small = [batch for batch in draws(ts.TwoLevelSampler(2), [10, 1000, 1000], 64, 30) if 0 in batch[:22, 1]]
    assert {tuple(sorted(Counter(batch[:, 1]).values())) for batch in with_small} == {(10, 22, 32)}


def test_uniform_sampling_weighs_tiles_alike_and_pixel_sizes_alike():
    drawn = np.concatenate(draws(ts.UniformSampler(), [[400, 0, 1200], [100, 0, 300]], 32, 400))
    assert chisquare(np.bincount(drawn[:, 0])).pvalue > 0.01
    fine = drawn[drawn[:, 0] == 0]
    assert chisquare(np.bincount(fine[:, 2] + 400 * (fine[:, 1] == 2), minlength=1600)).pvalue > 0.01


@pytest.mark.parametrize("ranks", [1, 3])
def test_in_an_epoch_every_slide_leads_one_batch_of_one_rank(ranks):
    samplers = [ts.TwoLevelSampler(2, rank=rank, ranks=ranks) for rank in range(ranks)]
    leads = np.array([[batch[0, 1] for batch in draws(each, [50] * 12, 8, 24 // ranks)] for each in samplers]).T
    first, second = leads.reshape(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_seeds_ranks_and_steps_all_draw_differently():
    samplers = [ts.UniformSampler(seed=seed, rank=rank, ranks=2) for seed in (0, 1) for rank in (0, 1)]
    assert len({batch.tobytes() for each in samplers for batch in draws(each, [500] * 4, 8, 3)}) == 12


def test_the_rank_is_torchruns(monkeypatch):
    monkeypatch.setenv("RANK", "2"), monkeypatch.setenv("WORLD_SIZE", "4")
    assert ts.UniformSampler().with_rank() == ts.UniformSampler(rank=2, ranks=4)


def test_pools_are_small_disjoint_and_come_round_to_every_slide():
    samplers = [ts.TwoLevelSampler(2, pool=5, pool_steps=30, rank=rank, ranks=2) for rank in (0, 1)]
    first, second = (
        [set(np.concatenate(batches[at : at + 30])[:, 1]) for at in range(0, 600, 30)]
        for batches in (draws(each, [50] * 20, 8, 600) for each in samplers)
    )
    assert {len(pool) for pool in first + second} == {5}
    assert not any(own & other for own, other in zip(first[:5], second[:5], strict=True))
    assert all(len(later - earlier) == 1 for earlier, later in pairwise(first[:16]))
    assert set.union(*first) == set(range(20))


@given(st.integers(0, 1000))
def test_a_moved_tile_stays_on_ground_that_solid_tiles_cover(seed):
    rng = np.random.default_rng(seed)
    positions = 10 * np.argwhere(rng.random((6, 6)) < 0.8)
    is_solid = rng.random(len(positions)) < 0.8
    room = jitter_bounds(positions, 10, is_solid)
    after = apply_jitter(positions, room, np.full(len(room), 10), rng.random((len(room), 2)))
    ground = np.zeros((80, 80), bool)
    for x, y in positions[is_solid]:
        ground[x : x + 10, y : y + 10] = True
    assert all(ground[x : x + 10, y : y + 10].all() for x, y in after[is_solid])
    np.testing.assert_array_equal(after[~is_solid], positions[~is_solid])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"slides_per_batch": 0}, "`slides_per_batch`"),
        ({"seed": -1}, "`seed`"),
        ({"seed": None}, "`seed`"),
        ({"steps": 1.5}, "`steps`"),
        ({"pool": 3}, "`pool`"),
        ({"rank": 2, "ranks": 2}, "no rank 2"),
        ({"rank": 0}, "give both"),
    ],
)
def test_bad_settings_are_named(options, named):
    with pytest.raises(ts.InputError, match=named):
        ts.TwoLevelSampler(**options)
