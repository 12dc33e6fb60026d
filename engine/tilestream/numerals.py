"""Numbers as scanners and people write them."""

import re

AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
"""1,234 is a little over one in Berlin, and over a thousand in Boston."""

_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,\s'])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")

# East Asian keyboards type these wider forms of the ASCII characters.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def half_width(text: str) -> str:
    """Unlike NFKC normalisation, this leaves an exponent as it is."""
    return text if text.isascii() else text.translate(_FULL_WIDTH)


def parse_number(text: str | None) -> float | None:
    """A lone point or comma is the decimal mark."""
    text = half_width(text or "")
    if (grouped := _GROUPED.fullmatch(text)) and not AMBIGUOUS.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return None if "_" in text else float(text.replace(",", "."))
    except ValueError:
        return None
