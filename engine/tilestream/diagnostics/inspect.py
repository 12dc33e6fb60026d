"""Runs `inspect`, which shows what is in the headers of slides."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from ..cohorts.slide_list import SlideSource, list_slides
from ..core.errors import SlideError
from ..slides.formats.tiff.reader import TiffReader
from ..slides.slide import Slide
from .settings import InspectConfig


class UnreadableSlide(TypedDict):
    slide_id: str
    path: str
    error: str


class InspectedSlide(TypedDict):
    slide_id: str
    path: str
    error: None
    format: str
    width: int
    height: int
    mpp: float | None
    mpp_source: str | None
    objective: float | None
    levels: list[dict[str, Any]]
    """The fields of each of `Slide.levels`, and the level's `decoder` on a machine with a GPU."""
    decoder: dict[str, str]
    """The decoder of level 0, under the keys `gpu` and `cpu`."""
    decoder_reasons: list[str]
    has_icc_profile: bool
    notes: list[str]


@dataclass(frozen=True)
class InspectResult:
    slides: list[InspectedSlide | UnreadableSlide]

    @property
    def data(self) -> list[InspectedSlide | UnreadableSlide]:
        """What the command prints with --json."""
        return self.slides

    @property
    def failure(self) -> str:
        failed = sum(slide["error"] is not None for slide in self.slides)
        return f"{failed} of {len(self.slides)} slides cannot be read" if failed else ""

    def summary(self) -> str:
        return "\n".join(map(_slide_summary, self.slides))


def run(config: InspectConfig) -> InspectResult:
    return InspectResult([inspect_slide(source) for source in list_slides(config.slides)])


def inspect_slide(source: SlideSource) -> InspectedSlide | UnreadableSlide:
    try:
        with source.open() as slide:
            return _read_header(source, slide)
    except SlideError as error:
        return {"slide_id": source.id, "path": str(source.path), "error": str(error)}


def _read_header(source: SlideSource, slide: Slide) -> InspectedSlide:
    header, decoders = slide.reader.header, [_gpu_decoder(slide, number) for number in range(len(slide.levels))]
    return {
        "slide_id": source.id,
        "path": str(source.path),
        "error": None,
        "format": slide.format,
        "width": slide.width,
        "height": slide.height,
        "mpp": slide.mpp,
        "mpp_source": slide.mpp_source,
        "objective": header.objective,
        "levels": [asdict(level) | {"decoder": name} for level, (name, _) in zip(slide.levels, decoders, strict=True)],
        "decoder": {"gpu": decoders[0][0], "cpu": slide.decoder(0, on_gpu=False)},
        "decoder_reasons": _reasons(decoders),
        "has_icc_profile": header.icc_profile is not None,
        "notes": [*slide.notes, *([slide.mpp_fault] if slide.mpp_fault else [])],
    }


def _gpu_decoder(slide: Slide, level: int) -> tuple[str, str]:
    """Return a level's decoder on a machine with a GPU, and the reason for it."""
    reader = slide.reader
    if level in reader.header.unindexed:
        return slide.decoder(level, on_gpu=True), reader.header.unindexed[level]
    if isinstance(reader, TiffReader) and not reader.indexed[level].suits_kernels():
        return slide.decoder(level, on_gpu=False), "its tiles use a feature of their codec that the kernels lack"
    return slide.decoder(level, on_gpu=True), "its tiles are indexed, in a codec that the kernels decode"


def _reasons(decoders: list[tuple[str, str]]) -> list[str]:
    levels = defaultdict(list)
    for number, (name, cause) in enumerate(decoders):
        levels[f"{name}: {cause}"].append(str(number))
    return [f"{'levels' if len(own) > 1 else 'level'} {', '.join(own)}, {reason}" for reason, own in levels.items()]


def _slide_summary(slide: InspectedSlide | UnreadableSlide) -> str:
    if slide["error"] is not None:
        return f"{slide['slide_id']}: {slide['error']}"
    pixels = f"{slide['mpp']:.4g} µm (source: {slide['mpp_source']})" if slide["mpp"] else "give --slide-mpp to tile it"
    downsamples = ", ".join(f"{round(level['downsample'], 2):g}x" for level in slide["levels"])
    rows = [
        ("format", f"{slide['format']}, {slide['width']:,} x {slide['height']:,} px"),
        ("pixels", pixels),
        ("levels", f"{downsamples}; {slide['levels'][0]['tile_width']} px source tiles"),
        ("decoder", f"{slide['decoder']['gpu']} with a GPU, {slide['decoder']['cpu']} without"),
    ]
    rows += [("why", reason) for reason in slide["decoder_reasons"]]
    rows += [("note", note) for note in slide["notes"]]
    return "\n".join([slide["slide_id"], *(f"  {name:8} {value}" for name, value in rows)])
