import json

import numpy as np
import pytest
import torch
from PIL import Image

import tilestream as ts
from tests.support.files import collect, difference, write_tiff
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import EOSIN, HAEMATOXYLIN, generate_tissue
from tilestream.stain.vahadane import StainFits, fit_stains
from tilestream.stream import plan

TARGET = np.array([[0.5256, 0.7595, 0.3833], [0.3200, 0.7986, 0.5097]])
PEAKS = np.array([2.916, 1.530])
DAB = (0.27, 0.57, 0.78)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def degrees(a, b):
    return np.degrees(np.arccos(np.clip((unit(np.array(a)) * unit(np.array(b))).sum(axis=-1), -1, 1)))


def reference_transform(image, stains, peaks, glass=255, target=TARGET, target_peaks=PEAKS):
    """The lasso by coordinate descent, where the product has a closed form."""
    density = np.maximum(-np.log(np.maximum(image, 1) / np.array(glass, float)), 0).reshape(-1, 3)
    along, cosine, amounts = density @ np.transpose(stains) - 0.01, np.dot(*stains), np.zeros((len(density), 2))
    for step in range(400):
        amounts[:, step % 2] = np.maximum(along[:, step % 2] - cosine * amounts[:, 1 - step % 2], 0)
    return np.rint(255 * np.exp(-(amounts * target_peaks / peaks) @ target)).reshape(image.shape)


@pytest.mark.parametrize("order", [1, -1])
def test_known_stains_are_recovered_haematoxylin_first(order):
    truth = np.array([(0.65, 0.70, 0.29), (0.07, 0.99, 0.11)])
    fitted = ts.Vahadane().fit(generate_tissue(400, 400, stains=truth[::order], background=(255,) * 3))
    assert degrees(fitted.stains_, truth).max() < 5
    np.testing.assert_allclose(np.linalg.norm(fitted.stains_, axis=1), 1, atol=1e-6)
    assert fitted.flag_ == ""


def test_real_stains_are_within_a_degree_of_spams(real_data):
    for name, expected in json.loads((real_data / "stain" / "spams.json").read_text()).items():
        image = np.asarray(Image.open(real_data / "stain" / name).convert("RGB"))[:400, :400]
        assert degrees(ts.Vahadane().fit(image).stains_, expected).max() < 1


def test_a_fit_depends_on_neither_threads_nor_its_batch(device, tissue):
    pixels = torch.from_numpy(np.stack([tissue[:100], tissue[100:200], 255 - tissue[:100]]).reshape(3, -1, 3))
    together = fit_stains(pixels.to(device.memory), np.full((3, 3), 255.0))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    alone = fit_stains(pixels[1:2], np.full((1, 3), 255.0))
    torch.set_num_threads(threads)
    np.testing.assert_array_equal(together.stains[1:2], alone.stains)
    np.testing.assert_array_equal(together.peaks[1:2], alone.peaks)


def test_glass_in_view_does_not_change_the_fit(tissue):
    patch = tissue[:150, :150]
    little, much = (ts.Vahadane().fit(np.pad(patch, [(0, n), (0, 0), (0, 0)], constant_values=255)) for n in (15, 1350))
    np.testing.assert_allclose(little.stains_, much.stains_, atol=1e-6)
    np.testing.assert_allclose(little.peaks_, much.peaks_, atol=1e-6)


def test_transform_matches_the_method_and_leaves_its_input(tissue):
    image = tissue[:100, :130].copy()
    image[0, :3] = np.array([0, 255, 128])[:, None]
    before, fitted = image.copy(), ts.Vahadane().fit(image)
    assert difference(fitted.transform(image), reference_transform(image, fitted.stains_, fitted.peaks_)) <= 1
    assert fitted.transform(torch.from_numpy(image)[None]).shape == (1, 100, 130, 3)
    np.testing.assert_array_equal(image, before)


def speck():
    image = np.full((64, 64, 3), 255, np.uint8)
    image[5, 5] = 20
    return image


@pytest.mark.parametrize(
    ("image", "flag"),
    [
        (np.full((64, 64, 3), 255, np.uint8), "blank"),
        (speck(), "blank"),
        (np.zeros((64, 64, 3), np.uint8), "not-h&e"),
        (np.full((64, 64, 3), (200, 100, 180), np.uint8), "one-stain"),
        (generate_tissue(200, 200, stains=[EOSIN, EOSIN]), "one-stain"),
        (generate_tissue(200, 200, stains=[HAEMATOXYLIN, DAB]), "not-h&e"),
    ],
)
def test_images_that_cannot_be_fitted_are_flagged_and_left_alone(image, flag):
    fitted = ts.Vahadane().fit(image)
    assert fitted.flag_ == flag
    assert np.isfinite(fitted.stains_).all()
    np.testing.assert_array_equal(fitted.transform(image), image)


@pytest.mark.parametrize("mpp", [0.5, 1])
def test_the_stream_applies_the_slides_stored_fit(device, tmp_path, scene, mpp):
    path, options = write_slide(tmp_path / "a.svs", scene[500:800, :600], 0.5), {"size": 64, "mpp": mpp}
    plain, _, _ = collect(path, **options)
    images, _, report = collect(path, stain="vahadane", device=device, **options)
    assert report.stains == collect(path, stain="vahadane", **options)[2].stains
    assert difference(images, reference_transform(plain, report.stains, report.stain_peaks, report.glass)) <= 1


