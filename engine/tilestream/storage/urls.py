"""Objects on S3 and GCS, through fsspec: named by URL and listed by prefix."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from ..core.errors import SlideError, one_line

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
# `Path` leaves one slash of the two.
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://|(s3|gs|gcs|https?):/", re.IGNORECASE)
# A secret key may hold slashes, and an object's name may hold "@" or "?".
_LOGIN, _QUERY = re.compile(r"^([^/]*:.*|[^/]*)@"), re.compile(r"\?.*=.*", re.DOTALL)

IN_FLIGHT = 64

_stores: dict[tuple[str, int], Any] = {}


class StoreError(SlideError, OSError):
    """An object cannot be had. Code that copes with a file's `OSError` copes with this."""


class MissingObjectError(StoreError):
    """The store answered, and has no such object."""


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True)
class Url:
    """Answers those of `Path`'s questions that are asked of a slide. It never holds a secret."""

    scheme: str
    key: str
    """With the bucket."""
    had_secret: bool = False

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    def absolute(self) -> Self:
        return self

    def stat(self) -> Stat:
        with asking(self) as store:
            info = store.info(self.key)
        if info["type"] != "file":
            raise explained(self, FileNotFoundError())
        date = info.get("LastModified") or info.get("mtime")
        # S3's dates are whole seconds, so the tag of the version stands in for the fraction.
        version = str(info.get("ETag") or info.get("generation"))
        return Stat(info["size"], int(date.timestamp() if date else 0) * 10**9 + zlib.crc32(version.encode()) % 10**9)

    def exists(self) -> bool:
        """True unless the store says otherwise."""
        try:
            self.stat()
        except StoreError as error:
            return not isinstance(error, MissingObjectError)
        return True

    def below(self) -> dict[PurePosixPath, Url]:
        """The objects at any depth under this prefix, by their names from there."""
        with asking(self) as store:
            keys = [key.lstrip("/") for key in store.find(self.key)]
        prefix = self.key.rstrip("/") + "/"
        return {
            PurePosixPath(key.removeprefix(prefix)): replace(self, key=key)
            for key in keys
            if key.startswith(prefix) and not key.endswith("/")
        }


Location = Path | Url


def locate(name: str | os.PathLike[str] | Url) -> Location:
    if isinstance(name, Url):
        return name
    if not (scheme := _SCHEME.match(text := os.fspath(name))):
        return Path(name)
    given = text[scheme.end() :]
    login, query = _LOGIN.search(given), _QUERY.search(given)
    # Where the two overlap, neither can be told from the name, and nothing is kept.
    key = given[login.end() if login else 0 : query.start() if query else None]
    return Url((scheme[1] or scheme[2]).lower(), key, key != given)


@contextmanager
def asking(url: Url) -> Iterator[Any]:
    """The URL's file system, with whatever it raises put in one line."""
    if url.scheme not in _EXTRAS:
        raise StoreError(f"{url.scheme}:// URLs are not read; give an s3:// or gs:// URL, or download the file")
    if url.had_secret:
        raise StoreError(f"{url} was given with a login or a query; remove it, and see docs/remote.md for credentials")
    try:
        yield _store(url.scheme)
    except Exception as error:  # each provider's client has types of its own
        raise explained(url, error) from None


def _store(scheme: str) -> Any:
    # A forked child needs its own, and must keep its parent's: collecting that would close their shared connections.
    if (key := (scheme, os.getpid())) not in _stores:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if scheme == "s3":
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": IN_FLIGHT} | configured
        _stores.setdefault(key, fsspec.filesystem(scheme, **options))
    return _stores[key]


def explained(url: Url, error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, ImportError):
        return StoreError(f"{url.scheme}:// needs a package that is missing; install tilestream[{_EXTRAS[url.scheme]}]")
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(f"there is no {url}; check the URL")
    # Clients quote the address that they called.
    cause = re.sub(r"\w+://[^\s\"']*", lambda address: str(locate(address[0])), one_line(error))
    if isinstance(error, PermissionError) or re.search("credential|forbidden|anonymous", cause, re.IGNORECASE):
        return StoreError(f"no access to {url} ({cause}); check the credentials, or see docs/remote.md if it is public")
    return StoreError(f"cannot read {url} ({cause}); check the network and the endpoint, and run again")
