"""Which tiles stay: the mask and the background filter together, on scenes with known contents."""

import pickle

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from PIL import Image
from scipy import ndimage

import tilestream as ts
from tests.support.files import collect, resize_tiles, write_tiff
from tests.support.tissue import STAINS, lung_section, overview_of, recolour
from tilestream.core.devices import resolve_device
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.tiling.settings import TileSettings
from tilestream.tiling.tissue.detection import TissueDetector, find_tissue
from tilestream.tiling.tissue.morphology import ConnectedComponents, Morphology, any_in_blocks, downsample, enlarge
from tilestream.tiling.tissue.overview import downsample_tensor, read_overview

# Tiles of 128 µm, as by default, on scenes small enough to be quick.
MPP, SIZE = 2.0, 64
PALE, PINK = (238, 225, 235), (225, 150, 190)
DARK = generate_tissue(1280, 1280, MPP)


def blank(colour=244, noise=1.5, side=1280):
    grain = np.random.default_rng(0).normal(0, noise, (side, side, 3))
    return np.clip(np.rint(grain + colour), 0, 255).astype(np.uint8)


def tiles_in(left, top, right, bottom):
    return {(column, row) for column in range(left, right) for row in range(top, bottom)}


def place(scene, box, pixels):
    left, top, right, bottom = (SIZE * side for side in box)
    scene[top:bottom, left:right] = pixels[top:bottom, left:right] if np.ndim(pixels) == 3 else pixels
    return tiles_in(*box)


