"""Numbers as scanners and people write them."""

import re

AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
"""1,234 is a little over one in Berlin, and over a thousand in Boston."""

_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,\s'])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


def parse_number(text: str | None) -> float | None:
    """A lone point or comma is the decimal mark."""
    text = text or ""
    if (grouped := _GROUPED.fullmatch(text)) and not AMBIGUOUS.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return None if "_" in text else float(text.replace(",", "."))
    except ValueError:
        return None
