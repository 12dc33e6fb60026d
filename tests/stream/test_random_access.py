"""TileStream with a sampler."""

import os
import pickle
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from PIL import Image

import tilestream as ts
from tests.support.files import collect, difference, openslide_region, overwrite_tile, write_tiff
from tests.support.outlines import feature, ring, write
from tilestream.demo.slides import write_slide
from tilestream.stream import chunks
from tilestream.tiling.tissue import detection


def stream(slides, sampler, **options):
    return ts.TileStream(
        slides, sampler=sampler, **{"size": 64, "mpp": 1.0, "batch_size": 16, "device": "cpu"} | options
    )


def tiles(batches):
    return [
        (int(slide), *map(int, xy), image.cpu().numpy().tobytes())
        for batch in batches
        for slide, xy, image in zip(batch.slide, batch.coords, batch.images, strict=True)
    ]


def assert_pixels_are_openslides(batches, paths):
    for slide, x, y, pixels in tiles(batches):
        assert pixels == openslide_region(paths[slide], x, y, 64, 64).tobytes()


@pytest.mark.parametrize("sampler", [ts.UniformSampler(steps=3), ts.TwoLevelSampler(4, steps=3, jitter=True)])
def test_random_tiles_are_openslides(device, six_slides, tmp_path, tissue, sampler):
    paths = [*six_slides[:3], write_tiff(tmp_path / "lossless.tif", tissue, 1.0)]
    batches = list(stream(paths, sampler, device=device))
    assert [(batch.step, batch.images.shape) for batch in batches] == [(step, (16, 64, 64, 3)) for step in range(3)]
    assert_pixels_are_openslides(batches, paths)
    assert any(x % 64 for _, x, _, _ in tiles(batches)) == sampler.jitter


@pytest.mark.parametrize("stain", ["vahadane", "vahadane-per-tile"])
def test_they_are_the_tiles_that_embedding_sees(device, six_slides, stain):
    options = {"size": 40, "mpp": 3.0, "overlap": 0.25, "stain": stain, "device": device}
    images, coords, _ = collect(six_slides[0], **options)
    on_grid = dict(zip(map(tuple, coords.tolist()), images, strict=True))
    drawn = tiles(stream(six_slides[0], ts.UniformSampler(steps=2), **options))
    assert sum(on_grid[x, y].tobytes() == pixels for _, x, y, pixels in drawn if (x, y) in on_grid) >= 31


@pytest.mark.parametrize("jitter", [False, True])
def test_no_batch_holds_background(six_slides, jitter):
    source = stream(six_slides, ts.UniformSampler(steps=20, jitter=jitter), batch_size=64)
    background = torch.cat([(batch.images.amin(dim=3) > 228).float().mean(dim=(1, 2)) for batch in source])
    assert 0.7 < background.max() < 0.92
    assert source.reports[0].tiles == pytest.approx(collect(six_slides[0], size=64, mpp=1.0)[2].tiles, rel=0.05)


def test_several_pixel_sizes(six_slides):
    batch = next(iter(stream(six_slides, ts.UniformSampler(), mpp=[1.0, 2.0], batch_size=32)))
    assert set(batch.mpp.tolist()) == {1.0, 2.0}
    for slide, (x, y), mpp, image in zip(batch.slide, batch.coords.tolist(), batch.mpp, batch.images, strict=True):
        region = Image.fromarray(openslide_region(six_slides[slide], x, y, int(64 * mpp), int(64 * mpp)))
        assert difference(image, region.resize((64, 64), Image.Resampling.BILINEAR)) <= 1


def test_annotations_hold_and_an_edit_is_noticed(six_slides, tmp_path):
    for left in (200, 600):
        write(tmp_path / "a.geojson", feature(ring(left, 200, left + 300, 700), name="Tumor"))
        source = stream(six_slides[0], ts.UniformSampler(steps=5, jitter=True), annotations=tmp_path)
        assert all(left <= x + 32 <= left + 300 for _, x, _, _ in tiles(source))


