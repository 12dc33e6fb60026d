"""The form in which ids, column names and values are compared."""

import re
import unicodedata

_UNDECODED_BYTES = re.compile("[\udc80-\udcff]+")


def as_unicode(text: str) -> str:
    """In an ASCII locale, Python leaves the UTF-8 bytes of file names and arguments undecoded. This decodes them."""
    return _UNDECODED_BYTES.sub(
        lambda match: match[0].encode(errors="surrogateescape").decode(errors="surrogateescape"), text
    )


def normalise_name(name: str) -> str:
    """Equal for names that differ only in letter case or in how accents are stored (macOS decomposes them)."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", as_unicode(name)).casefold()
