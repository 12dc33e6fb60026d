"""Objects on S3 and GCS, through fsspec."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..core.errors import one_line
from ..core.extras import install_command
from . import event_loop
from .addresses import Address
from .content import Content, Stat
from .errors import MissingObjectError, StoreError
from .event_loop import IN_FLIGHT

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_ACCESS = {
    "s3": """check AWS_PROFILE or AWS_ACCESS_KEY_ID, or for a public bucket set FSSPEC_S3='{"anon": true}'""",
    "gcs": """check GOOGLE_APPLICATION_CREDENTIALS, or for a public bucket set FSSPEC_GS='{"token": "anon"}'""",
}


async def stat(url: Address) -> Stat:
    async with _file_system_of(url) as store:
        info = await store._info(url.key)
        if info["type"] != "file":
            raise FileNotFoundError
    return _stat_of(info)


async def listing(url: Address) -> dict[str, Stat]:
    async with _file_system_of(url) as store:
        entries = await store._ls(url.key, detail=True)
    return {each["name"].lstrip("/"): _stat_of(each) for each in entries if each["type"] == "file"}


def _stat_of(info: dict[str, Any]) -> Stat:
    date = info.get("LastModified") or info.get("mtime")
    # S3's dates are whole seconds, so the tag of the version stands in for the fraction.
    version = str(info.get("ETag") or info.get("generation"))
    return Stat(info["size"], int(date.timestamp() if date else 0) * 10**9 + zlib.crc32(version.encode()) % 10**9)


async def get(url: Address, start: int | None, stop: int | None) -> Content:
    if start and start < 0:  # fsspec would send a negative offset if the object is shorter.
        start = max(0, (await stat(url)).st_size + start)
    async with _file_system_of(url) as store:
        return Content(await store._cat_file(url.key, start=start, end=stop), None)


async def keys_below(url: Address) -> list[str]:
    async with _file_system_of(url) as store:
        return [key.lstrip("/") for key in await store._find(url.key)]


@asynccontextmanager
async def _file_system_of(url: Address) -> AsyncIterator[Any]:
    """Yield the URL's fsspec file system, and turn its exceptions into a one-line `StoreError`."""
    if url.scheme not in _EXTRAS:
        raise StoreError(f"{url.scheme}:// URLs are not read; use https://, s3:// or gs://, or download the file")
    if url.is_malformed:
        raise StoreError(f"{url} was given with a login or a query; remove it, and {_ACCESS[_EXTRAS[url.scheme]]}")
    own = event_loop.current()
    if url.scheme not in own.clients:
        connecting = asyncio.ensure_future(asyncio.to_thread(_connect, url.scheme, own.loop))
        own.clients[url.scheme] = connecting, asyncio.Semaphore(IN_FLIGHT)
    connecting, slots = own.clients[url.scheme]
    try:
        store = await asyncio.shield(connecting)
        async with slots:
            yield store
    except Exception as error:  # each provider's client has types of its own
        if connecting.exception():
            own.clients.pop(url.scheme, None)
        raise _store_error(url, error) from None


def _connect(scheme: str, loop: asyncio.AbstractEventLoop) -> Any:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if scheme == "s3":
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": IN_FLIGHT} | configured
    # fsspec's own loop is started under a lock that it fails to reset after a fork.
    return fsspec.filesystem(scheme, loop=loop, **options)


def _store_error(url: Address, error: Exception) -> StoreError:
    extra = _EXTRAS[url.scheme]
    if isinstance(error, ImportError):
        return StoreError(f"{url.scheme}:// needs a package that is missing; run {install_command(extra)}")
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(f"there is no {url}; check the URL")
    # Clients quote the address that they called.
    cause = re.sub(r"(\w+)://([^\s\"']*)", lambda found: str(Address.parse(found[1], found[2])), one_line(error))
    if isinstance(error, PermissionError) or re.search("credential|forbidden|anonymous", cause, re.IGNORECASE):
        return StoreError(f"no access to {url} ({cause}); {_ACCESS[extra]}")
    return StoreError(f"cannot read {url} ({cause}); check the network and the endpoint, and run again")
