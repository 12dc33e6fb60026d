"""The cache of plans and the node's cache of bytes."""

import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, strategies as st

import tilestream as ts
from tests.stream.test_random_access import stream, tiles
from tilestream.slides.slide import Slide
from tilestream.storage import block_cache
from tilestream.storage.block_cache import BlockCache
from tilestream.storage.byte_ranges import ByteRanges
from tilestream.storage.indexed_file import IndexedFile

SAMPLER = ts.UniformSampler(steps=3)


@pytest.fixture
def opened(monkeypatch):
    names, original = [], Slide.__init__
    monkeypatch.setattr(
        Slide, "__init__", lambda self, path, *rest: names.append(path.stem) or original(self, path, *rest)
    )
    return names


def test_a_warm_start_opens_no_slide_and_draws_the_same(six_slides, tmp_path, opened):
    options = {"stain": "vahadane", "cache": ts.CacheSettings(plan_cache=tmp_path)}
    cold = stream(six_slides, SAMPLER, **options)
    expected = tiles(cold)
    assert sorted(opened) == list("abcdef")
    warm = stream(six_slides, SAMPLER, **options)
    assert (tiles(warm), warm.reports, len(opened)) == (expected, cold.reports, 6)


def test_a_plan_is_made_again_when_its_file_its_settings_or_itself_changes(six_slides, tmp_path, opened):
    path, cache = shutil.copy(six_slides[0], tmp_path), ts.CacheSettings(plan_cache=tmp_path / "plans")
    before = tiles(stream(path, SAMPLER, cache=cache))
    (plan,) = cache.plan_folder.iterdir()
    os.truncate(plan, plan.stat().st_size - 8)
    assert tiles(stream(path, SAMPLER, cache=cache)) == before
    for options in ({"overlap": 0.5}, {"max_background": 0.1}, {"stain": "vahadane"}, {"mpp": 2.0}):
        assert tiles(stream(path, SAMPLER, cache=cache, **options)) != before
    shutil.copy(six_slides[1], path)
    assert tiles(stream(path, SAMPLER, cache=cache)) == tiles(stream(six_slides[1], SAMPLER, cache=cache))
    assert len(opened) == 8


@pytest.mark.parametrize("name", ["plan_cache", "local_cache"])
def test_a_cache_that_cannot_be_written_is_named(six_slides, name):
    with pytest.raises(ts.InputError, match=f"`{name}`"):
        stream(six_slides, SAMPLER, cache=ts.CacheSettings(**{name: six_slides[0] / "below-a-file"})).plan()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("bytes"), np.random.default_rng(0)
    contents = [rng.bytes(size) for size in (1_000_003, 1 << 20, 700_000)]
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)
    return [IndexedFile.of(folder / str(number)) for number in range(3)], contents


def fetched(files, spans, cache):
    """Checks the bytes, and returns how many came from the files."""
    indexed, contents = files
    file_of, offsets, counts = np.array(spans, np.int64).reshape(-1, 3).T
    counts = np.minimum(counts, np.array([file.size for file in indexed])[file_of] - offsets)
    ranges = ByteRanges(offsets, counts, file_of)
    read = ranges.read(indexed, buffer := np.empty(ranges.size, np.uint8), cache)
    assert not read.errors
    for file, offset, count, start in zip(file_of, offsets, counts, ranges.starts, strict=True):
        assert buffer[start : start + count].tobytes() == contents[file][offset : offset + count]
    return read.fetched_bytes


@pytest.fixture(scope="module")
def small_cache(tmp_path_factory):
    return BlockCache(tmp_path_factory.mktemp("small"), 0.0011)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 699_999), st.integers(0, 400_000)), max_size=12))
def test_reads_through_a_cache_that_overflows_return_every_range(files, small_cache, spans):
    fetched(files, spans, small_cache)
    assert os.fstat(small_cache.descriptor).st_size <= 0.0011e9


def test_users_that_fight_over_blocks_still_get_their_own_bytes(files, tmp_path):
    def work(seed):
        cache, rng = BlockCache(tmp_path, 0.0006), np.random.default_rng(seed)
        return sum(fetched(files, rng.integers(0, (3, 600_000, 90_000), (6, 3)), cache) for _ in range(150))

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(work, range(4))) > 0


def test_ranks_share_it_damage_is_a_miss_and_the_last_removes_it(files, tmp_path):
    everything = [(number, 0, 1 << 20) for number in range(3)]
    first, second = BlockCache(tmp_path, 0.02), BlockCache(tmp_path, 0.02)
    assert fetched(files, everything, first) == sum(map(len, files[1]))
    del first
    assert fetched(files, everything, second) == 0
    os.pwrite(second.descriptor, bytes(10_000_000), 0)
    assert 0 < fetched(files, everything, second) < sum(map(len, files[1]))
    assert fetched(files, everything, second) == 0
    del second
    gc.collect()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("kind", "gigabytes", "is_cached"), [("nfs4", None, True), ("ext4", None, False), ("nfs4", 0, False)]
)
def test_by_default_only_network_storage_is_cached(six_slides, monkeypatch, kind, gigabytes, is_cached):
    expected = tiles(stream(six_slides, SAMPLER))
    monkeypatch.setattr(block_cache, "_file_system", lambda _: kind)
    source = stream(six_slides, SAMPLER, cache=ts.CacheSettings(local_cache_gb=gigabytes))
    assert tiles(source) == expected
    source.step, before = 0, source.plan().fetched_bytes
    assert tiles(source) == expected
    assert (source.plan().fetched_bytes == before) == is_cached
