"""How ids, numbers and messages are written in the pages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import ceil, log10

from ...core.errors import InputError, one_line


def printable(text: object) -> str:
    """A file name can hold bytes that are not UTF-8, which no page can contain. They are written as escapes."""
    return str(text).encode(errors="backslashreplace").decode()


def decimals_for(numbers: Iterable[float]) -> int:
    """As many decimals as give the largest number three significant digits."""
    return max(0, 3 - ceil(log10(max(map(abs, numbers)) or 1)))


def natural_order(slide_id: str) -> list[str | int]:
    """A sort key by which slide-2 comes before slide-10."""
    return [int(part) if number % 2 else part.casefold() for number, part in enumerate(re.split(r"(\d+)", slide_id))]


@contextmanager
def noted_if_unreadable(what: str, notes: list[str]) -> Iterator[None]:
    """A damaged file costs only its own part of a page. NumPy, pandas and zipfile raise errors of many classes."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else f"a file is missing or damaged ({one_line(error)})"
        notes.append(printable(f"{what} is not shown: {reason}."))
