import cv2
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, strategies as st
from PIL import Image
from shapely import affinity

import tilestream as ts
from tests.support.nuclei import detection, drawn_images
from tilestream.analyses.common.nuclei.measure import measure_nuclei, measure_tiles, summarise
from tilestream.demo.synthetic_tissue import EOSIN, HAEMATOXYLIN, TissueStyle, generate_tissue


def ellipse(x, y, length, breadth, degrees):
    return affinity.rotate(affinity.scale(shapely.Point(x, y).buffer(0.5, 64), length, breadth), degrees)


def raster(shapes, side, mpp):
    y, x = (np.indices((round(side / mpp),) * 2) + 0.5) * mpp
    return sum(number * shapely.contains_xy(shape, x, y) for number, shape in enumerate(shapes, 1)).astype(np.int32)


def stained(shapes, mpp, strength=1.0):
    """A field of 100 µm."""
    nuclei = cv2.GaussianBlur((raster(shapes, 100, 0.25) > 0).astype(np.float32), (0, 0), 1)[..., None]
    nuclei = cv2.resize(nuclei, None, fx=0.25 / mpp, fy=0.25 / mpp, interpolation=cv2.INTER_AREA)[..., None]
    density = strength * (1.4 * nuclei * HAEMATOXYLIN + 0.6 * (1 - nuclei) * EOSIN)
    return np.clip(243 * np.exp(-density) + np.random.default_rng(0).normal(0, 2, density.shape), 0, 255).astype(
        np.uint8
    )


@pytest.fixture(scope="module")
def scattered():
    rng = np.random.default_rng(0)
    places = [(x, y) for x in range(10, 100, 20) for y in range(10, 100, 20)]
    sizes = rng.uniform(5, 14, len(places))
    return [
        ellipse(*at, size, size * rng.uniform(0.6, 1), rng.uniform(0, 180))
        for at, size in zip(places, sizes, strict=True)
    ]


@given(st.floats(6, 20), st.floats(0.4, 1), st.floats(0, 180), st.floats(14, 16))
def test_an_ellipse_measures_as_its_geometry(length, ratio, degrees, centre):
    shape = ellipse(centre, centre, length, length * ratio, degrees)
    row = measure_nuclei(raster([shape], 30, 0.2), 0.2).loc[1]
    assert (row.area, row.perimeter) == pytest.approx((shape.area, shape.length), rel=0.04)
    assert row.circularity == pytest.approx(4 * np.pi * shape.area / shape.length**2, abs=0.04)
    assert (row.max_caliper, row.min_caliper) == pytest.approx((length, length * ratio), abs=0.25)


def test_touching_and_cut_nuclei_are_measured_each_by_itself():
    labels = np.zeros((100, 100), np.int32)
    labels[10:40, 10:50], labels[10:40, 50:90], labels[90:, :5] = 3, 7, 9
    table = measure_nuclei(labels, 0.5)
    assert table.index.tolist() == [3, 7, 9] and table.cut.tolist() == [False, False, True]
    for label in (3, 7):
        assert table.loc[label, ["area", "min_caliper"]].tolist() == pytest.approx([300, 15])
        assert table.loc[label, ["perimeter", "max_caliper"]].tolist() == pytest.approx([70, 25], rel=0.035)
    assert summarise(labels, 0.5)["count"] == 3 and summarise(labels, 0.5)["area"] == 300


@pytest.mark.parametrize(("mpp", "strength"), [(0.25, 1), (0.4, 1), (0.5, 1), (1.0, 1), (0.5, 0.4), (0.5, 2.5)])
def test_nuclei_of_known_size_are_found_at_any_pixel_size_and_strength(scattered, mpp, strength):
    found, drawn = ts.segment_nuclei(stained(scattered, mpp, strength), mpp), raster(scattered, 100, mpp)
    assert detection([(found, drawn)]) == (1, 0)
    assert summarise(found, mpp)["area"] == pytest.approx(np.mean([shape.area for shape in scattered]), rel=0.1)


def test_a_black_margin_hides_no_pale_nuclei(scattered):
    image = np.pad(stained(scattered, 0.5, strength=0.15), ((0, 40), (0, 40), (0, 0)))
    assert ts.segment_nuclei(image, 0.5).max() == len(scattered)


def test_nuclei_that_touch_are_parted():
    pair = [shapely.Point(x, 50).buffer(4) for x in (46, 54)]
    assert detection([(ts.segment_nuclei(stained(pair, 0.5), 0.5), raster(pair, 100, 0.5))]) == (1, 0)


def test_synthetic_tissue_gives_its_planted_density():
    looks = [TissueStyle(3, 500), TissueStyle(4.8, 1000), TissueStyle(2.8, 2000)]
    table = measure_tiles([generate_tissue(512, 512, styles=[look]) for look in looks], 0.5)
    assert table["count"].tolist() == pytest.approx([look.nuclei_per_mm2 * 0.256**2 for look in looks], rel=0.12)
    assert table.area.idxmax() == 1


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 0), (243, 242, 244), (220, 150, 200)])
def test_a_plain_image_has_none(colour):
    noisy = np.clip(np.random.default_rng(0).normal(colour, 2, (200, 200, 3)), 0, 255).astype(np.uint8)
    row = measure_tiles([noisy], 0.5).iloc[0]
    assert row["count"] == 0 and row[1:].isna().all()


@given(st.integers(1, 70), st.integers(1, 70), st.floats(0.1, 2.5))
def test_any_image_gives_labels_without_gaps(tissue, height, width, mpp):
    labels = ts.segment_nuclei(tissue[:height, :width], mpp)
    assert labels.shape == (height, width) and labels.dtype == np.int32
    assert set(np.unique(labels)) - {0} == set(range(1, labels.max() + 1))


def test_images_come_in_any_form_and_size(tissue, tmp_path):
    labels = ts.segment_nuclei(tissue, 0.5)
    Image.fromarray(tissue).convert("RGBA").save(tmp_path / "tissue.png", compress_level=0)
    for image in (torch.from_numpy(tissue), tmp_path / "tissue.png"):
        assert np.array_equal(ts.segment_nuclei(image, 0.5), labels)
    assert ts.segment_nuclei(tissue[::-1].swapaxes(0, 1), 0.5).max() == pytest.approx(labels.max(), rel=0.02)


@pytest.mark.parametrize("mpp", [0, -1, 20, float("nan"), None, "0.5", (0.5, 0.5)])
def test_a_senseless_pixel_size_is_named(tissue, mpp):
    with pytest.raises(ts.InputError, match="µm"):
        ts.segment_nuclei(tissue, mpp)


def test_tiles_too_coarse_for_nuclei_have_no_measures(tissue):
    assert measure_tiles([tissue[:64, :64]] * 2, [0.5, 4]).isna().all(axis=1).tolist() == [False, True]


def test_a_wrong_array_is_named(tissue):
    for image, cause in ((tissue / 255, "uint8"), (tissue[..., 0], "RGB"), (tissue[None], "one image")):
        with pytest.raises(ts.InputError, match=cause):
            ts.segment_nuclei(image, 0.5)


@pytest.mark.parametrize(("mpp", "strength"), [(0.25, 1), (0.5, 1), (0.5, 0.5), (0.5, 2)])
def test_real_nuclei_of_patients_not_tuned_on(real_data, mpp, strength):
    images = drawn_images(real_data / "nuclei", mpp, tuned=False, strength=strength)
    f1, count_error = detection((ts.segment_nuclei(image, mpp), drawn) for image, drawn in images)
    assert f1 > 0.8 and count_error < 0.12