def test_cached_plans_are_not_used_for_another_detector(six_slides, tmp_path, monkeypatch):
    def planned(**options):
        source = stream(six_slides[0], ts.UniformSampler(), cache=ts.CacheSettings(plan_cache=folder), **options)
        source.plan()
        return source.reports[0]

    folder, file = tmp_path / "plans", tmp_path / "own.py"
    built_in = planned()
    monkeypatch.setattr(detection, "DETECTOR", "newer")
    assert planned().tissue_detector == "newer" != built_in.tissue_detector
    counts = []
    for rule in ("overview[..., 0] >= 0", "overview[..., 1] < 200"):
        file.write_text(f"def segment(overview, mpp):\n    return {rule}\n")
        counts.append(planned(segmenter=f"{file}:segment").tiles)
    assert counts[0] == (1100 // 64) * (900 // 64) > counts[1]
    assert planned(segmenter=lambda overview, mpp: overview[..., 0] >= 0).tiles == counts[0]
    assert [path.suffix for path in folder.iterdir()] == [".plan"] * 4


def test_passes_continue_and_a_step_resumes_them_in_chunks_of_any_size(six_slides, monkeypatch):
    sampler = ts.TwoLevelSampler(2, steps=4, jitter=True, seed=3)
    whole = stream(six_slides, sampler)
    first, second = tiles(whole), tiles(whole)
    assert first != second and whole.step == 8
    monkeypatch.setattr(chunks, "_CPU_PIXELS", 200_000)
    resumed = stream(six_slides, sampler)
    resumed.step = 4
    assert tiles(resumed) == second


def test_damaged_tiles_are_replaced_reported_and_replaced_alike_on_resuming(device, six_slides, tmp_path):
    paths = [shutil.copy(path, tmp_path) for path in six_slides[:2]]
    overwrite_tile(tmp_path / "a.svs", 7, 3000, b"\xff\xd9" * 40)
    source, resumed = (stream(paths, ts.TwoLevelSampler(2, steps=steps), device=device) for steps in (6, 3))
    resumed.step = 3
    with pytest.warns(UserWarning, match=r"a: (the tile at \(\d+, \d+\) is|over 1% of its tiles are) damaged"):
        batches = list(source)
        assert tiles(resumed) == tiles(batches[3:])
    assert all(len(set(tiles([batch]))) == 16 for batch in batches)
    assert_pixels_are_openslides(batches, six_slides)
    assert not any(slide == 0 and 416 < x < 720 and 176 < y < 480 for slide, x, y, _ in tiles(batches))
    assert source.reports[0].damaged_tiles > 0 == source.reports[1].damaged_tiles
    assert all(batch.slide.sum() == 8 for batch in batches)
    assert source.reports[0].reason.startswith("over 1%")


@pytest.mark.parametrize("sampler", [ts.UniformSampler(steps=6), ts.TwoLevelSampler(2, steps=6, pool=2, pool_steps=1)])
def test_unreadable_slides_are_replaced_until_none_is_left(six_slides, tmp_path, sampler):
    paths = [tmp_path / path.name for path in six_slides[:5]]
    for original, path in zip(six_slides, paths, strict=False):
        shutil.copy(original, path)
    paths[0].write_bytes(b"")
    source = stream(paths, sampler)
    with pytest.warns(UserWarning) as caught:
        source.plan()
        paths[1].unlink(), os.truncate(paths[2], 5000)
        batches = list(source)
    assert sorted(str(each.message)[:19] for each in caught) == [
        "a: the file is empt",
        "b: cannot read the ",
        "c: the file changed",
    ]
    assert {slide for slide, *_ in tiles(batches)} == {3, 4} and len(tiles(batches)) == 96
    assert_pixels_are_openslides(batches, paths)
    paths[3].unlink(), paths[4].unlink()
    with warnings.catch_warnings(action="ignore"), pytest.raises(ts.SlideError, match="too few slides can be read"):
        list(source)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sampler": ts.TwoLevelSampler(8)}, "`slides_per_batch` is 8, but only 6"),
        ({"sampler": ts.TwoLevelSampler(3)}, "`slides_per_batch=3` does not divide a batch of 16"),
        ({"sampler": "uniform"}, "not a sampler"),
        ({"sampler": None, "mpp": [1, 2]}, "with a sampler"),
        ({"sampler": ts.UniformSampler(), "mpp": [1, -2]}, "`mpp`"),
        ({"sampler": ts.UniformSampler(), "mpp": [1, 0.25]}, "no slide has a tile at 0.25 µm/px; .: its pixels"),
        ({"sampler": ts.UniformSampler(), "size": 512}, "too few for a batch of 16"),
        ({"sampler": ts.UniformSampler(), "size": 2048}, "to draw; a: the slide is smaller .* spans 2,048 of its"),
    ],
)
def test_what_cannot_be_drawn_is_refused_by_name(six_slides, options, named):
    with pytest.raises(ts.InputError, match=named):
        next(iter(stream(six_slides, **options)))


def test_forked_workers_draw_what_their_parent_does(six_slides):
    class Parts(torch.utils.data.IterableDataset):
        def __iter__(self):
            source.step = torch.utils.data.get_worker_info().id
            yield tiles([next(iter(source))])

    source = stream(six_slides, ts.UniformSampler(steps=4, rank=0, ranks=1))
    expected = tiles(source)
    with warnings.catch_warnings(action="ignore"):
        loader = torch.utils.data.DataLoader(Parts(), None, num_workers=4, collate_fn=list, timeout=60)
        assert [tile for part in loader for tile in part] == expected


def test_it_is_a_dataset_that_refuses_to_be_copied_into_workers(six_slides):
    source = stream(six_slides, ts.UniformSampler(steps=2))
    loader = torch.utils.data.DataLoader(source, batch_size=None)
    assert [batch.step for batch in loader] == [0, 1] and len(loader) == 2
    assert tiles(pickle.loads(pickle.dumps(source))) == tiles(source)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ts.InputError, match="use num_workers=0"):
        list(torch.utils.data.DataLoader(source, batch_size=None, num_workers=1))


SOAK = """
import os, resource, sys, warnings, tilestream as ts
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
warnings.simplefilter("ignore")
stream = ts.TileStream(sys.argv[1], 32, 1.0, sampler=ts.UniformSampler(steps=8), batch_size=100, device="cpu")
for _ in range(6):
    assert sum(map(len, stream)) == 800
    print(int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) // 1024)
assert all(report.tiles and "cannot" not in report.reason for report in stream.reports.values())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_more_slides_than_open_files_in_flat_memory(tmp_path, tissue):
    kinds = [
        write_slide(tmp_path / "jpeg.svs", tissue[:240, :480], 1.0),
        overwrite_tile(write_slide(tmp_path / "damaged.svs", tissue[:240, :480], 1.0), 1, 3000, b"\xff\xd9"),
        tmp_path / "flat.png",
    ]
    Image.fromarray(tissue[:64, :64]).save(kinds[2], dpi=(25_400, 25_400))
    for number in range(330):
        os.link(kinds[number % 3], tmp_path / f"{number}{kinds[number % 3].suffix}")
    megabytes = list(map(int, subprocess.check_output([sys.executable, "-c", SOAK, tmp_path]).split()))
    assert megabytes[-1] < max(megabytes[:3]) + 150
