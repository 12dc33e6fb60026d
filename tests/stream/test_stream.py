import gc
import inspect
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import asdict, fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from PIL import Image

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import (
    collect,
    jpeg,
    openslide_region,
    read_all,
    resize_tiles,
    tiles_of,
    write_encoded,
    write_tiff,
)
from tilestream.core.host_memory import host_bytes
from tilestream.demo.slides import write_large_slide, write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.stream import chunks
from tilestream.stream.tile_stream import stream_events
from tilestream.tiling.settings import TileSettings
from tilestream.tiling.tissue.detection import DETECTOR


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "chunk_pixels", lambda *_: 600_000)


def assert_openslides(path, images, coords, span=None, filter=Image.Resampling.BILINEAR):
    whole, size = openslide_region(path, 0, 0, *(coords.max(axis=0) + 4096).tolist()), images.shape[1]
    for image, (x, y) in zip(images, coords, strict=True):
        window = Image.fromarray(whole[y : y + (span or size), x : x + (span or size)])
        np.testing.assert_array_equal(image, window.resize((size, size), filter))


def test_tiles_are_openslides(device, slide_file, small_chunks):
    images, coords, report = collect(slide_file, device=device)
    assert_openslides(slide_file, images, coords)
    assert (report.status, report.tiles, report.declined_tiles) == ("done", len(images), 0)
    assert report.decoder == ("gpu-jpeg" if device.kernels else "cpu-jpeg")
    assert coords.dtype == np.int64


def test_real_tiles_are_openslides(device, real_data):
    path = real_data / "slides" / "CMU-1-Small-Region.svs"
    images, coords, report = collect(path, device=device)
    assert_openslides(path, images, coords)
    assert (report.mpp, report.declined_tiles) == (0.499, 0)


@settings(max_examples=10)
@given(st.integers(40, 90), st.floats(0.5, 1.8), st.sampled_from([0, 0.25]), st.integers(1, 70))
def test_any_geometry_gives_a_full_grid_of_pillows_tiles(device, tmp_path_factory, tissue, size, mpp, overlap, batch):
    path = write_slide(tmp_path_factory.getbasetemp() / "geometry.svs", tissue[:330, :500], 0.5)
    options = {"size": size, "mpp": mpp, "overlap": overlap, "batch_size": batch, "max_background": 1}
    images, coords, report = collect(path, device=device, filter="bicubic", **options)
    span = round(report.tile_side)
    xs, ys = (range(0, side - span + 1, round(span * (1 - overlap))) for side in (500, 330))
    assert coords.tolist() == [[x, y] for y in ys for x in xs]
    assert report.mpp == pytest.approx(0.5 * span / size) == pytest.approx(mpp, rel=0.05)
    assert_openslides(path, images, coords, span, Image.Resampling.BICUBIC)


@pytest.mark.parametrize(
    ("slide_mpp", "mpp", "level", "side", "true_mpp"),
    [
        (0.499, 0.5, 0, 64, 0.499),
        (0.52, 0.5, 0, 64, 0.52),
        (0.2425, 0.5, 0, 128, 0.485),
        (0.2325, 0.5, 0, 138, 0.2325 * 138 / 64),
        (0.31, 0.5, 0, 103, 0.31 * 103 / 64),
        (0.26, 1.0, 1, 256, 1.04),
        (0.27, 1.0, 0, 237, 0.27 * 237 / 64),
        (0.25, 2.0, 1, 512, 2.0),
    ],
)
def test_level_and_size_follow_the_pixel_size(slide_file, slide_mpp, mpp, level, side, true_mpp):
    _, coords, report = collect(ts.open_slide(slide_file, slide_mpp), size=64, mpp=mpp, max_background=1)
    assert (report.level, report.tile_side, report.mpp) == (level, side, pytest.approx(true_mpp))
    assert coords[1].tolist() == [side, 0]