@pytest.fixture
def kept(tmp_path):
    def run(scene, **options):
        _, coords, run.report = collect(write_slide(tmp_path / "a.svs", scene, MPP), size=SIZE, mpp=MPP, **options)
        return set(map(tuple, (coords // SIZE).tolist()))

    return run


def honeycomb(side=1280, pitch=40):
    """Fat: cells 80 µm across, with walls 2 µm thick."""
    pixels = blank(side=side)
    for row, y in enumerate(range(0, side, pitch)):
        pixels[y] = PINK
        pixels[y : y + pitch, row % 2 * pitch // 2 :: pitch] = PINK
    return pixels


def fraction_brighter_than_220(scene, column, row):
    grey = Image.fromarray(scene[row * SIZE : (row + 1) * SIZE, column * SIZE : (column + 1) * SIZE]).convert("L")
    return (np.asarray(grey) >= 220).mean()


def test_pale_tissue_is_kept_beside_dark(device, kept):
    scene = blank()
    expected = place(scene, (2, 2, 7, 9), DARK) | place(scene, (10, 3, 18, 15), blank(PALE))
    assert fraction_brighter_than_220(scene, 12, 5) > 0.85
    assert kept(scene, device=device) == expected


def test_fat_enclosed_by_tissue_is_kept(device, kept):
    scene = blank()
    expected = place(scene, (2, 2, 16, 16), DARK)
    place(scene, (4, 4, 14, 14), honeycomb())
    assert fraction_brighter_than_220(scene, 8, 8) > 0.85
    assert kept(scene, device=device) == expected


def test_fat_on_its_own_is_kept(kept):
    scene = blank()
    expected = place(scene, (4, 4, 14, 14), honeycomb())
    assert tiles_in(5, 5, 13, 13) <= kept(scene) <= expected


@pytest.mark.parametrize("colour", [(205, 205, 205), (170, 172, 168), (215, 208, 190), (226, 212, 228)])
def test_dim_or_tinted_background_is_dropped_even_beside_white_fill(device, kept, colour):
    scene = blank(colour)
    expected = place(scene, (3, 3, 9, 9), generate_tissue(1280, 1280, MPP, background=colour))
    place(scene, (13, 0, 20, 20), 255)
    assert fraction_brighter_than_220(scene, 1, 1) < 0.85
    assert kept(scene, device=device) == expected
    assert np.abs(np.subtract(kept.report.glass, colour)).max() <= 2


def test_pale_tissue_is_kept_where_the_scanner_makes_background_pure_white(kept):
    scene = blank(255, noise=0)
    expected = place(scene, (1, 1, 5, 5), DARK) | place(scene, (7, 2, 19, 19), blank(PALE))
    assert kept(scene) == expected


def test_a_large_lumen_is_background(kept):
    scene = blank()
    assert place(scene, (2, 2, 16, 16), DARK) - place(scene, (6, 6, 12, 12), blank()) == kept(scene)


def test_a_slide_with_no_background_is_all_tissue(kept):
    assert kept(DARK) == tiles_in(0, 0, 20, 20)
    assert kept.report.glass is None


def faded_overview(pixels):
    """The overview of an image at 0.5 µm/px that has a quarter of its contrast left."""
    return overview_of(downsample(np.rint(244 - (244.0 - pixels) / 4).astype(np.uint8), 16), 8)


@pytest.mark.parametrize("stain", [None, (0.27, 0.57, 0.78), STAINS["light green"]], ids=["H&E", "DAB", "green"])
def test_faded_tissue_with_no_background_in_view_is_not_taken_for_the_background(stain):
    pixels = generate_tissue(1024, 1024, 0.5)
    found = find_tissue(faded_overview(recolour(pixels, stain) if stain else pixels))
    assert found.background is None and found.mask.all()


@pytest.mark.parametrize("folder", ["lung_aca", "lung_scc"])
def test_real_faded_tissue_with_no_background_in_view_is_kept_and_flagged(real_data, folder):
    found = find_tissue(faded_overview(lung_section(real_data / "lung-tiles" / folder, 6)))
    assert found.mask.mean() > 0.95 and found.quality.flags == ["weak stain"]


@pytest.mark.parametrize(("noise", "mpp"), [(2, 4), (2, 8), (4, 8), (2, 16), (1.5, 26)])
def test_a_noisy_background_is_not_taken_for_faded_tissue(noise, mpp):
    compressed = cv2.imencode(".jpg", blank(240, 1.5 * noise, side=300), [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    for pixels in (blank(240, noise, side=300), cv2.imdecode(compressed, cv2.IMREAD_COLOR)):
        assert find_tissue(overview_of(pixels, mpp)).background == pytest.approx((240,) * 3, abs=1)


def test_a_small_biopsy_and_a_blurred_slide_are_kept(kept):
    scene = blank(side=5120)
    assert place(scene, (9, 9, 11, 10), DARK) == kept(scene)
    scene = blank()
    assert place(scene, (4, 4, 12, 12), DARK) <= kept(cv2.GaussianBlur(scene, (0, 0), 12)) <= tiles_in(3, 3, 13, 13)


@pytest.mark.parametrize("ink", [(40, 160, 120), (30, 60, 180), (20, 20, 200), (25, 25, 30), (200, 30, 40)])
def test_pen_ink_is_dropped_on_background_and_over_tissue(kept, ink):
    scene = blank()
    tissue = place(scene, (2, 2, 18, 11), DARK)
    stroke = np.zeros(scene.shape[:2], np.uint8)
    cv2.line(stroke, (640, 0), (660, 1280), 255, 110)
    cover = cv2.GaussianBlur(stroke, (0, 0), 3)[..., None] / 255
    scene = (scene * (np.array(ink) / 244) ** cover).astype(np.uint8)
    found = kept(scene)
    assert tissue - tiles_in(8, 0, 12, 20) <= found <= tissue - tiles_in(9, 0, 11, 20)
    assert kept.report.ink_mm2 == pytest.approx(0.22 * 2.56, rel=0.4)


@pytest.mark.parametrize("colour", [(175, 35, 50), (55, 25, 95)], ids=["blood", "lymphocytes"])
def test_blood_and_dense_nuclei_are_not_ink(kept, colour):
    scene = blank()
    expected = place(scene, (2, 2, 16, 16), DARK)
    place(scene, (6, 6, 11, 11), blank(colour, noise=12))
    assert kept(scene) == expected


def test_a_blue_stain_is_not_ink(kept):
    scene = blank()
    expected = place(
        scene, (2, 2, 16, 16), generate_tissue(1280, 1280, MPP, stains=[(0.3, 0.8, 0.5), (0.85, 0.5, 0.2)])
    )
    assert kept(scene) == expected


@pytest.mark.parametrize(("grey", "width"), [(30, 8), (110, 30), (180, 50), (60, 100)])
def test_coverslip_edges_and_their_shadow_are_dropped(kept, grey, width):
    scene = blank()
    expected = place(scene, (2, 2, 9, 9), DARK)
    scene[:, 1000:] = blank((225, 224, 226))[:, 1000:]
    cv2.line(scene, (1000, 0), (990, 1280), (grey,) * 3, width)
    assert kept(scene) == expected


@pytest.mark.parametrize("scene", [blank(), blank(230, noise=12), blank(255, 0), blank(0, 0)], ids=range(4))
def test_a_slide_without_tissue_ends_empty_with_a_reason(kept, scene):
    assert kept(scene) == set()
    assert (kept.report.status, kept.report.background_tiles) == ("empty", 400)
    assert "tissue" in kept.report.reason


def test_unscanned_area_is_background_even_where_a_coarser_level_is_black(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.where(np.arange(1280)[:, None, None] < 512, 0, DARK), MPP, (1, 4))
    _, coords, report = collect(resize_tiles(path, range(10), 0), size=SIZE, mpp=MPP)
    assert tiles_in(0, 9, 20, 20) <= set(map(tuple, (coords // SIZE).tolist())) <= tiles_in(0, 8, 20, 20)
    assert report.damaged_tiles == 0


@pytest.mark.parametrize(("limit", "columns"), [(0.85, 7), (0.6, 6), (0.2, 6), (1, 20)])
def test_max_background_is_the_fraction_of_background_that_a_tile_may_hold(device, kept, limit, columns):
    scene = blank()
    scene[:, : 6 * SIZE + 16] = DARK[:, : 6 * SIZE + 16]
    assert kept(scene, max_background=limit, device=device) == tiles_in(0, 0, columns, 20)
    assert kept.report.dropped_mm2 == pytest.approx((20 - columns) * 20 * 0.128**2, abs=1e-3)


@pytest.mark.parametrize("name", ["histolab-no-tissue-green-pen.png", "histolab-no-tissue-line.png"])
def test_real_ink_and_a_real_coverslip_edge_give_no_tiles(real_data, name):
    assert collect(ts.open_slide(real_data / "stain" / name, mpp=1), size=64, mpp=1)[2].status == "empty"


def test_real_ink_over_tissue_is_dropped_and_the_clean_part_is_kept(real_data):
    slide = ts.open_slide(real_data / "stain" / "histolab-medium-nuclei-score-green-pen-level1.png", mpp=2)
    _, coords, _ = collect(slide, size=SIZE, mpp=2)
    assert tiles_in(2, 5, 8, 8) <= set(map(tuple, (coords // SIZE).tolist())) <= tiles_in(0, 4, 8, 8)


@pytest.mark.parametrize(
    ("name", "fewest", "most"),
    [("CMU-1-Small-Region.svs", 42, 52), ("luna-1065626.svs", 20, 40), ("tcga-cr-7395-01a-01-ts1.svs", 150, 170)],
)
def test_real_slides_keep_their_tissue_and_no_blank_tile(real_data, name, fewest, most):
    images, _, report = collect(real_data / "slides" / name, slide_mpp=0.5)
    assert fewest <= report.tiles <= most
    assert (images.min(axis=3) < 225).mean(axis=(1, 2)).min() > 0.05


@pytest.mark.parametrize("background", [blank(), blank(255, noise=0)], ids=["grey", "white"])
@pytest.mark.parametrize("pale", [PALE, (239, 230, 237)])
def test_pale_tissue_around_a_dark_spot_is_not_taken_for_background(kept, background, pale):
    disc = np.hypot(*(np.indices((1280, 1280)) - 640)) < 520
    scene = np.where(disc[..., None], blank(pale), background)
    place(scene, (9, 9, 11, 11), DARK)
    assert tiles_in(5, 5, 15, 15) <= kept(scene) <= tiles_in(1, 1, 19, 19)


def test_background_whose_tint_changes_gradually_is_still_background(kept):
    tint = np.linspace((236, 226, 236), (241, 236, 241), 1280)
    scene = blank(tint)
    assert place(scene, (2, 6, 7, 14), DARK) == kept(scene)


@given(st.integers(0, 999))
def test_morphology_and_components_are_those_of_the_whole_mask(seed):
    rng, mask, square = np.random.default_rng(seed), np.zeros((40, 50), bool), np.ones((5, 5), np.uint8)
    (top, bottom), (left, right) = np.sort(rng.integers(-10, 60, (2, 2)).clip(0))
    mask[top:bottom, left:right] = rng.random(mask[top:bottom, left:right].shape) < rng.uniform(0.3, 1)
    morphology = Morphology(mpp=1)
    for ours, operation in ((morphology.close, cv2.MORPH_CLOSE), (morphology.open, cv2.MORPH_OPEN)):
        np.testing.assert_array_equal(ours(mask, 4), cv2.morphologyEx(mask.view(np.uint8), operation, square))
    pieces, labels = ConnectedComponents(mask), ndimage.label(mask, np.ones((3, 3)))[0]
    np.testing.assert_array_equal(pieces.select(pieces.areas > 3), mask & (np.bincount(labels.ravel()) > 3)[labels])
    rim = np.r_[labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()]
    np.testing.assert_array_equal(pieces.select(pieces.touch_edge()), mask & np.isin(labels, rim))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 6))
def test_a_block_is_marked_if_any_of_its_pixels_is(height, width, factor):
    mask = np.random.default_rng(height).random((height, width)) < 0.05
    rows, columns = np.indices(mask.shape) // factor
    expected = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    expected[rows[mask], columns[mask]] = True
    np.testing.assert_array_equal(any_in_blocks(mask, factor), expected)
    np.testing.assert_array_equal(enlarge(expected, factor, mask.shape), expected[rows, columns])


@pytest.mark.parametrize("keep_nuclei", [True, False])
@pytest.mark.parametrize("stain", STAINS)
def test_a_green_or_blue_stain_on_a_third_of_a_section_is_kept(kept, stain, keep_nuclei):
    scene = blank()
    expected = place(scene, (1, 1, 19, 19), DARK)
    place(scene, (7, 1, 13, 19), recolour(DARK, STAINS[stain], keep_nuclei))
    assert kept(scene) == expected


@pytest.mark.parametrize("stain", STAINS)
def test_recoloured_real_tiles_are_kept(real_data, kept, stain):
    section = lung_section(min((real_data / "lung-tiles").iterdir()), 10)[: 2 * 16 * SIZE : 2, : 2 * 16 * SIZE : 2]
    scene = blank()
    expected = place(scene, (2, 2, 18, 18), np.pad(section, ((2 * SIZE, 0), (2 * SIZE, 0), (0, 0))))
    place(scene, (7, 2, 12, 18), recolour(scene, STAINS[stain]))
    assert kept(scene) == expected


@pytest.mark.parametrize("stain", STAINS)
def test_a_green_needle_biopsy_is_not_a_pen_stroke(kept, stain):
    scene = blank()
    assert place(scene, (1, 8, 19, 10), recolour(DARK, STAINS[stain], keep_nuclei=False)) == kept(scene)


@pytest.mark.parametrize("ink", [(70, 40, 75), (45, 25, 50), (120, 100, 122), (40, 24, 134), (236, 60, 30)])
def test_purplish_faded_violet_and_orange_marker_is_dropped(kept, ink):
    scene = blank()
    tissue = place(scene, (2, 2, 18, 11), DARK)
    scene[:, 9 * SIZE : 11 * SIZE] = scene[:, 9 * SIZE : 11 * SIZE] * (np.array(ink) / 244)
    assert tissue - tiles_in(8, 0, 12, 20) <= kept(scene) <= tissue - tiles_in(9, 0, 11, 20)


def scatter(scene, count, colour, box):
    """Draw cells 12 µm across, and return the tiles that hold their centres."""
    centres = np.random.default_rng(1).integers(SIZE * box[0], SIZE * box[1], (count, 2))
    for centre in centres.tolist():
        cv2.circle(scene, centre, 3, colour, -1)
    return set(map(tuple, (centres // SIZE).tolist()))


@pytest.mark.parametrize("count", [80, 1500])
@pytest.mark.parametrize("colour", [(110, 80, 170), (90, 170, 170)], ids=["purple", "green"])
def test_a_sparse_preparation_keeps_the_tiles_that_hold_its_cells(device, kept, count, colour):
    scene = blank()
    with_cells = scatter(scene, count, colour, (3, 17))
    found = kept(scene, device=device)
    assert len(found & with_cells) >= 0.95 * len(with_cells)
    assert len(found - with_cells) <= 0.25 * len(with_cells)


def test_grey_dust_is_not_a_sparse_preparation(kept):
    scene = blank()
    scatter(scene, 80, (120, 120, 120), (0, 20))
    assert kept(scene) == set()


def test_a_nearly_unstained_core_is_kept_and_a_shadow_of_its_colour_is_dropped(kept):
    scene, shadow = blank(), np.zeros((1280, 1280), np.float32)
    expected = place(scene, (2, 2, 7, 7), (blank(230) + (DARK[..., 1:2] - 120.0) / 16).astype(np.uint8))
    shadow[750:1100, 750:1100] = 14
    assert kept((scene - cv2.GaussianBlur(shadow, (0, 0), 60)[..., None]).round().astype(np.uint8)) == expected


def section_overview(change=lambda tissue: tissue):
    """An overview at 8 µm/px of a square section, after `change` has been applied to its transmittance."""
    tissue = change(cv2.resize(DARK, None, fx=1 / 4, fy=1 / 4, interpolation=cv2.INTER_AREA) / 244)
    return overview_of(np.pad((244 * tissue).astype(np.uint8), ((40, 40), (40, 40), (0, 0)), constant_values=244), 8)


def test_a_clean_section_has_no_flag():
    quality = find_tissue(section_overview()).quality
    assert (quality.folded_fraction, quality.flags) == (0, [])
    assert quality.left_out_fraction < 0.01


def test_a_fold_is_measured_and_flagged():
    layers = np.ones((320, 320, 1))
    layers[150:175] = 2
    quality = find_tissue(section_overview(lambda tissue: tissue**layers)).quality
    assert quality.folded_fraction == pytest.approx(25 / 320, rel=0.3)
    assert quality.flags == ["folds"]


def test_fading_lowers_the_stain_strength_in_proportion_and_is_flagged():
    fresh, faded = find_tissue(section_overview()), find_tissue(section_overview(lambda tissue: tissue**0.25))
    assert faded.quality.stain_strength == pytest.approx(fresh.quality.stain_strength / 4, rel=0.1)
    assert faded.quality.flags == ["weak stain"]
    assert faded.mask.sum() == pytest.approx(fresh.mask.sum(), rel=0.02)


def test_a_users_mask_is_used_as_it_is_and_what_it_leaves_out_is_measured():
    overview, mask = section_overview(), np.zeros((400, 400), bool)
    mask[:200] = True
    tissue = TissueDetector(lambda *_: mask.T)(overview)
    np.testing.assert_array_equal(tissue.mask, mask.T)
    assert tissue.background == (244, 244, 244)
    assert tissue.quality.left_out_fraction == pytest.approx(0.5, abs=0.05)
    assert tissue.quality.flags == ["tissue left out"]


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.5, 8, 13, 32, 300]), st.integers(0, 999))
def test_any_overview_gives_a_mask_of_its_size_without_ink(height, width, mpp, seed):
    rng = np.random.default_rng(seed)
    colours = np.where(rng.random((4, 4, 1)) < 0.5, 244, rng.integers(0, 256, (4, 4, 3))).astype(np.uint8)
    tissue = find_tissue(overview_of(cv2.resize(colours, (width, height), interpolation=cv2.INTER_NEAREST), mpp))
    assert tissue.mask.shape == tissue.ink.shape == tissue.cells.shape == (height, width)
    assert not (tissue.mask & tissue.ink).any()


def test_the_mask_does_not_depend_on_the_processors_vector_instructions():
    overview = section_overview(lambda tissue: tissue ** np.linspace(0, 3, 320)[:, None])
    fast = find_tissue(overview)
    cv2.setUseOptimized(False)
    try:
        plain = find_tissue(overview)
    finally:
        cv2.setUseOptimized(True)
    np.testing.assert_array_equal(fast.mask, plain.mask)
    assert fast.quality == plain.quality


def test_an_overview_has_at_most_four_megapixels(tmp_path):
    with ts.open_slide(write_slide(tmp_path / "a.svs", np.full((2400, 2400, 3), 244, np.uint8), 8)) as slide:
        overview = read_overview(slide)
    assert (overview.pixels.shape, overview.mpp) == ((1200, 1200, 3), 16)


def test_a_pale_counterstain_is_flagged_only_when_it_has_faded():
    def counterstain(tissue):
        return tissue[..., 1:2] ** np.array([0.28, 0.3, 0.2])

    assert find_tissue(section_overview(counterstain)).quality.flags == []
    assert find_tissue(section_overview(lambda tissue: counterstain(tissue) ** 0.25)).quality.flags == ["weak stain"]


@pytest.mark.parametrize("folder", range(3))
def test_real_tissue_is_flagged_when_it_is_folded_or_faded(real_data, folder):
    section = lung_section(sorted((real_data / "lung-tiles").iterdir())[folder], 10).clip(0, 244) / 244
    folded = section.copy()
    folded[1000:1200] *= section[1200:1400]

    def flags(transmittance):
        pixels = np.pad(
            downsample((244 * transmittance).astype(np.uint8), 8), ((40, 40), (40, 40), (0, 0)), constant_values=244
        )
        return find_tissue(overview_of(pixels, 8)).quality.flags

    assert [flags(section), flags(folded), flags(section**0.25)] == [[], ["folds"], ["weak stain"]]


def test_tinted_shading_is_background_on_both_sides_of_a_section():
    overview = section_overview()
    pixels = np.tile(np.pad(overview.pixels[40:-40], ((0, 0), (400, 400), (0, 0)), "edge"), (2, 1, 1))
    shading = np.exp(-(np.linspace(0, 1, 1200) ** 2)[:, None] * (0.13, 0.16, 0.12))
    mask = find_tissue(overview_of(np.rint(pixels * shading).astype(np.uint8), 8)).mask
    assert mask[:, 445:755].mean() > 0.98
    assert not mask[:, :430].any() and not mask[:, 770:].any()


def test_real_fat_with_broken_walls_is_kept(real_data):
    slide = ts.open_slide(real_data / "tissue/unlabelled/fat-4.04mpp.jpg", mpp=4.04)
    mask = cv2.resize(find_tissue(read_overview(slide)).mask.astype(np.float32), (28, 26), interpolation=cv2.INTER_AREA)
    assert mask[16:22, 4:14].mean() > 0.9
    assert mask[1:6, 2:6].mean() < 0.01


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20))
def test_an_overview_is_reduced_to_the_same_pixels_on_the_cpu_and_in_pytorch(height, width, factor):
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    whole = np.pad(image, ((0, -height % factor), (0, -width % factor), (0, 0)), "edge")
    expected = np.floor(whole.reshape(len(whole) // factor, factor, -1, factor, 3).mean(axis=(1, 3)) + 0.5)
    np.testing.assert_array_equal(downsample(image, factor), expected)
    np.testing.assert_array_equal(downsample_tensor(torch.from_numpy(image), factor), expected)


def test_the_overview_is_that_of_the_cpu_on_every_device(device, tmp_path):
    with ts.open_slide(write_slide(tmp_path / "a.svs", DARK[:1001, :1203], MPP)) as slide:
        overview = read_overview(slide, resolve_device(device), mpp=4)
        np.testing.assert_array_equal(overview.pixels, downsample(slide.read(0, 0, 1203, 1001).numpy(), 2))


SEGMENTER = """
import numpy as np
from {neighbour} import WIDTH_UM

def left(overview, mpp):
    assert overview.dtype == np.uint8 and overview.shape[2] == 3
    overview[:] = 0
    return np.indices(overview.shape[:2])[1] * mpp < WIDTH_UM
"""


@pytest.fixture
def segmenter(tmp_path, monkeypatch):
    """A segmenter in one file that imports its limit from a second. Returns its name and the second file."""
    monkeypatch.syspath_prepend(tmp_path)
    neighbour = tmp_path / f"limit_{tmp_path.name}.py"
    neighbour.write_text("WIDTH_UM = 640")
    (tmp_path / "model.py").write_text(SEGMENTER.format(neighbour=neighbour.stem))
    return f"{tmp_path / 'model.py'}:left", neighbour


def test_a_segmenter_in_a_file_decides_the_tiles_and_is_recorded(kept, segmenter):
    scene = blank()
    place(scene, (2, 2, 18, 18), DARK)
    assert kept(scene, segmenter=segmenter[0]) == tiles_in(0, 0, 5, 20)
    assert kept.report.tissue_detector.startswith("model.py:left@")
    assert np.abs(np.subtract(kept.report.glass, 244)).max() <= 1


def test_a_segmenters_name_follows_its_code_and_survives_pickling(segmenter):
    name, neighbour = segmenter
    detector = pickle.loads(pickle.dumps(TissueDetector(name)))
    assert detector(section_overview()).mask.sum() == 400 * 80
    assert detector.name == detector.cache_key == TileSettings(segmenter=name).stored()["segmenter"]
    neighbour.write_text("WIDTH_UM = 320")
    assert TissueDetector(name).name != detector.name


def test_callables_with_the_same_code_do_not_share_cached_masks():
    first, second = (TissueDetector(lambda pixels, _, limit=limit: pixels[..., 1] < limit) for limit in (100, 200))
    assert first.name == second.name and first.cache_key != second.cache_key


@pytest.mark.parametrize("convert", [np.uint8, np.float32, torch.from_numpy, lambda mask: mask * np.uint8(255)])
def test_a_segmenter_may_return_any_binary_array(convert):
    mask = np.tri(400, dtype=bool)
    np.testing.assert_array_equal(TissueDetector(lambda *_: convert(mask))(section_overview()).mask, mask)


@pytest.mark.parametrize(
    ("returned", "fault"),
    [
        (None, "NoneType, not an array"),
        (np.ones((40, 40), bool), r"shape \(40, 40\)"),
        (np.ones((400, 400, 1), bool), r"shape \(400, 400, 1\)"),
        (np.full((400, 400), "a"), "an array of <U1"),
        (np.tri(400) * 0.7, "from 0 to 0.7, which may be probabilities"),
        (np.tri(400, dtype=int) + 1, "from 1 to 2, which may be probabilities or classes"),
    ],
)
def test_a_segmenters_mask_of_another_shape_or_type_is_refused(returned, fault):
    with pytest.raises(ts.InputError, match=rf"{fault}.*must return a boolean array .* \(400, 400\)"):
        TissueDetector(lambda *_: returned)(section_overview())


def test_an_error_in_the_segmenter_fails_the_slide_and_names_the_cause():
    with pytest.raises(ts.SlideError, match="raised ZeroDivisionError: division by zero"):
        TissueDetector(lambda *_: 1 / 0)(section_overview())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segmenter": "model.py"}, "must be a function, or its name as FILE.py:FUNCTION"),
        ({"segmenter": "missing.py:left"}, "there is no file missing.py"),
        ({"segmenter": "model.py:right"}, "has no attribute 'right'"),
        ({"segmenter": "model.py:WIDTH_UM"}, "is int, not a function"),
        ({"segmenter": "model.py:left", "masks": "."}, "give only one of them"),
    ],
)
@pytest.mark.usefixtures("segmenter")
def test_a_wrong_segmenter_is_refused_before_any_slide_is_read(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.InputError, match=message):
        ts.TileStream("a.svs", **options)
