"""The focus score, the blurred fraction of a slide, and `min_focus`."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import tilestream as ts
from tests.support.files import collect, openslide_region
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.stream import chunks
from tilestream.stream.focus import blurred_fraction
from tilestream.stream.settings import BLUR_THRESHOLD


def blurred(pixels, sigma=4, top=0):
    """A copy that is blurred from row `top` down."""
    return np.concatenate([pixels[:top], cv2.GaussianBlur(pixels, (0, 0), sigma)[top:]])


def faded(pixels):
    """A copy with a quarter of the contrast."""
    return (244 - (244.0 - pixels) / 4).round().astype(np.uint8)


def reduced(pixels, mpp, coarser_mpp):
    return cv2.resize(pixels, None, fx=mpp / coarser_mpp, fy=mpp / coarser_mpp, interpolation=cv2.INTER_AREA)


def scores(path, **options):
    """The focus scores, the coordinates and the report."""
    stream = ts.TileStream(path, **{"device": "cpu", "batch_size": 7} | options)
    batches = list(stream)
    focus, coords = (torch.cat([getattr(batch, name) for batch in batches]).numpy() for name in ("focus", "coords"))
    return focus, coords, stream.reports[0]


@pytest.fixture(scope="module")
def slides(tmp_path_factory, tissue):
    """Three slides of 15 x 10 tiles of 64 px: sharp, blurred in its lower half, and blurred all over."""
    folder = tmp_path_factory.mktemp("focus")
    pictures = {"sharp": tissue, "half": blurred(tissue, top=320), "blurred": blurred(tissue)}
    return {name: write_slide(folder / f"{name}.svs", pixels, 0.5) for name, pixels in pictures.items()}


def test_the_blurred_half_is_found_on_every_device_and_nothing_is_dropped(device, slides):
    focus, coords, report = scores(slides["half"], size=64, device=device)
    assert focus.dtype == np.float32
    np.testing.assert_array_equal(focus < BLUR_THRESHOLD, coords[:, 1] >= 320)
    np.testing.assert_array_equal(focus, scores(slides["half"], size=64)[0])
    assert (report.tiles, report.blurred_tiles, report.blurred_fraction) == (150, 0, 0.5)


def test_the_score_falls_with_blur_and_not_with_contrast(tmp_path, tissue):
    def median(pixels):
        return np.median(scores(write_slide(tmp_path / "a.svs", pixels, 0.5), max_background=1)[0])

    sharp, soft, blurry, very_blurry = median(tissue), *(median(blurred(tissue, sigma)) for sigma in (1, 2, 12))
    assert sharp > soft > BLUR_THRESHOLD > blurry > very_blurry
    assert median(faded(tissue)) == pytest.approx(sharp, abs=0.07)
    assert median(tissue[..., [1, 0, 2]].copy()) == pytest.approx(sharp, abs=0.07)


def test_the_score_does_not_depend_on_resizing_or_stain_normalisation(slides):
    changed = scores(slides["half"], resize_to=448, filter="lanczos", stain="vahadane")
    np.testing.assert_array_equal(changed[0], scores(slides["half"])[0])


def test_scores_are_comparable_between_pixel_sizes(tmp_path):
    fine = generate_tissue(1024, 1024, 0.25)
    at_40x = write_slide(tmp_path / "40.svs", fine, 0.25)
    at_20x = write_slide(tmp_path / "20.svs", np.asarray(Image.fromarray(fine).reduce(2)), 0.5)
    medians = [
        np.median(scores(path, mpp=mpp)[0]) for path, mpp in [(at_40x, 0.25), (at_40x, 0.5), (at_20x, 0.5), (at_20x, 1)]
    ]
    assert np.ptp(medians) < 0.06


@pytest.mark.parametrize("mpp", [0.7, 0.92, 1])
def test_pixels_as_large_as_the_step_do_not_make_sharp_tissue_look_blurred(tmp_path, tissue, mpp):
    def median(pixels, mpp):
        return np.median(scores(write_slide(tmp_path / "a.svs", reduced(pixels, 0.5, mpp), mpp), mpp=mpp, size=128)[0])

    assert median(tissue, mpp) > median(tissue, 0.5) - 0.06
    assert median(blurred(tissue), mpp) < BLUR_THRESHOLD


def test_blank_and_tiny_tiles_have_no_score_and_are_never_dropped(tmp_path, tissue, slides):
    pixels = tissue.copy()
    pixels[:, 512:] = 243
    focus, coords, report = scores(
        write_slide(tmp_path / "a.svs", pixels, 0.5), size=128, max_background=1, min_focus=0.3
    )
    assert np.isnan(focus[coords[:, 0] > 512]).all() and (focus[coords[:, 0] < 512] > BLUR_THRESHOLD).all()
    assert (report.tiles, report.blurred_fraction) == (35, 0)
    focus, _, report = scores(slides["blurred"], size=16, min_focus=0.3, batch_size=4096)
    assert np.isnan(focus).all() and report.blurred_fraction is None


def test_the_blurred_fraction_ignores_tiles_without_a_score():
    assert blurred_fraction([0.1, np.nan, 0.3, 0.9, 0]) == 0.5
    assert blurred_fraction([]) is blurred_fraction([np.nan]) is None


def test_min_focus_drops_tiles_of_the_grid_and_counts_them(device, slides):
    stream = ts.TileStream([slides["half"], slides["blurred"]], size=64, min_focus=0.3, device=device)
    (batch,) = stream
    for image, (x, y) in zip(batch.images.cpu().numpy(), batch.coords.tolist(), strict=True):
        assert y < 320 and np.array_equal(image, openslide_region(slides["half"], x, y, 64, 64))
    half, whole = stream.reports[0], stream.reports[1]
    assert (half.tiles, half.blurred_tiles, half.background_tiles, half.blurred_fraction) == (75, 75, 0, 0.5)
    assert (whole.status, whole.blurred_tiles, whole.blurred_fraction) == ("empty", 150, 1)
    assert whole.reason.startswith("every tile is too blurred")


def sampled(paths, sampler, min_focus=0.3):
    return ts.TileStream(list(paths), size=64, sampler=sampler, batch_size=16, min_focus=min_focus, device="cpu")


def drawn(batches):
    return [
        (int(slide), *xy) for batch in batches for slide, xy in zip(batch.slide, batch.coords.tolist(), strict=True)
    ]


def test_a_sampler_gives_the_scores_of_the_grid(slides):
    focus, coords, _ = scores(slides["half"], size=64)
    expected = dict(zip(map(tuple, coords.tolist()), focus.tolist(), strict=True))
    (batch,) = sampled([slides["half"]], ts.UniformSampler(steps=1), min_focus=None)
    assert batch.focus.tolist() == [expected[x, y] for x, y in batch.coords.tolist()]
    assert batch.focus.min() < BLUR_THRESHOLD


def test_uniform_sampling_stays_uniform_over_the_sharp_tiles(slides):
    stream = sampled(slides.values(), ts.UniformSampler(steps=60))
    batches = list(stream)
    assert all(len(set(drawn([batch]))) == 16 and batch.focus.min() >= 0.3 for batch in batches)
    fractions = np.bincount([slide for slide, _, _ in drawn(batches)], minlength=3) / (60 * 16)
    assert fractions == pytest.approx([2 / 3, 1 / 3, 0], abs=0.04)
    assert [report.blurred_tiles for report in stream.reports.values()] == pytest.approx([0, 75, 150], abs=6)


def test_two_level_batches_keep_their_slides_and_resume(slides, monkeypatch):
    paths, sampler = [slides["sharp"], slides["half"]], ts.TwoLevelSampler(2, steps=6)
    batches = list(sampled(paths, sampler))
    assert all(batch.slide.sum() == 8 and batch.focus.min() >= 0.3 for batch in batches)
    for image, (slide, x, y) in zip(batches[0].images, drawn(batches[:1]), strict=True):
        np.testing.assert_array_equal(image, openslide_region(paths[slide], x, y, 64, 64))
    monkeypatch.setattr(chunks, "_CPU_PIXELS", 200_000)
    resumed = sampled(paths, ts.TwoLevelSampler(2, steps=3))
    resumed.step = 3
    assert drawn(resumed) == drawn(batches[3:])


def test_a_sampler_refuses_slides_that_are_all_blurred(slides):
    with pytest.raises(ts.InputError, match="too few tiles are sharp enough to fill a batch; lower `min_focus`"):
        list(sampled([slides["blurred"]], ts.UniformSampler(steps=1)))


def images(files):
    return [np.asarray(Image.open(file).convert("RGB")) for file in sorted(files)]


def mosaic(tiles, across, down):
    chosen = tiles[:: len(tiles) // (across * down)]
    return np.vstack([np.hstack(chosen[row * across : (row + 1) * across]) for row in range(down)])


REAL = {
    "H&E skin": lambda data: (openslide_region(data / "slides/CMU-1-Small-Region.svs", 700, 1400, 1024, 1536), 0.5),
    "H&E lung": lambda data: (mosaic(images(data.glob("lung-tiles/*/*")), 6, 7), 0.5),
    "pale H&E at 40x": lambda data: (mosaic(images(data.glob("nuclei/*.jpg")), 4, 4), 0.25),
    "pale IHC": lambda data: (mosaic(collect(data / "slides/luna-1065626.svs")[0], 4, 4), 0.5),
}


@pytest.mark.parametrize("scanned_at", [None, 1])
@pytest.mark.parametrize("name", REAL)
def test_real_tissue_is_sharp_when_faded_and_half_blurred_when_half_is_blurred(real_data, tmp_path, name, scanned_at):
    def fraction(picture):
        path = write_slide(tmp_path / "a.svs", reduced(picture, mpp, scanned_at or mpp), scanned_at or mpp)
        return scores(path, **({"mpp": 1, "size": 128} if scanned_at else {}))[2].blurred_fraction

    pixels, mpp = REAL[name](real_data)
    assert fraction(pixels) < 0.1 and fraction(faded(pixels)) < 0.1
    assert 0.35 < fraction(blurred(pixels, sigma=2 / mpp if scanned_at else 4, top=len(pixels) // 2)) < 0.65