def test_a_coarser_level_gives_its_own_pixels_at_level_0_coordinates(device, slide_file):
    images, coords, _ = collect(slide_file, size=64, mpp=2, device=device)
    level = read_all(slide_file, level=1)
    np.testing.assert_array_equal(images, [level[y : y + 64, x : x + 64] for x, y in coords // 4])


def test_one_scene_at_20x_and_40x_gives_the_same_tiles(tmp_path, scene):
    fine = np.asarray(Image.fromarray(scene).resize((3200, 2600), Image.Resampling.BICUBIC))
    at_20x, at_40x = (
        collect(write_slide(tmp_path / "20.svs", scene, 0.5)),
        collect(write_slide(tmp_path / "40.svs", fine, 0.25)),
    )
    np.testing.assert_array_equal(at_20x[1] * 2, at_40x[1])
    assert np.abs(at_20x[0] - at_40x[0].astype(int)).mean() < 6


def test_upsampling_must_be_asked_for(slide_file):
    with pytest.raises(ts.SlideError, match=r"coarser than `mpp=0\.25`"):
        collect(slide_file, mpp=0.25)
    images, coords, _ = collect(slide_file, mpp=0.25, upsample=True)
    assert_openslides(slide_file, images, coords, span=128)


def test_slides_of_all_kinds_share_batches(device, tmp_path, tissue):
    pixels = tissue[:300, :520]
    paths = [
        write_slide(tmp_path / "aperio.svs", pixels, 0.5),
        write_encoded(tmp_path / "q30.tif", pixels.shape, [jpeg(t, "420", quality=30) for t in tiles_of(pixels)]),
        write_tiff(tmp_path / "zlib.tif", pixels),
        write_tiff(tmp_path / "40x.tif", tissue, 0.25, compression="jpeg", tile=(512, 512)),
    ]
    batches = list(ts.TileStream(paths, size=100, batch_size=7, device=device))
    assert [len(batch) for batch in batches] == [7] * 8 + [4]
    assert all(batch.images.device == device.memory for batch in batches)
    images, slide, coords = (
        torch.cat([getattr(b, name).cpu() for b in batches]).numpy() for name in ("images", "slide", "coords")
    )
    for index, path in enumerate(paths):
        assert_openslides(path, images[slide == index], coords[slide == index], 200 if index == 3 else 100)


def test_tiles_that_fall_back_to_the_cpu_are_counted(kernel_device, tmp_path, tissue):
    streams = [jpeg(tile, "420", progressive=n in (1, 6)) for n, tile in enumerate(tiles_of(tissue))]
    path = write_encoded(tmp_path / "a.tif", tissue.shape, streams)
    images, coords, report = collect(path, device=kernel_device)
    assert (report.tiles, report.declined_tiles, report.damaged_tiles) == (6, 2, 0)
    assert_openslides(path, images, coords)


@pytest.mark.parametrize("factors", [(1,), (1, 16)])
def test_damaged_tiles_are_dropped_and_listed_and_too_many_fail_the_slide(device, tmp_path, tissue, factors):
    path = write_tiff(tmp_path / "a.tif", tissue, factors=factors, compression="jpeg", tile=(64, 64))
    images, coords, report = collect(resize_tiles(path, [17], 0.5), size=64, device=device)
    assert (report.status, report.tiles, report.damaged_coords) == ("done", 149, [[64, 64]])
    assert [64, 64] not in coords.tolist()
    assert images.min(axis=(1, 2, 3)).max() < 200
    with pytest.raises(ts.SlideError, match=r"over 1% of its tiles are damaged \(2 of 150\)"):
        collect(resize_tiles(path, [40], 0.5), size=64, device=device)


def test_damage_in_the_overview_loses_no_tissue(tmp_path, slide_file):
    path = resize_tiles(shutil.copy(slide_file, tmp_path / "a.svs"), [0], 0.5, page=2)
    np.testing.assert_array_equal(collect(path)[1], collect(slide_file)[1])


def test_a_bad_slide_warns_and_the_others_finish(tmp_path, slide_file):
    (tmp_path / "bad.svs").touch()
    stream = ts.TileStream([tmp_path / "bad.svs", slide_file])
    with pytest.warns(UserWarning, match="bad: the file is empty"):
        assert {int(index) for batch in stream for index in batch.slide} == {1}
    assert [stream.reports[index].status for index in (0, 1)] == ["failed", "done"]


def test_a_slide_that_vanishes_after_planning_costs_only_itself(device, tmp_path, slide_file, monkeypatch):
    doomed, read = shutil.copy(slide_file, tmp_path / "doomed.svs"), chunks._read_chunk
    monkeypatch.setattr(chunks, "_read_chunk", lambda parts, **how: doomed.unlink(True) or read(parts, **how))
    with pytest.warns(UserWarning, match="doomed: cannot read the file"):
        images, _, report = collect([slide_file, doomed], size=64, mpp=2, device=device)
    assert len(images) == report.tiles > 10


def test_each_source_tile_is_decoded_about_once(tmp_path):
    stream = ts.TileStream(write_large_slide(tmp_path / "a.svs", 11_000, margin=0), device="cpu")
    assert len({tuple(xy) for batch in stream for xy in batch.coords.tolist()}) == 45 * 45
    assert 48 * 48 <= stream.reports[0].source_tiles < 1.08 * 48 * 48


def test_a_stream_repeats_exactly_and_kept_batches_stay_intact(slide_file, small_chunks):
    stream = ts.TileStream(slide_file, size=64, batch_size=10)
    first = [(batch, batch.images.clone()) for batch in stream]
    for (kept, copy), again in zip(first, stream, strict=True):
        assert torch.equal(kept.images, copy)
        assert torch.equal(again.images, copy)


def test_host_memory_is_reused_only_once_every_view_is_gone():
    size = 40 << 20
    view = host_bytes(size)[:8].numpy()
    address = view.ctypes.data
    others = [host_bytes(size) for _ in range(9)]
    assert address not in [other.data_ptr() for other in others]
    del view
    assert host_bytes(size).data_ptr() == address


def test_leaving_a_stream_early_stops_its_threads(tmp_path, slide_file, small_chunks):
    paths = [shutil.copy(slide_file, tmp_path / f"{n}.svs") for n in range(20)]
    planned, others = [], set(threading.enumerate())
    next(stream_events(ts.TileStream(paths).slides, ts.TileStream(paths).config, 2, planned.append))
    gc.collect()
    deadline = time.monotonic() + 30
    while any("feed" in thread.name or "prefetch" in thread.name for thread in {*threading.enumerate()} - others):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(planned) < 20


PEAKS = """
import sys, tilestream as ts
for slide in map(ts.open_slide, sys.argv[1:]):
    slide.read(slide.width - 600, slide.height - 600, 600, 600)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_flat_image_is_not_held_in_memory(tmp_path):
    import pyvips

    patch = pyvips.Image.new_from_array(generate_tissue(500, 500))
    paths = [tmp_path / name for name in ("small.jpg", "small.tif", "large.jpg", "large.tif")]
    for path, repeats in zip(paths, (2, 2, 20, 20), strict=True):
        patch.replicate(repeats, repeats).write_to_file(str(path))
    kilobytes = list(map(int, subprocess.check_output([sys.executable, "-c", PEAKS, *paths]).split()))
    paths[-1].unlink()
    assert kilobytes[-1] - kilobytes[1] < 3 * 10_000**2 / 1024 / 2, kilobytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "^`size`"),
        ({"mpp": float("nan")}, "^`mpp`"),
        ({"overlap": 25}, "^`overlap` must be a fraction"),
        ({"max_background": 85}, "^`max_background`"),
        ({"min_focus": 30}, "^`min_focus` must be from 0 to 1"),
        ({"min_focus": "0.3"}, "^`min_focus` must be from 0 to 1"),
        ({"stain": "macenko"}, "^`stain` must be one of"),
        ({"slide_mpp": 0}, "^`slide_mpp`"),
        ({"batch_size": 0}, "^`batch_size`"),
        ({"device": "tpu"}, "unknown device"),
        ({"stain": "vahadane", "stain_target": "absent.png"}, "absent.png"),
    ],
)
def test_bad_settings_are_refused_by_name(slide_file, options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.TileStream(slide_file, **options)


def test_a_command_names_flags_in_the_streams_errors(slide_file, tmp_path):
    ended = tilestream("pretrain", slide_file, "--out", tmp_path, "--slides-per-batch", 2, "--device", "cpu")
    assert "--slides-per-batch is 2, but only 1" in ended.err


def test_every_tile_setting_is_a_documented_keyword_that_reaches_the_stream(slide_file, tmp_path, tissue):
    keywords = inspect.signature(ts.TileStream).parameters
    assert {field.name for field in fields(TileSettings)} <= keywords.keys()
    assert all(f"\n    {name}: " in inspect.getdoc(ts.TileStream) for name in keywords)
    assert ts.TileStream(slide_file).config.settings == TileSettings()
    changed = TileSettings(
        size=99,
        mpp=2,
        overlap=0.5,
        max_background=0.1,
        stain="vahadane",
        frame="slide",
        slide_mpp=1,
        upsample=True,
        icc=True,
        reader="openslide",
        scale="exact",
    )
    assert ts.TileStream(slide_file, **asdict(changed)).config.settings == changed


def test_a_segmenter_replaces_the_detector_and_is_named_in_the_report(slide_file):
    def top_half(overview, mpp):
        mask = np.zeros(overview.shape[:2], bool)
        mask[: len(mask) // 2] = True
        return mask

    (_, everywhere, built_in), (_, coords, own) = (collect(slide_file, size=64, segmenter=f) for f in (None, top_half))
    assert coords[:, 1].max() < 650 < everywhere[:, 1].max()
    assert built_in.tissue_detector == DETECTOR and "top_half@" in own.tissue_detector
    assert built_in.left_out_fraction < 0.05 and 0.3 < own.left_out_fraction < 0.7
    assert built_in.folded_fraction == 0 and built_in.stain_strength > 0.4


def test_an_open_slide_keeps_its_options(tmp_path, tissue):
    slide = ts.open_slide(write_tiff(tmp_path / "a.tif", tissue, mpp=None), slide_mpp=0.5, reader="openslide")
    report = collect(slide)[2]
    assert (report.slide_mpp, report.decoder) == (0.5, "openslide")


@given(
    st.sampled_from([1, 2, 7, 40, 300]),
    st.sampled_from([1, 3, 33, 700]),
    st.sampled_from([0.1, 0.5, 8, 30]),
    st.integers(0, 3),
)
def test_any_sliver_of_an_image_ends_done_or_empty(tmp_path_factory, scene, height, width, mpp, look):
    noise = np.random.default_rng(0).integers(0, 256, scene.shape, np.uint8)
    pixels = [scene, scene[500:], noise, 0 * scene][look][:height, :width]
    Image.fromarray(pixels).save(path := tmp_path_factory.getbasetemp() / "sliver.png")
    stream = ts.TileStream(ts.open_slide(path, mpp), size=16, mpp=mpp, stain="vahadane", device="cpu")
    stream.config = replace(stream.config, draws_masks=True)
    *batches, job = stream.events()
    assert job.report.status == ("done" if batches else "empty")
    assert job.picture.with_tiles(np.zeros((1, 2), int), 16).startswith(b"\xff\xd8")
    assert job.outline.geojson().startswith(b'{"type":"FeatureCollection"')


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, lambda pairs: np.array(pairs, float)])
def test_every_given_tile_is_delivered_in_order(slide_file, scene, container):
    pairs = [(700, 600), (0, 0), (1500, 1200), (700, 600), (0, 1200)]  # Three of them are background.
    (batch,) = ts.TileStream(slide_file, size=64, tiles_of=lambda _: (container(pairs), 64), device="cpu")
    assert batch.coords.tolist() == [list(pair) for pair in pairs]
    for image, (x, y) in zip(batch.images.numpy(), pairs, strict=True):
        assert np.abs(image.astype(int) - scene[y : y + 64, x : x + 64]).mean() < 6


def test_given_tiles_are_filtered_when_max_background_is_passed(slide_file):
    tiles = [(0, 0), (700, 600)], 64
    (batch,) = ts.TileStream(slide_file, size=64, tiles_of=lambda _: tiles, max_background=0.5, device="cpu")
    assert batch.coords.tolist() == [[700, 600]]


@pytest.mark.parametrize("tiles", [[(0, 0), (64, 0), (128, 0)], ([1, 2, 3], 64), ([(0, np.nan)], 64), ([(0, 0)], 0)])
def test_malformed_given_tiles_are_refused(slide_file, tiles):
    with pytest.raises(ts.InputError, match="tiles_of must return"):
        list(ts.TileStream(slide_file, size=64, tiles_of=lambda _: tiles, device="cpu"))
