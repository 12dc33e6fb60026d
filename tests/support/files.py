"""Makes slides of every kind, whole and damaged, and reads them with independent references."""

import io

import numpy as np
import openslide
import tifffile
import torch
from PIL import Image

import tilestream as ts

SUBSAMPLING = {"444": 0, "422": 1, "420": 2}


def jpeg(pixels, sampling="444", **options):
    """Pillow's JPEG; `sampling` may be "rgb"."""
    stream = io.BytesIO()
    colour = {"keep_rgb": True} if sampling == "rgb" else {"subsampling": SUBSAMPLING[sampling]}
    Image.fromarray(pixels).save(stream, "JPEG", **{"quality": 80, **colour, **options})
    return stream.getvalue()


def unjpeg(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def tiles_of(pixels, side=256, padding=(255, 0, 255)):
    for y in range(0, pixels.shape[0], side):
        for x in range(0, pixels.shape[1], side):
            tile, part = np.full((side, side, 3), padding, np.uint8), pixels[y : y + side, x : x + side]
            tile[: part.shape[0], : part.shape[1]] = part
            yield tile


def reduced(pixels, factor):
    height, width = (side // factor * factor for side in pixels.shape[:2])
    return np.asarray(Image.fromarray(pixels[:height, :width]).reduce(factor))


def resolution(mpp):
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"} if mpp else {}


def write_tiff(path, pixels, mpp=0.5, factors=(1,), bigtiff=False, **options):
    """A lossless tiled pyramid, unless `options` say otherwise."""
    options = {"tile": (256, 256), "compression": "zlib", "compressionargs": {"level": 1}, "metadata": None} | options
    if options["compression"] != "zlib":
        options["compressionargs"] = None
    with tifffile.TiffWriter(path, bigtiff=bigtiff) as tiff:
        for factor in factors:
            level = pixels if factor == 1 else reduced(pixels, factor)
            tiff.write(level, subfiletype=int(factor > 1), **resolution(mpp and mpp * factor), **options)
    return path


def write_encoded(path, shape, tiles, side=256, mpp=0.5, compression="jpeg", tags=(), **options):
    """A TIFF of tiles that are encoded already. `tags` are overwritten afterwards."""
    layout = {"shape": shape, "dtype": "uint8", "tile": (side, side), "metadata": None}
    tifffile.imwrite(path, iter(tiles), compression=compression, **layout, **resolution(mpp), **options)
    return set_tags(path, **dict(tags))


def set_tags(path, page=0, **tags):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages[page].tags[name].overwrite(value)
    return path


def resize_tiles(path, tiles, fraction, page=0):
    """Keep only `fraction` of the bytes of some source tiles."""
    with tifffile.TiffFile(path) as tiff:
        counts = np.array(tiff.pages[page].databytecounts)
    counts[list(tiles)] = counts[list(tiles)] * fraction
    return set_tags(path, page, TileByteCounts=counts.tolist())


def overwrite_tile(path, tile, at, data, page=0):
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[page].dataoffsets[tile]
    with path.open("r+b") as file:
        file.seek(offset + at)
        file.write(data)
    return path


def openslide_region(path, x, y, width, height, level=0):
    with openslide.OpenSlide(path) as slide:
        region = np.asarray(slide.read_region((x, y), level, (width, height)))
    return np.where(region[..., 3:] == 0, 255, region[..., :3]).astype(np.uint8)


def read_all(path, device="cpu", level=0, **options):
    slide = ts.open_slide(path, **options)
    return slide.read(0, 0, slide.levels[level].width, slide.levels[level].height, level, device).cpu().numpy()


def collect(slides, **options):
    """Images, coordinates and the first slide's report."""
    stream = ts.TileStream(slides, **{"device": "cpu"} | options)
    batches = list(stream)
    images = torch.cat([batch.images.cpu() for batch in batches]).numpy() if batches else np.empty(0)
    coords = torch.cat([batch.coords for batch in batches]).numpy() if batches else np.empty((0, 2), np.int64)
    return images, coords, stream.reports[0]


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).max()


def leica_description():
    """A scan of 1000 x 700 px, at (200, 100) on a slide of 1400 x 1000."""
    return (
        '<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection sizeX="700000" sizeY="500000">'
        '<image><device model="Leica SCN400" version="1"/>'
        '<pixels><dimension sizeX="1000" sizeY="700" ifd="0"/></pixels>'
        '<view sizeX="500000" sizeY="350000" offsetX="100000" offsetY="50000"/><scanSettings>'
        "<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
        "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        "</collection></scn>"
    )


def assert_streams_openslides_tiles(path, device, mpp=0.5):
    """On a grid and at random, with every source tile taken by the decoder that the report names."""
    options = {"size": 128, "mpp": mpp, "device": device, "batch_size": 6}
    images, coords, report = collect(path, **options)
    assert (report.status, report.declined_tiles) == ("done", 0)
    assert report.decoder == ("gpu-jpeg" if device.kernels else "cpu-jpeg")
    drawn = next(iter(ts.TileStream(path, sampler=ts.UniformSampler(), **options)))
    for image, (x, y) in zip([*images[::5], *drawn.images.cpu()], [*coords[::5], *drawn.coords], strict=True):
        assert difference(image, openslide_region(path, int(x), int(y), 128, 128, report.level)) == 0
