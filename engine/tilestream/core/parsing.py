"""Numbers as scanners and people write them."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO
from xml.parsers import expat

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


_BLOCK = 1 << 24


class InternalDtdError(ValueError):
    """Entities and default attributes, which a DTD declares, can expand without bound."""


def count_characters(path: Path, characters: str) -> Counter[str]:
    """How often each of these ASCII characters' bytes occurs."""
    counts = Counter[str]()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            counts.update({character: block.count(ord(character)) for character in characters})
    return counts


def scan_xml(file: IO[bytes], on_element: Callable[[str, dict[str, str]], None] | None = None) -> None:
    """Raises `InternalDtdError`. What is not well-formed is left for the real parser to report."""

    def on_doctype(_name: str, _system: str | None, _public: str | None, has_internal_subset: bool) -> None:
        if has_internal_subset:
            raise InternalDtdError("its XML has a DTD of its own, whose entities could expand without limit")

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = on_doctype, on_element
    with suppress(expat.ExpatError):
        while block := file.read(_BLOCK):
            parser.Parse(block)