def assert_sample_is_cheap_and_accurate(monkeypatch, slide, **options):
    """The reference is a fit on every whole tile that the sample was chosen from."""
    rendered, render = [], plan.render
    monkeypatch.setattr(plan, "render", lambda *arguments: rendered.append(render(*arguments)) or rendered[-1])
    stream = ts.TileStream(slide, stain="vahadane", device="cpu", **options)
    sampled = plan.start_job(0, stream.slides[0], stream.config).report
    monkeypatch.setattr(plan, "_FIT_TILES", 10_000)
    whole = plan.start_job(0, stream.slides[0], stream.config).report
    assert rendered[0].source_tiles[0] <= len(rendered[0].images) == 48 < rendered[1].source_tiles[0]
    assert degrees(sampled.stains, whole.stains).max() < 1
    np.testing.assert_allclose(sampled.stain_peaks, whole.stain_peaks, rtol=0.1)


@pytest.mark.parametrize("options", [{"size": 80}, {"size": 80, "mpp": 1}, {"size": 80, "mpp": 0.7}])
def test_the_fit_decodes_one_source_tile_for_each_sampled_tile(monkeypatch, tmp_path, tissue, options):
    path = write_tiff(tmp_path / "a.tif", np.tile(tissue, (3, 2, 1)), tile=(96, 96))
    assert_sample_is_cheap_and_accurate(monkeypatch, path, **options)


def test_the_sampled_fit_of_a_real_slide_is_accurate(monkeypatch, real_data):
    path = real_data / "slides" / "tcga-cr-7395-01a-01-ts1.svs"
    assert_sample_is_cheap_and_accurate(monkeypatch, path, slide_mpp=0.5, size=224)


class TilesOfARun:
    def __init__(self, peaks):
        self.fit = StainFits(unit(TARGET)[None], np.array([peaks]), np.full((1, 3), 240.0), np.array([""]))

    def __call__(self, slide):
        return [(700, 600)], 64

    def fingerprint(self, slide_id):
        return "the same tiles"

    def stain_fit(self, slide_id):
        return self.fit


def test_a_fit_that_a_run_stored_is_used_as_it_is(slide_file):
    plain = collect(slide_file, size=64, tiles_of=TilesOfARun((1, 1)))[0]
    for peaks in ([1.0, 2.0], [2.0, 1.0]):
        images, _, report = collect(slide_file, size=64, stain="vahadane", tiles_of=TilesOfARun(peaks))
        assert report.stain_peaks == peaks
        assert difference(images, reference_transform(plain, unit(TARGET), peaks, 240)) <= 1


def test_each_tile_can_have_its_own_fit(device, tmp_path, tissue):
    path = write_tiff(tmp_path / "a.tif", tissue[:128, :192])
    plain, _, _ = collect(path, size=64)
    images, _, _ = collect(path, size=64, stain="vahadane-per-tile", device=device)
    assert difference(images, [ts.Vahadane().fit_transform(tile) for tile in plain]) <= 1


def test_differently_stained_slides_come_out_alike(tmp_path):
    variants = [((HAEMATOXYLIN, EOSIN), 244), (((0.45, 0.6, 0.2), (0.2, 0.6, 0.3)), 215)]
    cover = np.zeros((512, 1024), np.float32)
    cover[:, :768] = 1
    paths = [
        write_tiff(
            tmp_path / f"{glass}.tif", generate_tissue(1024, 512, cover=cover, stains=stains, background=(glass,) * 3)
        )
        for stains, glass in variants
    ]
    before, after = (
        np.subtract(*(collect(path, stain=stain)[0] * 1.0 for path in paths)) for stain in (None, "vahadane")
    )
    assert np.abs(after).mean() < 4 < 15 < np.abs(before).mean()


def test_another_target_is_used_and_a_blank_one_refused(tmp_path, tissue):
    target = generate_tissue(200, 200, stains=[(0.7, 0.68, 0.2), (0.05, 0.9, 0.15)])
    Image.fromarray(target).save(tmp_path / "target.png")
    path, goal = write_tiff(tmp_path / "a.tif", tissue[:256, :256]), ts.Vahadane().fit(target)
    images, _, report = collect(path, stain="vahadane", stain_target=tmp_path / "target.png")
    expected = reference_transform(
        tissue[:256, :256], report.stains, report.stain_peaks, 255, goal.stains_, goal.peaks_
    )
    assert difference(images[0], expected) <= 1
    with pytest.raises(ts.InputError, match="target is blank"):
        ts.Vahadane(speck())


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_real_nuclei_come_out_haematoxylin_coloured(real_data, name):
    before, _, _ = collect(real_data / "slides" / name, slide_mpp=0.5)
    after, _, report = collect(real_data / "slides" / name, slide_mpp=0.5, stain="vahadane")
    red = before[..., 0]
    nuclei = -np.log(after[red < np.percentile(red[::4], 3)].mean(axis=0) / 255)
    assert report.stain_flag == ""
    assert degrees(nuclei, TARGET[0]) < 4 < degrees(nuclei, TARGET[1])


@pytest.mark.parametrize("name", ["luna-1065626.svs", "test3-DAPI-2-387.ndpi"])
def test_real_slides_of_other_stains_are_flagged_and_left_alone(real_data, name):
    images, _, report = collect(real_data / "slides" / name, stain="vahadane")
    assert report.stain_flag == "not-h&e"
    np.testing.assert_array_equal(images, collect(real_data / "slides" / name)[0])


def test_fit_transform_is_fit_then_transform_and_takes_only_images(tissue):
    np.testing.assert_array_equal(ts.Vahadane().fit_transform(tissue), ts.Vahadane().fit(tissue).transform(tissue))
    with pytest.raises(ts.InputError, match="not NoneType"):
        ts.Vahadane().fit(None)
