"""JPEG 2000 slides through streams, on a grid and at random."""

import json

import numpy as np
import pytest

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import (
    collect,
    difference,
    jpeg,
    openslide_region,
    resize_tiles,
    tiles_of,
    write_encoded,
    write_tiff,
)
from tests.support.jpeg2000 import Spliced, encode, from_ycbcr, to_ycbcr

STREAMS = {
    "33005": (33005, lambda tile: encode(tile, layers=3, progression="RPCL")),
    "33003-422": (33003, lambda tile: Spliced.of(to_ycbcr(tile), "422").stream()),
    "33003-420": (33003, lambda tile: Spliced.of(to_ycbcr(tile), "420").stream()),
    "lossless": (33005, lambda tile: encode(tile, lossless=True)),
}


def write(path, pixels, code, make, side=128, **options):
    tiles = map(make, tiles_of(pixels, side))
    options = {"description": "Aperio Image Library\n|MPP = 0.5", "photometric": "rgb"} | options
    return write_encoded(path, pixels.shape, tiles, side, compression="jpeg2000", tags={"Compression": code}, **options)


@pytest.fixture(scope="module")
def slides(tmp_path_factory, tissue):
    folder = tmp_path_factory.mktemp("jpeg2000")
    return {name: write(folder / f"{name}.svs", tissue[:300, :400], *how) for name, how in STREAMS.items()}


@pytest.mark.parametrize("sampler", [None, ts.UniformSampler(steps=2, jitter=True)])
def test_one_batch_mixes_every_kind_with_jpeg(device, slides, slide_file, sampler):
    paths = [*slides.values(), slide_file]
    stream = ts.TileStream(paths, 96, sampler=sampler, batch_size=100, device=device)
    for batch in stream:
        for slide, (x, y), image in zip(batch.slide, batch.coords.tolist(), batch.images.cpu(), strict=True):
            is_exact = paths[slide].stem in ("lossless", "scene")
            assert difference(image, openslide_region(paths[slide], x, y, 96, 96)) <= (0 if is_exact else 2)
    where = "gpu" if device.kernels else "cpu"
    found = [(report.decoder, report.declined_tiles, report.tiles > 0) for report in stream.reports.values()]
    assert found == [(f"{where}-jpeg2000", 0, True)] * 4 + [(f"{where}-jpeg", 0, True)]


def test_plain_tiff_follows_its_photometric_tag(device, tmp_path, tissue):
    samples = to_ycbcr(tissue[:160, :240])
    options = {"side": 80, "description": "", "photometric": "ycbcr", "subsampling": (1, 1)}
    path = write(tmp_path / "a.tif", samples, 34712, lambda tile: encode(tile, True, boxed=True, mct=False), **options)
    assert difference(ts.open_slide(path).read(0, 0, 240, 160, device=device).cpu(), from_ycbcr(samples)) <= 1


def test_what_the_kernels_lack_goes_to_the_cpu_and_is_counted(device, tmp_path, tissue):
    pixels = tissue[:256, :384]
    path = write(tmp_path / "a.svs", pixels, 33005, lambda tile: encode(tile, lossless=True, tile_size=(64, 64)))
    images, coords, report = collect(path, size=128, device=device)
    np.testing.assert_array_equal(images, [pixels[y : y + 128, x : x + 128] for x, y in coords])
    assert (report.tiles, report.declined_tiles) == (6, 6 * device.kernels)


def test_inspect_says_which_decoder_and_why(slides, tmp_path, tissue):
    pixels = tissue[:256, :256]
    paths = [
        slides["33003-422"],
        write(tmp_path / "a.svs", pixels, 33005, lambda tile: encode(tile, tile_size=(64, 64))),
        write_encoded(tmp_path / "b.tif", pixels.shape, [jpeg(pixels, progressive=True)], subsampling=(1, 1)),
        write_tiff(tmp_path / "c.tif", pixels),
    ]
    found = json.loads(tilestream("inspect", *paths, "--json").out)
    assert [each["decoder"]["gpu"] for each in found] == ["gpu-jpeg2000", "cpu-jpeg2000", "cpu-jpeg", "cpu-deflate"]
    causes = ["kernels decode", "kernels lack", "kernels lack", "this is deflate"]
    assert all(each["decoder_reasons"][0].endswith(cause) for each, cause in zip(found, causes, strict=True))


def test_a_truncated_tile_is_dropped_and_listed(device, tmp_path, tissue):
    path = resize_tiles(write(tmp_path / "a.svs", tissue[:640], 33005, encode, side=64), [17], 0.8)
    _, coords, report = collect(path, size=64, device=device, max_background=1)
    assert (report.status, report.damaged_coords, len(coords)) == ("done", [[64, 64]], 149)
