"""What the host does once and not twice: planning, decoding, waiting for the device, and copying."""

import errno
import os
import shutil
import threading
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tilestream as ts
from tests.support.files import collect, jpeg, openslide_region, tiles_of, write_encoded, write_tiff
from tests.support.outlines import feature, ring, write
from tilestream.cohorts.slide_list import SlideSource
from tilestream.core.devices import Device, Download
from tilestream.demo.slides import write_slide
from tilestream.slides.decoding.jpeg import decode_tile
from tilestream.stream import chunks, plan, plan_cache, windows
from tilestream.tiling.tissue.result import Tissue
from tilestream_kernels import runtime


def record_calls(monkeypatch, owner, name, log, entry=lambda *arguments: arguments):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: log.append(entry(*arguments)) or original(*arguments))
    return log


@pytest.fixture
def overviews(monkeypatch, tmp_path):
    """Has an entry for each slide that was planned, with an empty plan cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return record_calls(monkeypatch, plan, "read_overview", [])


def timeless(report):
    return asdict(report) | {"seconds": 0}


@pytest.mark.parametrize("options", [{"stain": "vahadane"}, {"max_background": 0.1, "mpp": 2}, {"size": 2000}])
def test_a_second_pass_uses_the_stored_plan_and_gives_the_same(slide_file, overviews, options):
    def one_pass():
        stream = ts.TileStream(slide_file, **{"size": 64, "device": "cpu"} | options)
        tiles = [(batch.images.numpy(), batch.coords.numpy(), batch.focus.numpy()) for batch in stream]
        return tiles, timeless(stream.reports[0])

    np.testing.assert_equal(one_pass(), one_pass())
    assert len(overviews) == 1


def test_a_stored_plan_serves_another_device(slide_file, overviews, kernel_device):
    on_cpu, in_kernels = (collect(slide_file, size=64, mpp=2, device=device) for device in ("cpu", kernel_device))
    np.testing.assert_equal(on_cpu[:2], in_kernels[:2])
    assert (len(overviews), on_cpu[2].decoder, in_kernels[2].decoder) == (1, "cpu-jpeg", "gpu-jpeg")


def test_a_changed_slide_setting_or_function_is_planned_again(tmp_path, scene, overviews):
    path = write_slide(tmp_path / "a.svs", scene, 0.5)
    before = collect(path)[1]
    write_slide(path, scene[:, :800], 0.5)
    assert collect(path)[1][:, 0].max() < 800 - 255 < before[:, 0].max()
    assert len(collect(path, overlap=0.5)[1]) > len(collect(path)[1])
    assert len(overviews) == 3
    for corner in ([0, 0], [300, 400]):
        assert collect(path, tiles_of=lambda _, corner=corner: ([corner], 256))[1].tolist() == [corner]


def test_edited_annotations_and_masks_are_planned_again(slide_file, tmp_path, overviews):
    for option in ("annotations", "masks"):
        stream = ts.TileStream(slide_file, device="cpu", **{option: write(tmp_path / option / "scene.geojson", [])})
        for x in (512, 768):
            write(tmp_path / option / "scene.geojson", feature(ring(x, 512, x + 256, 768)))
            assert [batch.coords.tolist() for batch in stream] == [[[x, 512]]]


def test_a_slide_that_is_edited_while_it_is_planned_leaves_no_plan(slide_file, tmp_path, overviews, monkeypatch):
    write(file := tmp_path / "scene.geojson", feature(ring(512, 512, 768, 768)))
    original = file.read_bytes()
    with monkeypatch.context() as patch:
        record_calls(patch, plan, "read_overview", [], lambda *_: write(file, feature(ring(768, 512, 1024, 768))))
        assert collect(slide_file, annotations=file)[1].tolist() == [[768, 512]]
    file.write_bytes(original)
    assert collect(slide_file, annotations=file)[1].tolist() == [[512, 512]]


def test_a_folder_whose_inner_file_is_rewritten_has_another_plan(slide_file, tmp_path):
    (chunk := tmp_path / "a.zarr" / "0" / "0").parent.mkdir(parents=True)
    plans, paths = plan_cache.PlanCache(ts.CacheSettings(), ts.TileStream(slide_file).config), []
    for content in (b"first", b"second"):
        chunk.write_bytes(content)
        paths.append(plans._path(SlideSource(tmp_path / "a.zarr"), 0.5, ".grid"))
    assert all(paths) and paths[0] != paths[1]


@pytest.mark.parametrize("sampler", [None, ts.UniformSampler(steps=2)])
@pytest.mark.parametrize("fault", ["read-only", "full", "no home"])
def test_a_plan_cache_that_cannot_be_written_fails_no_job(six_slides, tmp_path, monkeypatch, caplog, sampler, fault):
    def images(folder):
        cache = ts.CacheSettings(plan_cache=folder)
        stream = ts.TileStream(six_slides[:2], 64, 2, sampler=sampler, batch_size=8, device="cpu", cache=cache)
        return torch.cat([batch.images for batch in stream])

    def fail(*_, **__):
        number = errno.ENOSPC if fault == "full" else errno.EROFS
        raise OSError(number, os.strerror(number))

    expected, folder = images(tmp_path / "good"), tmp_path / "bad"
    if fault == "full":
        monkeypatch.setattr(os, "fsync", fail)
    elif fault == "no home":
        folder = "~no-such-user/plans"
    else:
        monkeypatch.setattr(Path, "mkdir", fail)
    assert torch.equal(images(folder), expected)
    assert fault == "no home" or "cannot store plans in" in caplog.text
    assert not list(tmp_path.glob("bad/*"))


def test_only_a_chosen_plan_folder_is_refused_for_being_a_file(slide_file, tmp_path, overviews):
    (tmp_path / "cache").touch()
    assert collect(slide_file)[2].status == "done"
    with pytest.raises(ts.InputError, match="cannot store plans"):
        collect(slide_file, cache=ts.CacheSettings(plan_cache=tmp_path / "cache" / "plans"))


def test_the_default_folder_loses_old_plans_and_keeps_to_its_limit(slide_file, overviews, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_GRID_BYTES", 2500)
    (folder := ts.CacheSettings().plan_folder).mkdir(parents=True)
    ages = {"a.grid": 1, "b.plan": 2, "c.grid": 3, "d.grid": 4, "e.plan": 89, "f.plan": 91, "notes.txt": 200}
    for name, days in ages.items():
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (time.time() - days * 86400,) * 2)
    collect(slide_file)
    assert [name for name in ages if not (folder / name).exists()] == ["d.grid", "f.plan"]
    (own,) = (path for path in folder.iterdir() if path.name not in ages)
    os.utime(own, (0, 0))
    collect(slide_file)
    assert len(overviews) == 1 and own.stat().st_mtime > time.time() - 600


@pytest.mark.parametrize("options", [{"max_background": 0.2}, {"tiles_of": lambda _: ([[512, 512]], 256)}])
def test_the_masks_are_measured_once_and_the_stain_fit_is_the_same(slide_file, overviews, monkeypatch, options):
    expected = collect(slide_file, stain="vahadane")[2]
    measured = record_calls(monkeypatch, Tissue, "fractions", [])
    report = collect(slide_file, stain="vahadane", **options)[2]
    assert (len(measured), report.stains, report.stain_peaks) == (5, expected.stains, expected.stain_peaks)


def test_keep_takes_a_data_frame(slide_file):
    for x in (512, 768):
        table = pd.DataFrame({"slide_id": ["scene"], "x": [x], "y": [512]})
        assert collect(slide_file, keep=table)[1].tolist() == [[x, 512]]


@pytest.mark.parametrize(("progressive", "crops"), [((), 1), ((1, 6), 2)])
def test_a_chunk_queues_every_kernel_before_it_waits(kernel_device, tmp_path, tissue, monkeypatch, progressive, crops):
    streams = [jpeg(tile, "420", progressive=n in progressive) for n, tile in enumerate(tiles_of(tissue))]
    path = write_encoded(tmp_path / "a.tif", tissue.shape, streams)
    spec = windows.CropSpec(ts.open_slide(path).layer(0), 300, (255, 255, 255))
    log = record_calls(monkeypatch, runtime, "run", [], lambda _, kernel, *__: kernel)
    record_calls(monkeypatch, Download, "result", log, lambda _: "wait")
    # The window hangs over the slide's right edge, and the other one covers the progressive tiles.
    corners = np.array([[800, 100], [250, 100]])
    images = windows.render(windows.Windows.join([(spec, corners)]), 300, "bilinear", kernel_device).images
    assert log[:6] == ["parse", "huffman", "idct", "colour", "crop", "wait"] and log.count("crop") == crops
    expected = np.pad(openslide_region(path, 0, 0, 1000, 700), [(0, 0), (0, 100), (0, 0)], constant_values=255)
    np.testing.assert_array_equal(images.cpu(), [expected[y : y + 300, x : x + 300] for x, y in corners])


def test_a_chunk_of_several_slides_lists_its_source_tiles_once(tmp_path, slide_file, monkeypatch):
    paths = [shutil.copy(slide_file, tmp_path / f"{name}.svs") for name in "abc"]
    listings = record_calls(monkeypatch, windows, "_list_sources", [])
    images, _, _ = collect(paths, device="cpu")
    assert len(listings) == 3
    np.testing.assert_array_equal(images, np.concatenate([collect(slide_file, device="cpu")[0]] * 3))


def test_the_next_chunks_are_read_while_every_stream_is_busy(slide_file, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_pixels", lambda *_: 100_000)
    reads, read_ahead, render = [], threading.Event(), chunks.render
    record_calls(monkeypatch, windows, "read_stored", reads, lambda *_: len(reads) >= 3 and read_ahead.set())
    monkeypatch.setattr(chunks, "render", lambda *arguments: read_ahead.wait(30) and render(*arguments))
    assert collect(slide_file, device="cpu")[2].status == "done"


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_dropped_tiles_are_left_out_of_batches_of_any_size(device, tmp_path, tissue, batch_size):
    pixels = tissue[:384, :512].copy()
    has_no_detail = np.random.default_rng(0).random((6, 8)) < 0.2
    pixels[has_no_detail.repeat(64, axis=0).repeat(64, axis=1)] = (200, 120, 180)
    path, options = write_tiff(tmp_path / "a.tif", pixels), {"size": 64, "max_background": 1, "min_focus": 0.01}
    images, coords, _ = collect(path, batch_size=batch_size, device=device, **options)
    np.testing.assert_array_equal(coords, 64 * np.argwhere(~has_no_detail)[:, ::-1])
    np.testing.assert_array_equal(images, [pixels[y : y + 64, x : x + 64] for x, y in coords])


def test_planners_that_run_together_have_their_own_streams(monkeypatch):
    lanes = record_calls(monkeypatch, Device, "side_stream", [], lambda _, lane: lane)
    device = Device(torch.device("cpu"), kernels=False)
    with plan._own_stream(device), plan._own_stream(device):
        pass
    with plan._own_stream(device):
        pass
    assert lanes[0] != lanes[1] and lanes[2] in lanes[:2]


def test_a_scan_marker_within_a_header_is_not_taken_for_the_scan(tissue):
    plain = jpeg(tissue[:64, :64], "420")
    commented = plain[:2] + b"\xff\xfe\x00\x08\xff\xda\x00\x0c\x00\x00" + plain[2:]
    np.testing.assert_array_equal(*(decode_tile(each, b"", True, (64, 64)) for each in (plain, commented)))
