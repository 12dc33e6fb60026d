"""Whatever reads a run's tiles again normalises them with the stain fit that the run stored."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tilestream as ts
from tests.support.files import collect, difference
from tilestream.core.devices import CPU
from tilestream.runs.feed import TileAppearance, TileFeed
from tilestream.runs.pixels import RunPixels


@pytest.fixture
def run(six_slides, tmp_path):
    return ts.tile(six_slides[0], tmp_path / "run", size=64, mpp=2, stain="vahadane", workers=0, device="cpu")


def with_record(run, **changes):
    path = run.record_path("a")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return ts.open_run(run.path)


def fed_tiles(run, **appearance):
    """The first tiles of the run, as the feed's three kinds of stream give them."""
    coords = run.coords("a")[:8]
    feed = TileFeed(RunPixels(run), {"a": coords}, replace(TileAppearance.of(run, 64), **appearance), CPU)
    for (batch,) in (feed.every(), feed.sample(8), feed.epochs(8, 8, seed=0)):
        yield batch.images.numpy()[[batch.coords.tolist().index(xy) for xy in coords.tolist()]]


def test_a_feed_uses_the_stored_fit_and_not_a_new_one(run, six_slides):
    fitted = collect(six_slides[0], size=64, mpp=2, stain="vahadane", device="cpu")[0][:8]
    for images in fed_tiles(run):
        np.testing.assert_array_equal(images, fitted)

    # The plans of the streams above are in the cache, and must not be used for another fit.
    edited = with_record(run, stain_peaks=[0.5, 3.0], glass=[230, 225, 235])
    expected = RunPixels(edited).tiles(["a"] * 8, run.coords("a")[:8], normalised=True)
    assert np.abs(expected.astype(int) - fitted).mean() > 10
    for images in fed_tiles(edited):
        assert difference(images, expected) <= 1

    scanned = collect(six_slides[0], size=64, mpp=2, device="cpu")[0][:8]
    for images in fed_tiles(with_record(run, stain_flag="not-h&e")):
        np.testing.assert_array_equal(images, scanned)


def test_a_fit_of_other_colours_or_no_fit_is_not_offered(run):
    def fit(run, icc):
        return TileFeed(RunPixels(run), {"a": None}, replace(TileAppearance.of(run, 64), icc=icc), CPU).stain_fit("a")

    assert fit(run, icc=False).peaks.tolist() == [run.usable_record("a")["stain_peaks"]]
    assert fit(run, icc=True) is None
    assert fit(with_record(run, stains=None, stain_peaks=None), icc=False) is None
