"""Decides which images of a file are scenes of tissue, and which are labels, overviews or copies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...core.errors import SlideError
from ..reader import PixelSize

_WORDS = "(label|macro|overview|thumbnail|preview|barcode)"
_CERTAIN_NAME = re.compile(rf"{_WORDS}([ _-]?(image|img)(?![a-z])|[\W\d_]*$)")
_LIKELY_NAME = re.compile(rf"(?<![a-z]){_WORDS}s?(?![a-z])")
# An image's name often begins with the name of the original file, as in "label_study.svs - 20x".
_FILE_NAME = re.compile(r"^.*?\.[a-z][a-z]\w+(?=\s+[-#\[])", re.IGNORECASE)
FINEST_OVERVIEW_MPP = 2.0
_LONGEST_PHOTOGRAPH = 5000


@dataclass(frozen=True, eq=False, kw_only=True)
class Image:
    """An image of a file, which may be a scene of tissue, a label, an overview or a reduced copy."""

    name: str
    size: tuple[int, int]
    pixel_size: PixelSize | None
    has_scan_pyramid: bool = False
    """It has a pyramid, in a format whose writers give none to a photograph."""

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_like_scan(self) -> bool:
        """An unnamed label or macro image is small, and has no pixel size and no pyramid."""
        return bool(self.pixel_size or self.has_scan_pyramid or max(self.size) > _LONGEST_PHOTOGRAPH)


T = TypeVar("T", bound=Image)


@dataclass(frozen=True)
class Scenes(Generic[T]):
    images: list[T]
    """In the order of their numbers."""
    left_out: list[str]
    """The size of each other image, with the reason. Names are not shown, because they may name a patient."""

    @property
    def names(self) -> list[str]:
        return [image.name for image in self.images] or [""]

    def choose(self, scene: int) -> tuple[T, list[str]]:
        """Return the scene with this number, and the notes for its slide."""
        check_scene_number(scene, count := len(self.images))
        image = self.images[scene - 1]
        if self.images[0].is_like_scan and not image.is_like_scan:
            raise SlideError(
                f"this image of {image.size[0]} x {image.size[1]} px has no pixel size and no pyramid, so it may be a "
                "photograph of the label and is not read; if it is tissue, export it as a file of its own"
            )
        notes = [f"scene {scene} of {count}"] if count > 1 else []
        if self.left_out and scene == 1:
            notes.append(f"other images are not read ({'; '.join(self.left_out)})")
        return image, notes


def check_scene_number(scene: int, count: int) -> None:
    if not 1 <= scene <= count:
        raise SlideError(f"there is no scene {scene}; the file has {count}, and they are numbered from 1")


def sort_into_scenes(images: Sequence[T], other_reason: Callable[[T, T, list[T]], str] = lambda *_: "") -> Scenes[T]:
    """Scenes are numbered from the largest. Those that may be labels come last, and are never read.

    `other_reason` may leave out more images. It receives an image, the largest scene, and the scenes before the image.
    """
    candidates = [image for image in images if not is_named_as_photograph(image.name)]
    # A file may be named after such a word, and its images after the file.
    candidates = candidates or [image for image in images if _is_scan_despite_name(image)]
    if not candidates:
        raise SlideError("the file holds only a label, macro or overview image; export the scan of the tissue")
    finest = min((image.pixel_size.mpp for image in candidates if image.pixel_size), default=None)
    largest = max((image for image in candidates if not _is_overview(image, finest)), key=lambda image: image.area)
    scenes, left_out = list[T](), list[str]()
    for image in images:
        if not any(image is each for each in candidates):
            reason = "named as a label or overview"
        elif image is largest:
            reason = ""
        elif _is_overview(image, finest):
            reason = "as coarse as an overview"
        else:
            reason = other_reason(image, largest, scenes)
        if reason:
            left_out.append(f"{image.size[0]} x {image.size[1]} px, {reason}")
        else:
            scenes.append(image)
    scenes.sort(key=lambda image: (largest.is_like_scan and not image.is_like_scan, -image.area))
    return Scenes(scenes, left_out)


def is_named_as_photograph(name: str) -> bool:
    return bool(_CERTAIN_NAME.search(_own_name(name)) or _LIKELY_NAME.search(_own_name(name)))


def _own_name(name: str) -> str:
    """The name in lower case, without a leading file name, and with "LabelScan" as two words."""
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", _FILE_NAME.sub("", name)).lower()


def _is_scan_despite_name(image: Image) -> bool:
    is_large = max(image.size) > _LONGEST_PHOTOGRAPH
    is_fine = image.pixel_size.mpp <= FINEST_OVERVIEW_MPP if image.pixel_size else None
    if _CERTAIN_NAME.search(_own_name(image.name)):
        return bool(is_fine) and is_large
    return is_large if is_fine is None else is_fine


def _is_overview(image: Image, finest_mpp: float | None) -> bool:
    if not image.pixel_size or finest_mpp is None:
        return False
    return image.pixel_size.mpp > max(FINEST_OVERVIEW_MPP, 2 * finest_mpp)
