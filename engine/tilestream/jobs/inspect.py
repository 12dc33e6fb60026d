"""`inspect`: what the headers of slides say."""

from dataclasses import asdict
from typing import Any

from ..cohorts.slide_list import SlideSource
from ..errors import SlideError


def inspect_slide(source: SlideSource) -> dict[str, Any]:
    facts = {"slide_id": source.id, "path": str(source.path)}
    try:
        slide = source.open()
    except SlideError as error:
        return facts | {"error": str(error)}
    with slide:
        header = slide.reader.header
        return facts | {
            "error": None,
            "format": slide.format,
            "width": slide.width,
            "height": slide.height,
            "mpp": slide.mpp,
            "mpp_source": slide.mpp_source,
            "objective": header.objective,
            "levels": [asdict(level) for level in slide.levels],
            "decoder": {"gpu": slide.decoder(0, on_gpu=True), "cpu": slide.decoder(0, on_gpu=False)},
            "has_icc_profile": header.icc_profile is not None,
            "notes": [*slide.notes, *([slide.mpp_fault] if slide.mpp_fault else [])],
        }
