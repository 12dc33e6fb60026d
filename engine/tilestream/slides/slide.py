"""A slide: its levels, its pixel size, and regions of it."""

from __future__ import annotations

import base64
import html
import io
import math
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..core import forks
from ..core.arrays import Indices
from ..core.errors import InputError, SlideError, one_line
from ..core.settings import StrPath, errors_name_keywords
from ..storage.urls import Location, Url, locate
from .files import scene_id, slide_id
from .formats.table import open_reader
from .reader import WHITE, Bounds, Level, PixelSize, choose_level, snap_scale, to_level
from .settings import ReaderName

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

    from ..core.devices import DeviceLike
    from .decoding.cpu import Layer

MPP_GIVEN, MPP_FROM_OPTION = "given", "--slide-mpp"

_BAND_PIXELS = 1 << 24
_PREVIEW_SIDE, _MAX_PREVIEW_PIXELS = 384, 10**8


def open_slide(
    path: StrPath | Url,
    mpp: float | None = None,
    *,
    slide_mpp: float | None = None,
    reader: ReaderName = "auto",
    icc: bool = False,
    scene: int = 1,
) -> Slide:
    """Open a slide, or raise `SlideError` with the reason. This reads only the file's headers.

    Args:
        path: A slide file, the folder of a DICOM series, or an https://, s3:// or gs:// URL.
        mpp: The pixel size of level 0 in µm. It overrides the one in the file.
        slide_mpp: The pixel size to use only if the file has none, or an implausible one.
        reader: `openslide` or `cucim` decodes with that library, on the CPU.
        icc: Convert the pixels from the slide's colour profile to sRGB.
        scene: The scene to open, in a file that has several. They are numbered from 1, largest first.
    """
    location = locate(path)
    with errors_name_keywords():
        return Slide(
            location.expanduser() if isinstance(location, Path) else location, mpp, slide_mpp, reader, icc, scene
        )


