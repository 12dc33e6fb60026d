"""Which tiles stay: the mask and the background filter together, on scenes with known contents."""

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image
from scipy import ndimage

import tilestream as ts
from tests.support.files import collect, resize_tiles, write_tiff
from tests.support.tissue import STAINS, lung_section, overview_of, recolour
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.tiling.tissue.detection import TissueDetector, find_tissue
from tilestream.tiling.tissue.morphology import ConnectedComponents, Morphology, any_in_blocks, enlarge
from tilestream.tiling.tissue.overview import read_overview

# Tiles of 128 µm, as by default, on scenes small enough to be quick.
MPP, SIZE = 2.0, 64
PALE, PINK = (238, 225, 235), (225, 150, 190)
DARK = generate_tissue(1280, 1280, MPP)


def glass(colour=244, noise=1.5, side=1280):
    grain = np.random.default_rng(0).normal(0, noise, (side, side, 3))
    return np.clip(np.rint(grain + colour), 0, 255).astype(np.uint8)


def cells(left, top, right, bottom):
    return {(column, row) for column in range(left, right) for row in range(top, bottom)}


def put(scene, box, pixels):
    left, top, right, bottom = (SIZE * side for side in box)
    scene[top:bottom, left:right] = pixels[top:bottom, left:right] if np.ndim(pixels) == 3 else pixels
    return cells(*box)


