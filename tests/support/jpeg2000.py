"""Makes JPEG 2000 streams of every kind, whole and damaged. The coding itself is always OpenJPEG's."""

import io
import itertools
import struct
from dataclasses import dataclass, replace

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tilestream_kernels.jpeg import TILE
from tilestream_kernels.jpeg2000.decode import read_streams
from tilestream_kernels.jpeg2000.packets import SPARE_BYTES

PROGRESSIONS = ("LRCP", "RLCP", "RPCL", "PCRL", "CPRL")
SAMPLINGS = {"444": (1, 1), "422": (2, 1), "420": (2, 2)}
SOC, SIZ, COD, COC, PLT, QCD, QCC, RGN, POC, PPM, SOT, SOP, EPH, SOD, EOC = (
    bytes([0xFF, code]) for code in bytes.fromhex("4f 51 52 53 58 5c 5d 5e 5f 60 90 91 92 93 d9")
)


def encode(pixels, lossless=False, levels=2, layers=1, boxed=False, mct=True, ratio=4, **options):
    """Pillow's stream. Its `options` include progression, codeblock_size, precinct_size, tile_size and offset."""
    ratios = [ratio * 2**n for n in range(layers - 1, 0, -1)] + [0 if lossless else ratio]
    stream = io.BytesIO()
    Image.fromarray(pixels).save(
        stream,
        "JPEG2000",
        irreversible=not lossless,
        num_resolutions=levels + 1,
        quality_layers=ratios,
        no_jp2=not boxed,
        mct=int(mct),
        **options,
    )
    return stream.getvalue()


def to_ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def from_ycbcr(samples):
    luma, blue, red = np.moveaxis(samples - np.array([0.0, 128, 128]), -1, 0)
    rgb = np.dstack([luma + 1.402 * red, luma - 0.34414 * blue - 0.71414 * red, luma + 1.772 * blue])
    return rgb.round().clip(0, 255).astype(np.uint8)


def segment(marker, body):
    return marker + struct.pack(">H", len(body) + 2) + body


def segments(stream):
    """The body of each segment before a raw stream's first packet, and where that packet starts."""
    found, at = {}, 2
    while stream[at : at + 2] != SOD:
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        found[stream[at : at + 2]], at = stream[at + 4 : end], end
    return found, at + 2


def with_segment(stream, marker, body):
    """Replace a segment of the main header, or add one at its end."""
    old = segments(stream)[0].get(marker)
    if old is None:
        return stream.replace(SOT, segment(marker, body) + SOT, 1)
    return stream.replace(segment(marker, old), segment(marker, body), 1)


def with_byte(stream, marker, index, value):
    body = bytearray(segments(stream)[0][marker])
    body[index] = value
    return with_segment(stream, marker, bytes(body))


def with_derived_quantisation(stream):
    """Another picture, but a valid one if the stream has five levels."""
    steps = segments(stream)[0][QCD]
    return with_segment(stream, QCD, bytes([steps[0] & 0xE0 | 1]) + steps[1:3])


def with_more_planes(stream, count):
    """The same picture from steps 2 ** `count` times as fine, of which the last bits are left out."""
    steps = segments(stream)[0][QCD]
    finer = np.frombuffer(steps[1:], ">u2") + (count << 11)
    return with_segment(stream, QCD, steps[:1] + finer.astype(">u2").tobytes())


def with_sycc_box(boxed):
    return boxed.replace(b"colr\1\0\0\0\0\0\x10", b"colr\1\0\0\0\0\0\x12")


@dataclass(frozen=True)
class Spliced:
    """Three planes coded one by one, as one stream. This reaches what Pillow and imagecodecs cannot write."""

    size: bytes
    coding: bytes
    """COD and QCD for the first plane, COC and QCC for the others."""
    packets: list[bytes]
    pixels: np.ndarray
    """The planes as OpenJPEG decodes each alone, with chroma repeated."""

    @classmethod
    def of(cls, samples, sampling="444", progression="LRCP", layers=1, each=({}, {}, {}), **options):
        """`options` are those of `encode`, and `each` has more for each plane."""
        height, width, _ = samples.shape
        steps = [(1, 1), SAMPLINGS[sampling], SAMPLINGS[sampling]]
        size = struct.pack(">H8IH", 0, width, height, 0, 0, width, height, 0, 0, 3)
        coding, packets, planes = b"", [], []
        for component, (dx, dy) in enumerate(steps):
            plane = samples[::dy, ::dx, component].copy()
            stream = encode(plane, layers=layers, mct=False, plt=True, **options | each[component])
            planes.append(imagecodecs.jpeg2k_decode(stream).repeat(dy, 0).repeat(dx, 1)[:height, :width])
            size += bytes([7, dx, dy])
            found = segments(stream)[0]
            cod, qcd, index = found[COD], found[QCD], bytes([component])
            if component:
                coding += segment(COC, index + cod[:1] + cod[5:]) + segment(QCC, index + qcd)
            else:
                coding += segment(COD, cod[:1] + bytes([PROGRESSIONS.index(progression)]) + cod[2:]) + segment(QCD, qcd)
            for (layer, resolution, *position), packet in _packets(stream, width, height, dx, dy):
                keys = {"L": layer, "R": resolution, "C": component, "P": position}
                packets.append(([keys[letter] for letter in progression], packet))
        return cls(segment(SIZ, size), coding, [packet for _, packet in sorted(packets)], np.dstack(planes))

    def stream(self, parts=1, open_ended=False, overridden=b""):
        """With `overridden` segments in the main header, the real ones go in the first tile-part's."""
        out = SOC + self.size + (overridden or self.coding)
        cuts = np.linspace(0, len(self.packets), parts + 1).astype(int)
        for part, (first, end) in enumerate(itertools.pairwise(cuts)):
            body = (self.coding if overridden and not part else b"") + SOD + b"".join(self.packets[first:end])
            length = 0 if open_ended and part == parts - 1 else 12 + len(body)
            out += segment(SOT, struct.pack(">HIBB", 0, length, part, parts)) + body
        return out + EOC

    def with_sop(self):
        return self._restyled(2, [segment(SOP, n.to_bytes(2)) + packet for n, packet in enumerate(self.packets)])

    def with_eph(self):
        """For one layer. Our parser finds where the headers end, so check the result with another decoder."""
        stream = self.stream()
        bodies = read_streams(*batch([stream], [self.pixels.shape[:2]])).blocks["start"] - segments(stream)[1]
        packets = []
        for packet in self.packets:
            end = bodies[bodies > 0].min(initial=len(packet))
            packets.append(packet[:end] + EPH + packet[end:])
            bodies -= len(packet)
        return self._restyled(4, packets)

    def _restyled(self, flag, packets):
        return replace(self, coding=self.coding[:4] + bytes([self.coding[4] | flag]) + self.coding[5:], packets=packets)


