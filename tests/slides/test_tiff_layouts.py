"""TIFFs from Bio-Formats, ImageJ and Akoya, with scenes or channels: the pixels that were written, or a refusal."""

import itertools
import pickle

import imagecodecs
import numpy as np
import pytest
import pyvips
import tifffile
from PIL import Image

import tilestream as ts
from tests.support.files import (
    collect,
    difference,
    jpeg,
    openslide_region,
    read_all,
    reduced,
    resolution,
    set_tags,
    tiles_of,
    unjpeg,
    write_encoded,
    write_tiff,
)
from tests.support.jpeg2000 import encode, to_ycbcr
from tilestream.cohorts.slide_list import list_slides
from tilestream.runs.pixels import RunPixels

BIOFORMATS = {"software": "OME Bio-Formats 7.3.1"}
TILED = {"tile": (256, 256)}
RED, GREEN, BLUE = -16776961, 16711935, 65535


@pytest.fixture(scope="module")
def pixels(tissue):
    return np.ascontiguousarray(tissue[:512, :768])


def planes_of(pixels):
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def mean_error(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("code", [7, 33003, 33004])
def test_bioformats_colours(device, tmp_path, pixels, code, is_planar):
    """It tags JPEG as YCbCr and JPEG 2000 as RGB. Only its interleaved JPEG is converted."""
    tiles = list(tiles_of(pixels))
    if is_planar:
        tiles = [np.ascontiguousarray(tile[..., plane]) for plane in range(3) for tile in tiles]
    streams = [jpeg(tile, quality=98) if code == 7 else encode(tile, lossless=True, mct=False) for tile in tiles]
    path = write_encoded(
        tmp_path / "a.tif",
        planes_of(pixels).shape if is_planar else pixels.shape,
        streams,
        compression="zlib",
        photometric="rgb",
        planarconfig="separate" if is_planar else "contig",
        tags={"Compression": code, "PhotometricInterpretation": 6 if code == 7 else 2},
        **BIOFORMATS,
    )
    assert mean_error(read_all(path, device), pixels) <= (2 if code == 7 else 0)


def test_planes_from_another_writer_follow_their_ycbcr_tag(tmp_path, pixels):
    path, options = tmp_path / "a.tif", {"photometric": "ycbcr", "planarconfig": "separate", "subsampling": (1, 1)}
    tifffile.imwrite(path, planes_of(to_ycbcr(pixels)), compression="zlib", **TILED, **options)
    assert difference(read_all(path), pixels) <= 3


@pytest.mark.parametrize(
    ("name", "error"),
    [("bioformats-jpeg2000.ome.tiff", 0), ("bioformats-planar-jpeg.ome.tiff", 4), ("rgb-as-channels.ome.tif", 4)],
)
def test_real_files_give_the_region_that_they_were_made_from(device, real_data, name, error):
    path = real_data / "awkward" / name
    if name.startswith("rgb"):
        expected = np.dstack([page.asarray() for page in tifffile.TiffFile(path).pages])
    else:
        expected = openslide_region(real_data / "slides" / "CMU-1-Small-Region.svs", 700, 900, 1024, 768)
    assert mean_error(read_all(path, device), expected) <= error


def write_ome(path, *images, **options):
    """Each image is its pixels, its name and its pixel size."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for samples, name, mpp in images:
            sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(samples, photometric="rgb", metadata={"Name": name} | sizes, **TILED | options)
    return path


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, tissue):
    """A file, and its scenes from largest to smallest. Two are equally large."""
    first, second, third = tissue[:600, :800], tissue[:512, 256:768], tissue[188:, :512]
    images = [(second, "s1", 0.5), (tissue[::-1], "macro image", 0.5), (first, "s2", 0.5), (third, "s3", 0.25)]
    images += [(tissue[:300, :300], "Label", 0.5), (tissue[:, ::-1], "s4", 7.0)]
    return write_ome(tmp_path_factory.mktemp("scenes") / "a.ome.tif", *images), [first, second, third]


def test_each_scene_is_a_slide_and_labels_and_overviews_are_not(scenes):
    path, expected = scenes
    sources = list_slides([path.parent, path])
    assert [source.id for source in sources] == ["a", "a.scene-2", "a.scene-3"]
    for source, pixels, mpp in zip(sources, expected, (0.5, 0.5, 0.25), strict=True):
        slide = pickle.loads(pickle.dumps(source.open()))
        assert (slide.id, slide.mpp, [each.id for each in list_slides(slide)]) == (source.id, mpp, [source.id])
        np.testing.assert_array_equal(slide.read(0, 0, slide.width, slide.height), pixels)
    named, coarse = "px, named as a label or overview", "px, as coarse as an overview"
    assert f"(1000 x 700 {named}; 300 x 300 {named}; 1000 x 700 {coarse})" in sources[0].open().notes[1]


@pytest.mark.parametrize(
    "name", ["Label image 2", "macro (overview)", "a.czi - label [RGB]", "LabelScan", "Overview_scan", "slidelabel"]
)
def test_a_label_is_never_a_slide_whatever_follows_the_word(tmp_path, pixels, name):
    path = write_ome(tmp_path / "a.ome.tif", (pixels, name, 0.5), (pixels[:300, :400], "scan", 0.5))
    assert len(list_slides(path)) == 1
    np.testing.assert_array_equal(read_all(path), pixels[:300, :400])
    with pytest.raises(ts.SlideError, match="only a label"):
        ts.open_slide(write_ome(tmp_path / "b.ome.tif", (pixels, name, None)))


@pytest.mark.parametrize("prefix", ["macrophages", "unlabelled", "label_study.svs -", "label study, section"])
def test_scenes_may_be_named_after_a_file_with_such_a_word(tmp_path, pixels, prefix):
    images = [(pixels[:side], f"{prefix} {name}", 0.5) for side, name in ((500, "A"), (400, "B"), (512, "label image"))]
    sources = list_slides(write_ome(tmp_path / "a.ome.tif", *images))
    assert [source.open().height for source in sources] == [500, 400]


def test_a_scene_without_a_pixel_size_is_listed_and_is_read_only_if_it_cannot_be_a_label(tmp_path, pixels):
    wide = np.tile(pixels[:64], (1, 7, 1))
    images = [(pixels, "a", 0.5), (pixels[:500, :700], "b", None), (wide, "c", None)]
    first, second, third = list_slides(write_ome(tmp_path / "a.ome.tif", *images))
    assert (first.open().width, second.open(slide_mpp=0.5).width) == (768, wide.shape[1])
    with pytest.raises(ts.SlideError, match=r"700 x 500 px .* may be a photograph of the label"):
        third.open(slide_mpp=0.5)


def test_a_scene_that_is_not_there_is_refused(scenes, slide_file):
    for path, scene in [(scenes[0], 4), (scenes[0], 0), (slide_file, 2)]:
        with pytest.raises(ts.SlideError, match=f"no scene {scene}"):
            ts.open_slide(path, scene=scene)
    with pytest.raises(ts.SlideError, match='`reader="auto"`'):
        ts.open_slide(scenes[0], reader="openslide")


def test_a_table_gives_its_patient_to_every_scene(scenes, tmp_path):
    (tmp_path / "slides.csv").write_text(f"path,patient_id\n{scenes[0]},p1\n")
    assert [source.patient_id for source in list_slides(tmp_path / "slides.csv")] == ["p1"] * 3


def test_levels_that_bioformats_wrote_as_images_are_not_scenes(tmp_path, pixels):
    levels = [(reduced(pixels, factor), f"Series {factor}", 0.5) for factor in (1, 2, 4)]
    assert len(list_slides(write_ome(tmp_path / "a.ome.tif", *levels, **BIOFORMATS))) == 1
    scaled = [(reduced(pixels, factor), "", 0.5 * factor) for factor in (1, 2)]
    assert len(list_slides(write_ome(tmp_path / "b.ome.tif", *scaled))) == 1
    assert len(list_slides(write_ome(tmp_path / "c.ome.tif", *levels[:2]))) == 2


def test_stored_plans_and_runs_keep_scenes_apart(scenes, tmp_path):
    path, expected = scenes
    for _ in range(2):  # the second stream finds the stored plans
        stream = ts.TileStream(path, 128, 0.5, sampler=ts.UniformSampler(), batch_size=24, device="cpu")
        batch = next(iter(stream))
        assert {0, 1} <= set(batch.slide.tolist())
        for image, scene, (x, y) in zip(batch.images, batch.slide.tolist(), batch.coords.tolist(), strict=True):
            if scene < 2 and (part := expected[scene][y : y + 128, x : x + 128]).shape == image.shape:
                np.testing.assert_array_equal(image, part)
    run = ts.embed(path, tmp_path / "run", "tilestream.demo.encoder:small", size=128, workers=0, device="cpu")
    for given in (None, path):
        tiles = RunPixels(run, given).tiles(["a", "a.scene-2"], np.zeros((2, 2), np.int64))
        np.testing.assert_array_equal(tiles, [scene[:128, :128] for scene in expected[:2]])


def test_real_scenes_are_tifffiles(device, real_data):
    path = real_data / "awkward" / "two-scenes.ome.tif"
    assert len(list_slides(path)) == 2
    for scene, series in ((1, 1), (2, 0)):
        assert difference(read_all(path, device, scene=scene), tifffile.imread(path, series=series)) == 0


def ome_channels(path, planes, names=None, axes="CYX", **channel):
    metadata = {"axes": axes, "Channel": ({"Name": names} if names else {}) | channel}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(planes, photometric="minisblack", metadata=metadata, subifds=1, **TILED)
        tiff.write(planes[..., ::2, ::2], photometric="minisblack", subfiletype=1, **TILED)
    return path


def imagej_channels(path, planes, names=None):
    metadata = {"axes": "CYX", "unit": "um"} | ({"Labels": names} if names else {})
    tifffile.imwrite(path, planes, imagej=True, resolution=(2, 2), metadata=metadata)
    return path


def qptiff_channels(path, planes, names=None):
    def described(kind, name=""):
        fields = f"<Version>{'0' * 120}</Version><ImageType>{kind}</ImageType><Name>{name}</Name>"
        text = f"<PerkinElmer-QPI-ImageDescription>{fields}</PerkinElmer-QPI-ImageDescription>"
        return {"description": text, "software": "PerkinElmer-QPI", "metadata": None}

    with tifffile.TiffWriter(path) as tiff:
        for kind, step in (("FullResolution", 1), ("ReducedResolution", 2)):
            for plane, name in zip(planes, names or [""] * len(planes), strict=True):
                tiff.write(plane[::step, ::step], **TILED, **described(kind, name))
        tiff.write(np.zeros((900, 900), np.uint8), **described("Overview"))
    return path


WRITERS = [ome_channels, imagej_channels, qptiff_channels]


@pytest.mark.parametrize("write", WRITERS)
def test_three_brightfield_channels_are_rgb_in_any_order(tmp_path, pixels, write):
    np.testing.assert_array_equal(read_all(write(tmp_path / "a.tif", planes_of(pixels))), pixels)
    for order in map(list, itertools.permutations(range(3))):
        path = write(tmp_path / "a.tif", planes_of(pixels)[order], [("Red", "Green", "Blue")[n] for n in order])
        np.testing.assert_array_equal(read_all(path), pixels)
        if write is not imagej_channels:
            np.testing.assert_array_equal(read_all(path, level=1), pixels[::2, ::2])


def test_channels_are_found_by_their_colours_and_among_focal_planes(tmp_path, pixels):
    path = ome_channels(tmp_path / "a.tif", planes_of(pixels)[::-1], Color=[BLUE, GREEN, RED])
    np.testing.assert_array_equal(read_all(path), pixels)
    stack = np.stack([planes_of(pixels), np.zeros_like(planes_of(pixels))])
    for axes, planes in (("ZCYX", stack), ("CZYX", stack.swapaxes(0, 1))):
        np.testing.assert_array_equal(read_all(ome_channels(path, planes, axes=axes)), pixels)


def test_an_imagej_file_streams_at_its_own_pixel_size(device, tmp_path, pixels):
    images, coords, report = collect(imagej_channels(tmp_path / "a.tif", planes_of(pixels)), device=device)
    assert (report.slide_mpp, report.mpp_source) == (0.5, "ImageJ metadata")
    (x, y), image = coords[0], images[0]
    np.testing.assert_array_equal(image, pixels[y : y + 256, x : x + 256])


@pytest.mark.parametrize("write", WRITERS)
def test_other_channels_are_refused_by_name(tmp_path, pixels, write):
    planes = planes_of(pixels)
    for samples, names, cause in [
        (planes[:2], None, "2 separate channels"),
        (planes[[0, 1, 2, 0]], None, "4 separate channels"),
        (planes.astype(np.uint16), None, "3 separate channels of 16-bit"),
        ((255 - planes) // 2, ["Red", "Green", "Blue"], "dark background"),
        (planes, ["DAPI", "FITC", "Cy5"], r"fluorescence \(DAPI, FITC, Cy5\)"),
        (planes, ["Hematoxylin", "Eosin", "Residual"], "other than red, green and blue"),
    ]:
        with pytest.raises(ts.SlideError, match=f"{cause}.* not supported; .*export"):
            ts.open_slide(write(tmp_path / "a.tif", samples, names))


def test_grey_pages_are_not_read_unless_the_file_says_what_they_are(tmp_path, pixels):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, planes_of(pixels), photometric="minisblack", metadata=None)
    with pytest.raises(ts.SlideError, match="3 grey pages"):
        ts.open_slide(path)
    tifffile.imwrite(path, planes_of(pixels), photometric="minisblack", metadata={"axes": "CYX"})
    np.testing.assert_array_equal(read_all(path), pixels)
    for count, options in [(3, {"imagej": True}), (2, {"imagej": True}), (3, {"ome": True}), (3, {})]:
        tifffile.imwrite(path, planes_of(pixels)[:count], photometric="minisblack", metadata={"axes": "ZYX"}, **options)
        with pytest.raises(ts.SlideError, match=f"{count} grey pages"):
            ts.open_slide(path)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_imagej_slices_named_as_colours_are_rgb(tmp_path, pixels, order):
    metadata = {"axes": "ZYX", "Labels": [("Red", "Green", "Blue")[n] for n in order]}
    tifffile.imwrite(tmp_path / "a.tif", planes_of(pixels)[order], imagej=True, metadata=metadata)
    np.testing.assert_array_equal(read_all(tmp_path / "a.tif"), pixels)


def test_a_channel_whose_siblings_are_in_other_files_is_refused(tmp_path, pixels):
    entries = "".join(f'<TiffData FirstC="{n}" IFD="0"><UUID>urn:{n}</UUID></TiffData>' for n in range(3))
    sizes = 'SizeX="768" SizeY="512" SizeC="3" SizeZ="1" SizeT="1" DimensionOrder="XYCZT"'
    xml = f'<OME UUID="urn:1"><Image><Pixels {sizes}>{entries}</Pixels></Image></OME>'
    with pytest.raises(ts.SlideError, match="each has a page in this file"):
        ts.open_slide(write_tiff(tmp_path / "a.ome.tif", pixels[..., 1], description=xml))


def test_a_fourth_sample_that_is_not_alpha_hides_nothing(tmp_path, pixels):
    padded = np.dstack([pixels, np.zeros_like(pixels[..., 0])])
    path = write_tiff(tmp_path / "a.tif", padded, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(read_all(path), pixels)


def test_grey_jpeg_with_alpha_is_not_damaged(tmp_path, pixels):
    samples = np.dstack([pixels[..., 1], np.full_like(pixels[..., 1], 255)])
    path = write_tiff(tmp_path / "a.tif", samples, compression="jpeg", photometric="minisblack", extrasamples=[2])
    assert difference(read_all(path), tifffile.imread(path)[..., [0, 0, 0]]) <= 1


def test_real_grey_jpeg_with_alpha_is_tifffiles_over_white(real_data):
    path = real_data / "awkward" / "grey-alpha-jpeg.tiff"
    image = Image.fromarray(tifffile.imread(path)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert difference(read_all(path), expected) <= 1


def test_lossless_jpeg_is_unsupported_and_one_such_tile_is_damage(tmp_path, pixels):
    lossless = [bytes(imagecodecs.jpeg8_encode(tile, lossless=True)) for tile in tiles_of(pixels)]
    with pytest.raises(ts.SlideError, match=r"lossless .*JPEG is not supported; convert"):
        ts.open_slide(write_encoded(tmp_path / "a.tif", pixels.shape, lossless))
    streams = [jpeg(tile) for tile in tiles_of(pixels)]
    slide = ts.open_slide(write_encoded(tmp_path / "b.tif", pixels.shape, [*streams[:-1], lossless[-1]]))
    np.testing.assert_array_equal(slide.read(0, 0, 256, 256), unjpeg(streams[0]))


@pytest.mark.parametrize("tile", [None, (256, 256)])
def test_a_turned_image_is_refused_and_the_advice_works(tmp_path, pixels, tile):
    path = write_tiff(tmp_path / "a.tif", pixels, tile=tile, extratags=[(274, "H", 1, 1)])
    np.testing.assert_array_equal(read_all(path), pixels)
    for orientation in (2, 3, 4, 5, 7, 8, 6):
        with pytest.raises(ts.SlideError, match=f"Orientation {orientation}.*vips autorot"):
            ts.open_slide(set_tags(path, Orientation=orientation))
    pyvips.Image.new_from_file(path).autorot().write_to_file(f"{tmp_path}/b.tif[tile,pyramid]")
    np.testing.assert_array_equal(read_all(tmp_path / "b.tif"), np.rot90(pixels, -1))


@pytest.mark.parametrize("tile", [None, (256, 256)])
@pytest.mark.parametrize("shapes", [[(512, 768), (300, 300)], [(512, 768), (512, 768)], [(500, 500), (300, 300)]])
def test_each_full_image_of_a_plain_tiff_is_a_scene(tmp_path, pixels, tile, shapes):
    path = tmp_path / "a.tif"
    images = [each[:height, :width] for each, (height, width) in zip((pixels, pixels[::-1]), shapes, strict=True)]
    with tifffile.TiffWriter(path) as tiff:
        for image, description in [*((image, None) for image in images), (pixels[:200, :450], "Label scan")]:
            tiff.write(image, tile=tile, metadata=None, description=description, **resolution(0.5))
            if tile:
                tiff.write(image[::2, ::2], tile=tile, metadata=None, subfiletype=1)
    assert [source.id for source in list_slides(path)] == ["a", "a.scene-2"]
    for scene, image in enumerate(images, 1):
        np.testing.assert_array_equal(read_all(path, scene=scene), image)
        if tile:
            np.testing.assert_array_equal(read_all(path, level=1, scene=scene), image[::2, ::2])


def test_the_kernels_stream_the_real_awkward_files_as_the_cpu_does(kernel_device, real_data):
    readable = ("bioformats", "dicom", "rgb", "two-scenes")
    sources = [source for source in list_slides(real_data / "awkward") if source.id.startswith(readable)]
    assert len(sources) == 6
    for source in sources:
        images, coords, report = collect(source, device=kernel_device, slide_mpp=0.5)
        expected_images, expected_coords, _ = collect(source, slide_mpp=0.5)
        assert (report.status, report.declined_tiles) == ("done", 0)
        np.testing.assert_array_equal(coords, expected_coords)
        assert difference(images, expected_images) <= 1