@pytest.fixture
def kept(tmp_path):
    def run(scene, **options):
        _, coords, run.report = collect(write_slide(tmp_path / "a.svs", scene, MPP), size=SIZE, mpp=MPP, **options)
        return set(map(tuple, (coords // SIZE).tolist()))

    return run


def honeycomb(side=1280, pitch=40):
    """Fat: cells 80 µm across, with walls 2 µm thick."""
    pixels = glass(side=side)
    for row, y in enumerate(range(0, side, pitch)):
        pixels[y] = PINK
        pixels[y : y + pitch, row % 2 * pitch // 2 :: pitch] = PINK
    return pixels


def share_brighter_than_220(scene, column, row):
    grey = Image.fromarray(scene[row * SIZE : (row + 1) * SIZE, column * SIZE : (column + 1) * SIZE]).convert("L")
    return (np.asarray(grey) >= 220).mean()


def test_pale_tissue_stays_beside_dark(device, kept):
    scene = glass()
    expected = put(scene, (2, 2, 7, 9), DARK) | put(scene, (10, 3, 18, 15), glass(PALE))
    assert share_brighter_than_220(scene, 12, 5) > 0.85
    assert kept(scene, device=device) == expected


def test_fat_enclosed_by_tissue_stays(device, kept):
    scene = glass()
    expected = put(scene, (2, 2, 16, 16), DARK)
    put(scene, (4, 4, 14, 14), honeycomb())
    assert share_brighter_than_220(scene, 8, 8) > 0.85
    assert kept(scene, device=device) == expected


def test_fat_on_its_own_stays(kept):
    scene = glass()
    expected = put(scene, (4, 4, 14, 14), honeycomb())
    assert cells(5, 5, 13, 13) <= kept(scene) <= expected


@pytest.mark.parametrize("colour", [(205, 205, 205), (170, 172, 168), (215, 208, 190), (226, 212, 228)])
def test_dim_or_tinted_glass_goes_even_beside_white_fill(device, kept, colour):
    scene = glass(colour)
    expected = put(scene, (3, 3, 9, 9), generate_tissue(1280, 1280, MPP, glass=colour))
    put(scene, (13, 0, 20, 20), 255)
    assert share_brighter_than_220(scene, 1, 1) < 0.85
    assert kept(scene, device=device) == expected
    assert np.abs(np.subtract(kept.report.glass, colour)).max() <= 2


def test_pale_tissue_stays_where_the_scanner_makes_glass_pure_white(kept):
    scene = glass(255, noise=0)
    expected = put(scene, (1, 1, 5, 5), DARK) | put(scene, (7, 2, 19, 19), glass(PALE))
    assert kept(scene) == expected


def test_a_large_lumen_is_background(kept):
    scene = glass()
    assert put(scene, (2, 2, 16, 16), DARK) - put(scene, (6, 6, 12, 12), glass()) == kept(scene)


def test_a_slide_with_no_glass_is_all_tissue(kept):
    assert kept(DARK) == cells(0, 0, 20, 20)
    assert kept.report.glass is None


def test_a_small_biopsy_and_a_blurred_slide_stay(kept):
    scene = glass(side=5120)
    assert put(scene, (9, 9, 11, 10), DARK) == kept(scene)
    scene = glass()
    assert put(scene, (4, 4, 12, 12), DARK) <= kept(cv2.GaussianBlur(scene, (0, 0), 12)) <= cells(3, 3, 13, 13)


@pytest.mark.parametrize("ink", [(40, 160, 120), (30, 60, 180), (20, 20, 200), (25, 25, 30), (200, 30, 40)])
def test_pen_ink_goes_on_glass_and_over_tissue(kept, ink):
    scene = glass()
    tissue = put(scene, (2, 2, 18, 11), DARK)
    stroke = np.zeros(scene.shape[:2], np.uint8)
    cv2.line(stroke, (640, 0), (660, 1280), 255, 110)
    cover = cv2.GaussianBlur(stroke, (0, 0), 3)[..., None] / 255
    scene = (scene * (np.array(ink) / 244) ** cover).astype(np.uint8)
    found = kept(scene)
    assert tissue - cells(8, 0, 12, 20) <= found <= tissue - cells(9, 0, 11, 20)
    assert kept.report.ink_mm2 == pytest.approx(0.22 * 2.56, rel=0.4)


@pytest.mark.parametrize("colour", [(175, 35, 50), (55, 25, 95)], ids=["blood", "lymphocytes"])
def test_blood_and_dense_nuclei_are_not_ink(kept, colour):
    scene = glass()
    expected = put(scene, (2, 2, 16, 16), DARK)
    put(scene, (6, 6, 11, 11), glass(colour, noise=12))
    assert kept(scene) == expected


def test_a_blue_stain_is_not_ink(kept):
    scene = glass()
    expected = put(scene, (2, 2, 16, 16), generate_tissue(1280, 1280, MPP, stains=[(0.3, 0.8, 0.5), (0.85, 0.5, 0.2)]))
    assert kept(scene) == expected


@pytest.mark.parametrize(("grey", "width"), [(30, 8), (110, 30), (180, 50), (60, 100)])
def test_coverslip_edges_and_their_shadow_go(kept, grey, width):
    scene = glass()
    expected = put(scene, (2, 2, 9, 9), DARK)
    scene[:, 1000:] = glass((225, 224, 226))[:, 1000:]
    cv2.line(scene, (1000, 0), (990, 1280), (grey,) * 3, width)
    assert kept(scene) == expected


@pytest.mark.parametrize("scene", [glass(), glass(230, noise=12), glass(255, 0), glass(0, 0)], ids=range(4))
def test_a_slide_without_tissue_ends_empty_with_a_reason(kept, scene):
    assert kept(scene) == set()
    assert (kept.report.status, kept.report.background_tiles) == ("empty", 400)
    assert "tissue" in kept.report.reason


def test_unscanned_area_is_background_even_where_a_coarser_level_is_black(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.where(np.arange(1280)[:, None, None] < 512, 0, DARK), MPP, (1, 4))
    _, coords, report = collect(resize_tiles(path, range(10), 0), size=SIZE, mpp=MPP)
    assert cells(0, 9, 20, 20) <= set(map(tuple, (coords // SIZE).tolist())) <= cells(0, 8, 20, 20)
    assert report.damaged_tiles == 0


@pytest.mark.parametrize(("limit", "columns"), [(0.85, 7), (0.6, 6), (0.2, 6), (1, 20)])
def test_max_background_is_the_share_of_glass_that_a_tile_may_hold(device, kept, limit, columns):
    scene = glass()
    scene[:, : 6 * SIZE + 16] = DARK[:, : 6 * SIZE + 16]
    assert kept(scene, max_background=limit, device=device) == cells(0, 0, columns, 20)
    assert kept.report.dropped_mm2 == pytest.approx((20 - columns) * 20 * 0.128**2, abs=1e-3)


@pytest.mark.parametrize("name", ["histolab-no-tissue-green-pen.png", "histolab-no-tissue-line.png"])
def test_real_ink_and_a_real_coverslip_edge_give_no_tiles(real_data, name):
    assert collect(ts.open_slide(real_data / "stain" / name, mpp=1), size=64, mpp=1)[2].status == "empty"


def test_real_ink_over_tissue_goes_and_the_clean_part_stays(real_data):
    slide = ts.open_slide(real_data / "stain" / "histolab-medium-nuclei-score-green-pen-level1.png", mpp=2)
    _, coords, _ = collect(slide, size=SIZE, mpp=2)
    assert cells(2, 5, 8, 8) <= set(map(tuple, (coords // SIZE).tolist())) <= cells(0, 4, 8, 8)


@pytest.mark.parametrize(
    ("name", "fewest", "most"),
    [("CMU-1-Small-Region.svs", 42, 52), ("luna-1065626.svs", 20, 40), ("tcga-cr-7395-01a-01-ts1.svs", 150, 170)],
)
def test_real_slides_keep_their_tissue_and_no_blank_tile(real_data, name, fewest, most):
    images, _, report = collect(real_data / "slides" / name, slide_mpp=0.5)
    assert fewest <= report.tiles <= most
    assert (images.min(axis=3) < 225).mean(axis=(1, 2)).min() > 0.05


@pytest.mark.parametrize("background", [glass(), glass(255, noise=0)], ids=["grey", "white"])
@pytest.mark.parametrize("pale", [PALE, (239, 230, 237)])
def test_pale_tissue_around_a_dark_spot_is_not_taken_for_glass(kept, background, pale):
    disc = np.hypot(*(np.indices((1280, 1280)) - 640)) < 520
    scene = np.where(disc[..., None], glass(pale), background)
    put(scene, (9, 9, 11, 11), DARK)
    assert cells(5, 5, 15, 15) <= kept(scene) <= cells(1, 1, 19, 19)


def test_glass_whose_tint_changes_gradually_is_still_glass(kept):
    tint = np.linspace((236, 226, 236), (241, 236, 241), 1280)
    scene = glass(tint)
    assert put(scene, (2, 6, 7, 14), DARK) == kept(scene)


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
def test_a_green_or_blue_stain_on_a_third_of_a_section_stays(kept, stain, keep_nuclei):
    scene = glass()
    expected = put(scene, (1, 1, 19, 19), DARK)
    put(scene, (7, 1, 13, 19), recolour(DARK, STAINS[stain], keep_nuclei))
    assert kept(scene) == expected


@pytest.mark.parametrize("stain", STAINS)
def test_recoloured_real_tiles_stay(real_data, kept, stain):
    section = lung_section(min((real_data / "lung-tiles").iterdir()), 10)[: 2 * 16 * SIZE : 2, : 2 * 16 * SIZE : 2]
    scene = glass()
    expected = put(scene, (2, 2, 18, 18), np.pad(section, ((2 * SIZE, 0), (2 * SIZE, 0), (0, 0))))
    put(scene, (7, 2, 12, 18), recolour(scene, STAINS[stain]))
    assert kept(scene) == expected


@pytest.mark.parametrize("stain", STAINS)
def test_a_green_needle_biopsy_is_not_a_pen_stroke(kept, stain):
    scene = glass()
    assert put(scene, (1, 8, 19, 10), recolour(DARK, STAINS[stain], keep_nuclei=False)) == kept(scene)


@pytest.mark.parametrize("ink", [(70, 40, 75), (45, 25, 50)])
def test_purplish_black_marker_goes(kept, ink):
    scene = glass()
    tissue = put(scene, (2, 2, 18, 11), DARK)
    scene[:, 9 * SIZE : 11 * SIZE] = scene[:, 9 * SIZE : 11 * SIZE] * (np.array(ink) / 244)
    assert tissue - cells(8, 0, 12, 20) <= kept(scene) <= tissue - cells(9, 0, 11, 20)


def scatter(scene, count, colour, box):
    """Draw cells 12 µm across, and return the tiles that hold their centres."""
    centres = np.random.default_rng(1).integers(SIZE * box[0], SIZE * box[1], (count, 2))
    for centre in centres.tolist():
        cv2.circle(scene, centre, 3, colour, -1)
    return set(map(tuple, (centres // SIZE).tolist()))


@pytest.mark.parametrize("count", [80, 1500])
@pytest.mark.parametrize("colour", [(110, 80, 170), (90, 170, 170)], ids=["purple", "green"])
def test_a_sparse_preparation_keeps_the_tiles_that_hold_its_cells(device, kept, count, colour):
    scene = glass()
    with_cells = scatter(scene, count, colour, (3, 17))
    found = kept(scene, device=device)
    assert len(found & with_cells) >= 0.95 * len(with_cells)
    assert len(found - with_cells) <= 0.25 * len(with_cells)


def test_grey_dust_is_not_a_sparse_preparation(kept):
    scene = glass()
    scatter(scene, 80, (120, 120, 120), (0, 20))
    assert kept(scene) == set()


def test_a_nearly_unstained_core_stays_and_a_shadow_of_its_colour_goes(kept):
    scene, shadow = glass(), np.zeros((1280, 1280), np.float32)
    expected = put(scene, (2, 2, 7, 7), (glass(230) + (DARK[..., 1:2] - 120.0) / 16).astype(np.uint8))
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