def _packets(stream, width, height, dx, dy):
    """Each packet of one plane's LRCP stream, after its layer, resolution, y and x."""
    found, at = segments(stream)
    layers, levels, precincts = int.from_bytes(found[COD][2:4]), found[COD][5], found[COD][10:]
    lengths = iter(found[PLT][1:])
    for layer, resolution in itertools.product(range(layers), range(levels + 1)):
        down, across = (side + levels - resolution for side in divmod(precincts[resolution] if precincts else 255, 16))
        for y, x in itertools.product(range(0, height, dy << down), range(0, width, dx << across)):
            length = 0
            while (byte := next(lengths)) & 128:
                length = (length | byte & 127) << 7
            yield (layer, resolution, y, x), stream[at : (at := at + (length | byte))]


def deepest(side):
    """A square in which each 4 x 4 code-block has its own packet, 30 bit-planes, all 88 passes, and no bytes."""
    flat = Spliced.of(np.zeros((side, side, 3), np.uint8), levels=0)
    coding = segment(COD, bytes([1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0x22])) + segment(QCD, bytes([0x42, 29 << 3, 0]))
    return replace(flat, coding=coding, packets=[bytes.fromhex("ff7b3000")] * (3 * side * side // 16)).stream()


def fuzzing_seeds(picture):
    """A shape, and small streams of it that have every feature between them."""
    pixels = picture[:17, :22]
    return pixels.shape[:2], [
        encode(pixels, ratio=2),
        encode(pixels, lossless=True, levels=0, boxed=True),
        encode(pixels, lossless=True, layers=3, progression="PCRL", precinct_size=(16, 16), codeblock_size=(4, 4)),
        Spliced.of(pixels, "420", "RPCL", ratio=1.1).with_eph().with_sop().stream(parts=3),
        Spliced.of(pixels, "422", "CPRL", layers=2, lossless=True, precinct_size=(16, 32)).stream(open_ended=True),
    ]


def damaged(stream, rng):
    """A few bytes changed, mostly in the headers and the first packets, and now and then a piece cut out."""
    data, reach = bytearray(stream), rng.choice([stream.index(SOD) + 30, len(stream)])
    for at in rng.integers(0, min(reach, len(data)), rng.integers(1, 4)):
        data[at] = rng.choice([0, 255, rng.integers(8), rng.integers(256), data[at] ^ 1 << rng.integers(8)])
    if rng.random() < 0.1:
        first, end = sorted(rng.integers(0, len(data) + 9, 2))
        del data[first:end]
    return bytes(data)


def batch(streams, shapes, ycbcr=False):
    """The bytes, with no more to spare than the kernels may read, and the rows of `TILE`."""
    lengths, sizes = np.array([len(stream) for stream in streams]), 3 * np.prod(shapes, axis=1)
    tiles = np.zeros(len(streams), TILE)
    tiles["start"], tiles["end"] = np.cumsum(lengths) - lengths, np.cumsum(lengths)
    tiles["height"], tiles["width"] = np.transpose(shapes)
    tiles["ycbcr"], tiles["pixels"] = ycbcr, np.cumsum(sizes) - sizes
    return np.frombuffer(b"".join(streams) + bytes(SPARE_BYTES), np.uint8), tiles


@dataclass(frozen=True)
class AperioTiles:
    """The level-0 tiles that lie wholly within a slide, longest first."""

    streams: list[bytes]
    corners: list[tuple[int, int]]
    shape: tuple[int, int]
    is_ycbcr: bool

    @classmethod
    def of(cls, path):
        data = path.read_bytes()
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            (height, width), offsets, counts = page.tile, page.dataoffsets, page.databytecounts
        corners = itertools.product(range(0, page.imagelength, height), range(0, page.imagewidth, width))
        tiles = [
            (data[offset : offset + count], (x, y))
            for offset, count, (y, x) in zip(offsets, counts, corners, strict=True)
            if x + width <= page.imagewidth and y + height <= page.imagelength
        ]
        streams, corners = zip(*sorted(tiles, key=lambda tile: -len(tile[0])), strict=True)
        return cls(list(streams), list(corners), (height, width), page.compression == 33003)
