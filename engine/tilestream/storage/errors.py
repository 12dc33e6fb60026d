"""Errors of objects that are read by URL."""

from ..core.errors import SlideError

CHANGED = "the file changed while it was being read; run again once it is complete"


class StoreError(SlideError, OSError):
    """An object cannot be read. It is an `OSError`, so that one handler serves for files and objects."""


class MissingObjectError(StoreError):
    """The store answered, and has no such object."""


def web_page_error(url: object) -> StoreError:
    return StoreError(f"{url} is a web page, such as a login form; give the URL of the file itself")
