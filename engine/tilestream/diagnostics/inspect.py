"""`inspect`: what the headers of slides say."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from ..cohorts.slide_list import SlideSource
from ..core.errors import SlideError
from ..slides.formats.tiff.reader import TiffReader
from ..slides.slide import Slide


def inspect_slide(source: SlideSource) -> dict[str, Any]:
    names = {"slide_id": source.id, "path": str(source.path)}
    try:
        with source.open() as slide:
            return names | _facts(slide)
    except SlideError as error:
        return names | {"error": str(error)}


def _facts(slide: Slide) -> dict[str, Any]:
    header, decoders = slide.reader.header, [_on_gpu(slide, number) for number in range(len(slide.levels))]
    return {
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


def _on_gpu(slide: Slide, level: int) -> tuple[str, str]:
    """A level's decoder on a machine with a GPU, and why."""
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
    return [f"level{'s' * (len(own) > 1)} {', '.join(own)}, {verdict}" for verdict, own in levels.items()]


def slide_lines(facts: dict[str, Any]) -> str:
    if facts["error"]:
        return f"{facts['slide_id']}: {facts['error']}"
    base = facts["levels"][0]
    rows = [
        ("format", f"{facts['format']}, {facts['width']:,} x {facts['height']:,} px"),
        (
            "pixels",
            f"{facts['mpp']:.4g} µm, from the {facts['mpp_source']}" if facts["mpp"] else "give --slide-mpp to tile it",
        ),
        ("levels", f"{', '.join(f'{each:g}x' for each in _downsamples(facts))}; {base['tile_width']} px source tiles"),
        ("decoder", f"{facts['decoder']['gpu']} with a GPU, {facts['decoder']['cpu']} without"),
        *(("why", reason) for reason in facts["decoder_reasons"]),
        *(("note", note) for note in facts["notes"]),
    ]
    return "\n".join([facts["slide_id"], *(f"  {name:8} {value}" for name, value in rows)])


def _downsamples(facts: dict[str, Any]) -> list[float]:
    return [round(level["downsample"], 2) for level in facts["levels"]]