class Slide:
    """A whole-slide image, as `open_slide` returns it.

    A slide can be read from many threads, pickled, and used in a forked process. A `with` block closes it.
    A notebook shows it as a thumbnail beside its `properties`.
    """

    @forks.reading
    def __init__(
        self, path: Location, mpp: float | None, slide_mpp: float | None, reader: ReaderName, icc: bool, scene: int = 1
    ) -> None:
        self.opened_with = slide_mpp, reader, icc
        self.scene, self.given_mpp = scene, mpp
        self.path = path
        """The path or URL of the slide."""
        self.id = scene_id(slide_id(path), scene)
        """The name of the slide in tables and outputs. It is usually the file name without its extension."""
        self.reader = open_reader(path, reader, scene)
        header = self.reader.header
        self.format, self.codec, self.notes = header.format, header.codec, list(header.notes)
        self.levels: tuple[Level, ...] = header.levels
        """The levels of the pyramid, finest first. Each has a `width`, a `height` and a `downsample`."""
        self.width = self.levels[0].width
        """The width of level 0, in pixels."""
        self.height = self.levels[0].height
        """The height of level 0, in pixels."""
        self.icc_transform = _to_srgb(header.icc_profile) if icc and header.icc_profile else None

        given, filled_in = (
            [] if value is None else [PixelSize(value, value, source)]
            for value, source in ((mpp, MPP_GIVEN), (slide_mpp, MPP_FROM_OPTION))
        )
        candidates = given or header.pixel_sizes + filled_in
        faults = [candidate.fault(max(self.width, self.height)) for candidate in candidates]
        size = next((size for size, fault in zip(candidates, faults, strict=True) if not fault), None)
        self.mpp: float | None = size.mpp if size else None
        """The pixel size of level 0 in µm, or None if the slide has no plausible one."""
        self.mpp_source = size.source if size else None
        self.mpp_fault = None if size else faults[-1] if faults else "no pixel size in the file"
        # An objective of 20x gives about 0.5 µm/px on most scanners, and half that on some.
        if size and header.objective and not 7 < size.mpp * header.objective < 14:
            self.notes.append(f"{size.mpp:.4g} µm/px is unusual for {header.objective:g}x; following the pixel size")

    def require_mpp(self) -> float:
        """Return `mpp`, or raise `SlideError` with the reason why the slide has none."""
        if self.mpp is None:
            remedy = (
                "correct it" if self.given_mpp is not None else "give it in µm/px with --slide-mpp or an mpp column"
            )
            raise SlideError(f"{self.mpp_fault}; {remedy}")
        return self.mpp

    @property
    def properties(self) -> dict[str, Any]:
        """The format, the dimensions, the pixel size and other technical facts, as a dictionary.

        The file's free text is left out, because it can name a patient.
        """
        header = self.reader.header
        return {
            "slide_id": self.id,
            "format": self.format,
            "codec": self.codec or None,
            "width": self.width,
            "height": self.height,
            "mpp": self.mpp,
            "mpp_source": self.mpp_source,
            "objective": header.objective,
            "level_dimensions": [(level.width, level.height) for level in self.levels],
            "level_downsamples": [level.downsample for level in self.levels],
            "bounds": header.bounds,
            "has_icc_profile": header.icc_profile is not None,
            "scene": self.scene,
            "notes": list(self.notes),
        }

    def read(
        self,
        x: int,
        y: int,
        width: int,
        height: int,
        level: int = 0,
        device: DeviceLike = "cpu",
        *,
        mpp: float | None = None,
        upsample: bool = False,
    ) -> torch.Tensor:
        """Read a region as a uint8 RGB tensor of shape [height, width, 3].

        Pixels that were not scanned, or lie outside the slide, are white. A damaged source tile raises `SlideError`.

        Args:
            x: The left edge of the region, in level-0 pixels.
            y: The top edge of the region, in level-0 pixels.
            width: The width of the result, in pixels.
            height: The height of the result, in pixels.
            level: The level to read from.
            device: The device of the result: auto, cpu, cuda or cuda:N.
            mpp: The pixel size of the result in µm, in place of `level`. The level and the resizing are the same
                as in `TileStream`.
            upsample: Allow an `mpp` that is finer than the slide's.
        """
        if any(np.ndim(value) for value in (x, y, width, height, level)):
            raise InputError("read takes separate numbers, as in read(x, y, width, height, level=0)")
        if not isinstance(level, Integral):
            raise InputError(f"level must be a whole number, not {level!r}; give a pixel size as mpp=...")
        if not 0 <= level < len(self.levels):
            raise InputError(f"there is no level {level}; {self.id} has levels 0 to {len(self.levels) - 1}")
        if width < 0 or height < 0:
            raise InputError(f"a region cannot be {width} by {height} pixels")
        scale = 1.0
        if mpp is not None:
            if level:
                raise InputError("give level or mpp, but not both")
            level, scale = self._level_and_scale(mpp, upsample)
        geometry, size = self.levels[level], (int(width), int(height))
        left, top = to_level((x, y), geometry.downsample).tolist()
        if scale == 1 or not min(size):
            pixels, damaged = self.read_level(level, left, top, *size, device)
        else:
            import torch

            from ..core.devices import resolve_device

            box = left, top, max(1, round(width * scale)), max(1, round(height * scale))
            image, damaged = self._read_resized(level, box, size)
            pixels = resolve_device(device).upload(torch.from_numpy(np.array(image)))
        if len(damaged):
            at = geometry.tile_box(damaged[0])[:2]
            raise SlideError(f"the tile at {at} of level {level} is damaged; download or copy the file again")
        return pixels

    def thumbnail(self, size: int | tuple[int, int] = 1024) -> Image:
        """Return a Pillow image of the whole slide. It is made from the scan, never from a label or macro image.

        Args:
            size: The longer side in pixels, or a (width, height) to fit into. The slide is never enlarged.
        """
        sides = np.ravel(size).tolist()
        if len(sides) not in (1, 2) or not all(isinstance(side, Real) and not side < 1 for side in sides):
            raise InputError(f"size must be a positive number of pixels, or (width, height), not {size!r}")
        downsample = max(1.0, self.width / sides[0], self.height / sides[-1])
        level = choose_level(self.levels, 1, downsample) or 0
        box = 0, 0, self.levels[level].width, self.levels[level].height
        result_size = max(1, round(self.width / downsample)), max(1, round(self.height / downsample))
        return self._read_resized(level, box, result_size, repair=True)[0]

    def _level_and_scale(self, mpp: float, upsample: bool) -> tuple[int, float]:
        """The level to read for `mpp`, and the number of its pixels along one pixel of the result."""
        if not 0 < mpp < math.inf:
            raise InputError(f"mpp must be a positive number of µm/px, not {mpp}")
        if self.mpp is None:
            raise SlideError(f"{self.mpp_fault}; give it in µm/px with open_slide(path, mpp=...)")
        level = choose_level(self.levels, self.mpp, mpp)
        if level is None and not upsample:
            raise SlideError(
                f"the pixels of {self.id} ({self.mpp:.4g} µm) are coarser than mpp={mpp:g}; "
                "raise mpp, or pass upsample=True"
            )
        level = level or 0
        return level, snap_scale(mpp / (self.mpp * self.levels[level].downsample))

    def _read_resized(
        self, level: int, box: Bounds, size: tuple[int, int], repair: bool = False
    ) -> tuple[Image, Indices]:
        """Resize a region of a level with Pillow's bilinear filter, which the stream's kernels reproduce.

        Pillow resizes the rows first, so doing that band by band gives the same pixels in far less memory.
        """
        from PIL.Image import Resampling, fromarray, new

        x, y, width, height = box
        tile_height = self.levels[level].tile_height
        band_rows = max(1, _BAND_PIXELS // (width * tile_height)) * tile_height
        narrowed, damaged = new("RGB", (size[0], height), "white"), [np.empty(0, np.int64)]
        # The rows above and below the slide stay white.
        for top in range(max(0, -y), min(height, self.levels[level].height - y), band_rows):
            rows = min(band_rows, height - top)
            band, damaged_tiles = self.read_level(level, x, y + top, width, rows, repair=repair)
            narrowed.paste(fromarray(band.numpy()).resize((size[0], rows), Resampling.BILINEAR), (0, top))
            damaged.append(damaged_tiles)
        return narrowed.resize(size, Resampling.BILINEAR), np.concatenate(damaged)

    @forks.reading
    def read_level(
        self, level: int, x: int, y: int, width: int, height: int, device: DeviceLike = "cpu", repair: bool = False
    ) -> tuple[torch.Tensor, Indices]:
        """Read a region whose `x` and `y` are in the level's own pixels. Most programs should use `read`.

        This returns the pixels and the numbers of the damaged source tiles among them, and does not raise for those.
        With `repair`, a damaged source tile is redrawn from a finer level if possible.
        """
        from ..core.devices import resolve_device
        from .decoding.cpu import region_bands
        from .decoding.decode import TileRequest, decode

        destination, geometry = resolve_device(device), self.levels[level]
        target = destination.for_decoding
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, geometry.width), min(y + height, geometry.height)

        def as_array(tensor: torch.Tensor) -> Any:
            # PyTorch's own threads hang in a forked process.
            return tensor.numpy() if tensor.is_cpu else tensor

        region = target.empty(height, width, 3)
        if (right - left, bottom - top) != (width, height):
            as_array(region)[...] = WHITE
        damaged = [np.empty(0, np.int64)]
        if left < right and top < bottom:
            inside, skip = as_array(region)[top - y : bottom - y, left - x : right - x], left % geometry.tile_width
            for tiles, rows, band_rows in region_bands(geometry, left, top, right - left, bottom - top):
                request = TileRequest([self.layer(level)], np.zeros(tiles.size, np.int64), tiles.ravel())
                decoded = decode(request, target, repair=repair)
                if decoded.errors:
                    raise SlideError(decoded.errors[0])
                pixels = as_array(decoded.pixels.view(*tiles.shape, *geometry.tile_shape))
                joined = pixels.swapaxes(1, 2).reshape(len(tiles) * geometry.tile_height, -1, 3)
                inside[rows] = joined[band_rows, skip : skip + right - left]
                damaged.append(request.tiles[decoded.damaged])
        return destination.upload(region), np.concatenate(damaged)

    @forks.reading
    def layer(self, level: int) -> Layer:
        """Return what the decoders need to read a level. This is for the engine's own use."""
        from .decoding.cpu import Layer

        index = None if self.icc_transform else self.reader.tile_index(level)
        return Layer(level, self.levels[level], index, lambda: self)

    def decoder(self, level: int, on_gpu: bool) -> str:
        """Return the name of a level's decoder, such as `gpu-jpeg`, on a machine with or without a GPU."""
        if codec := self.reader.indexed_codec(level):
            return f"gpu-{codec}" if on_gpu and not self.icc_transform else f"cpu-{codec}"
        return f"cpu-{self.codec}" if self.reader.name in ("tiff", "zarr") else self.reader.name

    def close(self) -> None:
        """Release the slide's open files and temporary files."""
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Slide, (self.path, self.given_mpp, *self.opened_with, self.scene)

    def __repr__(self) -> str:
        return f"<Slide {self.id}: {self.format}, {self.width} x {self.height} px, mpp={self.mpp}>"

    def _repr_html_(self) -> str:
        """Show a thumbnail and the properties in a notebook."""
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(str(value))}</td></tr>"
            for name, value in self.properties.items()
            if value not in (None, [])
        )
        return f'<div style="display: flex; gap: 1em; align-items: start">{self._preview()}<table>{rows}</table></div>'

    def _preview(self) -> str:
        if self.levels[-1].width * self.levels[-1].height > _MAX_PREVIEW_PIXELS:
            return "<p>This slide has no small level, so its thumbnail is slow. Call thumbnail() to see it.</p>"
        picture = io.BytesIO()
        try:
            self.thumbnail(_PREVIEW_SIDE).save(picture, "JPEG", quality=90)
        except SlideError as error:
            return f"<p>{html.escape(str(error))}</p>"
        return f'<img alt="Thumbnail" src="data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}">'


def _to_srgb(profile: bytes) -> ImageCmsTransform:
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(
            ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB"), "RGB", "RGB"
        )
    except ImageCms.PyCMSError as error:
        raise SlideError(f"its ICC profile cannot be applied ({one_line(error)}); leave out --icc") from error
