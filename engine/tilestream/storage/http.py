"""Files on HTTP servers, by range requests. Signed URLs refuse HEAD, so every request is a GET.

No text of aiohttp's or of a server's goes into a message, because it may quote a signature.
"""

import asyncio
import hashlib
import os
import random
import re
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from ..core.errors import InputError
from ..core.redaction import repeats_secret, secret_texts
from . import event_loop, gdc
from .addresses import Address, Secrets
from .content import Content, Stat
from .errors import CHANGED, MissingObjectError, StoreError, web_page_error
from .event_loop import IN_FLIGHT

ATTEMPTS = 8
FIRST_WAIT_S = 0.1
"""The wait doubles after each failed attempt."""
STALL_S = 30.0
MOST_RETRY_AFTER_S = 120.0
"""The longest that one request waits in total because of Retry-After."""

# Without a route to a server, each slide would wait for minutes. The job fails the rest of them in this time.
_UNREACHABLE_S = 10.0
_MOST_REDIRECTS, _REMEMBERED_REDIRECTS = 10, 4096
_MOST_WHOLE_BYTES = 1 << 30
_REDIRECTS, _DENIALS = (301, 302, 303, 307, 308), (400, 401, 403, 410)
_CONTENT_RANGE = re.compile(r"(?:bytes[ =])?(?:(\d+)-(\d+)|\*)/(\d+)")
# The global generator belongs to the user's program, which may have seeded it.
_jitter = random.SystemRandom()


async def stat(url: Address) -> Stat:
    found = (await get(url, 0, 1, from_origin=True)).stat
    assert found
    return found


async def get(url: Address, start: int | None, stop: int | None, from_origin: bool = False) -> Content:
    """With `from_origin`, a redirect that is remembered is not used, because it may lead to an older version."""
    if url.is_malformed:
        raise StoreError(f"{url} is not a valid URL; check its host and port, and percent-encode any password")
    if url.lacks_its_query:
        raise StoreError(f"the query of {url} is not stored, as it may be a secret; give the whole URL as --slides")
    own = event_loop.current()
    if "http" not in own.clients:
        own.clients["http"] = _Client()
        own.closers.append(own.clients["http"].session.close)
    return await own.clients["http"].get(_Download(url, start, stop), from_origin)


@dataclass
class _FailedAttemptError(Exception):
    cause: str
    retry_after: float = 0.0
    remedy: str = ""
    """What the user must do, if another attempt cannot help."""


@dataclass
class _Download:
    """One range, or a whole file. After a body was cut short, only the rest of a range is requested."""

    url: Address
    start: int | None
    stop: int | None
    stat: Stat | None = None
    parts: list[bytes] = field(default_factory=list, repr=False)
    received: int = 0

    @property
    def is_ranged(self) -> bool:
        return self.start is not None or self.stop is not None

    def headers(self) -> dict[str, str]:
        first = (self.start or 0) + self.received
        if first < 0:
            return {"Range": f"bytes={first}"}
        return {"Range": f"bytes={first}-{'' if self.stop is None else self.stop - 1}"} if self.is_ranged else {}

    async def receive(self, response: aiohttp.ClientResponse) -> bool:
        """Take the body of an answer. Returns whether the download is complete."""
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise StoreError(f"the server compresses {self.url}, so it cannot be read in parts; download it")
        if response.status == 200:
            await self._receive_whole(response)
            return True
        stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not stated and response.status == 206:
            raise self._no_ranges(response)
        found = _stat_of(response, int(stated[3]) if stated else 0)
        if self.received and found != self.stat:
            raise StoreError(CHANGED)
        self.stat = found
        if response.status == 416:  # The range begins after the end of the file.
            return True
        assert stated
        self.start, self.stop, _ = slice(self.start, self.stop).indices(found.st_size)
        if not stated[1] or int(stated[1]) != self.start + self.received or int(stated[2]) >= self.stop:
            raise self._no_ranges(response)
        await self._read(response, int(stated[2]) + 1 - self.start)
        return self.start + self.received == self.stop

    async def _receive_whole(self, response: aiohttp.ClientResponse) -> None:
        """A server may also answer with the whole file if the range covers all of it."""
        size = response.content_length
        is_covered = size is not None and slice(self.start, self.stop).indices(size)[:2] == (0, size)
        if self.is_ranged and (not is_covered or response.content_type == "text/html"):
            raise self._no_ranges(response)
        if (size or 0) > _MOST_WHOLE_BYTES:
            raise StoreError(f"{self.url} is too large to be read in one piece; download it")
        self.parts.clear()
        self.received = 0
        try:
            await self._read(response, _MOST_WHOLE_BYTES)
            self.stat = _stat_of(response, self.received)
        finally:
            self.received = 0

    async def _read(self, response: aiohttp.ClientResponse, most: int) -> None:
        async for part in response.content.iter_any():
            self.parts.append(part)
            self.received += len(part)
            if self.received > most:
                raise StoreError(f"the server sent more of {self.url} than was requested; download it")

    def _no_ranges(self, response: aiohttp.ClientResponse) -> StoreError:
        if response.content_type == "text/html":
            return web_page_error(self.url)
        return StoreError(f"the server of {self.url} does not support range requests; download the file")


class _Server:
    def __init__(self, origin: URL) -> None:
        self.slots, self.paused_until = asyncio.Semaphore(IN_FLIGHT), 0.0
        # aiohttp's `trust_env` would look this up again, in another thread, for every request.
        proxies = {} if proxy_bypass(origin.host_port_subcomponent or "") else getproxies()
        proxy = proxies.get(origin.scheme)
        self.proxy = proxy if proxy is None or "://" in proxy else f"http://{proxy}"


class _Client:
    def __init__(self) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context()),
            timeout=aiohttp.ClientTimeout(connect=STALL_S, sock_read=STALL_S),
            headers={"Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=1 << 20,
        )
        self._servers: dict[URL, _Server] = {}
        self._redirects: dict[tuple[Address, Secrets], URL] = {}
        self._has_answered: set[tuple[str, str]] = set()
        self._unreachable: dict[tuple[str, str], tuple[float, str]] = {}
        """When and why a request gave up on a server that has never answered, by its scheme and host."""

    async def get(self, download: _Download, from_origin: bool) -> Content:
        url, failures, waited = download.url, 0, 0.0
        server = url.server
        gave_up_at, cause = self._unreachable.get(server, (0.0, ""))
        if cause and server not in self._has_answered and time.monotonic() - gave_up_at < _UNREACHABLE_S:
            raise _no_answer(url, cause)
        while True:
            received = download.received
            try:
                if await self._attempt(download, from_origin):
                    return Content(b"".join(download.parts), download.stat)
                failure = _FailedAttemptError("the answer was cut short")
            except _FailedAttemptError as error:
                failure = error
            except (aiohttp.ClientError, OSError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                failure = _connection_failure(error)
            # This is outside the handlers, so that a `StoreError` does not keep the library's error as its context.
            if failure.remedy:
                raise StoreError(f"cannot read {url} ({failure.cause}); {failure.remedy}")
            if download.received > received:
                continue
            failures, waited = failures + 1, waited + failure.retry_after
            if waited > MOST_RETRY_AFTER_S:
                raise StoreError(
                    f"the server of {url} is busy ({failure.cause}) and asks to wait {waited:.0f} s; run again later"
                )
            if failures == ATTEMPTS:
                self._unreachable[server] = time.monotonic(), failure.cause
                raise _no_answer(url, failure.cause)
            await asyncio.sleep(FIRST_WAIT_S * 2 ** (failures - 1) * _jitter.uniform(0.5, 1))

    async def _attempt(self, download: _Download, from_origin: bool) -> bool:
        url, key = download.url, (download.url, download.url.secrets)
        query = url.secrets.query or url.query
        origin = URL(f"{url.scheme}://{url.key}{query and '?'}{query}", encoded=True)
        remembered = None if from_origin else self._redirects.get(key)
        target = remembered or origin
        for _ in range(_MOST_REDIRECTS + 1):
            headers = download.headers() | _token_headers(url, origin, target)
            async with self._request(url, target, headers, key if target is remembered else None) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    target = _redirect(url, origin, target, response.headers["Location"])
                elif response.status == 200 or (download.is_ranged and response.status in (206, 416)):
                    self._redirects.pop(key, None)
                    if target is not origin:
                        self._redirects[key] = target
                    if len(self._redirects) > _REMEMBERED_REDIRECTS:
                        del self._redirects[next(iter(self._redirects))]
                    return await download.receive(response)
                elif target is remembered:  # Its own signature may have expired.
                    self._redirects.pop(key, None)
                    target = origin
                else:
                    raise await _refusal(url, response, _is_same_server(origin, target))
        raise StoreError(f"{url} redirects more than {_MOST_REDIRECTS} times; check the URL")

    @asynccontextmanager
    async def _request(
        self, url: Address, target: URL, headers: dict[str, str], remembered_as: tuple[Address, Secrets] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send one request. Retry-After holds back all requests to that server, and not only the one that got it."""
        if (origin := target.origin()) not in self._servers:
            self._servers[origin] = _Server(origin)
        async with (server := self._servers[origin]).slots:
            while (pause := server.paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                async with self.session.get(
                    target, headers=headers, proxy=server.proxy, allow_redirects=False
                ) as response:
                    self._has_answered.add(url.server)
                    if response.status in (408, 429) or (response.status >= 500 and response.status != 501):
                        if 0 < (wait := _retry_after(response)) <= MOST_RETRY_AFTER_S:
                            server.paused_until = max(server.paused_until, time.monotonic() + wait)
                        raise _FailedAttemptError(f"HTTP {response.status}", wait)
                    yield response
            except Exception:
                if remembered_as:  # The next attempt may be sent to another mirror.
                    self._redirects.pop(remembered_as, None)
                raise


def _no_answer(url: Address, cause: str) -> StoreError:
    return StoreError(f"cannot read {url} ({cause}, {ATTEMPTS} attempts); check the network, and run again")


def _is_same_server(origin: URL, target: URL) -> bool:
    before, after = (origin.scheme, origin.port), (target.scheme, target.port)
    return origin.host == target.host and (before == after or (before, after) == (("http", 80), ("https", 443)))


def _redirect(url: Address, origin: URL, current: URL, location: str) -> URL:
    """The next URL. A server may copy the signature or a header's token into it, which another must not receive."""
    target = current.join(URL(location.replace(" ", "%20"), encoded=True)).with_user(None)
    if target.scheme != "https" and (current.scheme, target.scheme) != ("http", "http"):
        raise StoreError(f"{url} redirects to an address without HTTPS, which is not followed; download the file")
    if _is_same_server(origin, target):
        return target
    tokens = [value.split()[-1] for value in _token_headers(url, origin, origin).values()]
    # The value of an unknown parameter may be the name of the file, which the path of a mirror rightly repeats.
    place = f"{target.origin()}{target.raw_path}"
    if repeats_secret(place, tokens + secret_texts(url.secrets.query, with_unknown=False)):
        raise StoreError(f"{url} redirects to another host with its signature or token; download the file")
    secrets = tokens + secret_texts(url.secrets.query, with_unknown=True)
    query = "&".join(each for each in target.raw_query_string.split("&") if not repeats_secret(each, secrets))
    return URL(f"{place}{query and '?'}{query}", encoded=True)


def _token_headers(url: Address, origin: URL, target: URL) -> dict[str, str]:
    own = url.secrets.headers if _is_same_server(origin, target) else {}
    return own | gdc.token_headers(str(target.with_query(None)))


def _stat_of(response: aiohttp.ClientResponse, size: int) -> Stat:
    version = response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified", "")
    digest = hashlib.sha256(f"{size} {version}".encode(errors="replace")).digest()
    return Stat(size, int.from_bytes(digest[:6]) if version else 0)


def _retry_after(response: aiohttp.ClientResponse) -> float:
    """A date is compared with the server's own clock."""
    stated = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(stated):
            now = parsedate_tz(response.headers.get("Date", ""))
            return max(0.0, mktime_tz(date) - (mktime_tz(now) if now else time.time()))
        return max(0.0, float(stated))
    return 0.0


async def _refusal(url: Address, response: aiohttp.ClientResponse, is_own_server: bool) -> StoreError:
    status = f"HTTP {response.status}"
    if response.status == 404:
        return MissingObjectError(f"there is no {url}; check the URL")
    if response.status in _DENIALS and not is_own_server:
        return StoreError(
            f"{url} redirects to {response.url.host}, which refuses the request ({status}). A signature or token is "
            "not passed on to another host; use a URL that is signed for that host"
        )
    if response.status in (401, 403) and gdc.is_gdc(f"{url.scheme}://{url.key}"):
        return StoreError(f"no access to {url} ({status}); {gdc.NO_ACCESS}")
    if url.secrets and response.status in _DENIALS:
        # S3 and GCS write "expired", and Azure "not valid in the specified time frame".
        if re.search(rb"expired|time frame", await response.content.read(4096), re.IGNORECASE):
            return StoreError(f"the signature or token of {url} has expired ({status}); get a new one, and run again")
        return StoreError(f"no access to {url} ({status}); its signature or token is wrong or has expired")
    if response.status in (401, 403):
        return StoreError(f"no access to {url} ({status}); give the slide again with its signature or token")
    return StoreError(f"cannot read {url} ({status}); check the URL")


def _connection_failure(error: Exception) -> _FailedAttemptError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        remedy = "if it is from your own authority, set SSL_CERT_FILE to a file with that authority's certificate"
        return _FailedAttemptError("its certificate is not trusted", remedy=remedy)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        remedy = "check https_proxy and no_proxy" if error.status < 500 else ""
        return _FailedAttemptError(f"the proxy answered HTTP {error.status}", remedy=remedy)
    if isinstance(error, ValueError):
        remedy = "check the URL, https_proxy and http_proxy"
        return _FailedAttemptError("its address, or that of a redirect or a proxy, is not valid", remedy=remedy)
    if isinstance(error, TimeoutError):
        return _FailedAttemptError(f"no answer for {STALL_S:g} s")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return _FailedAttemptError("its host was not found")
    if isinstance(error, aiohttp.ClientSSLError):
        return _FailedAttemptError("the TLS connection failed")
    if isinstance(error, OSError) and error.errno:
        return _FailedAttemptError(os.strerror(error.errno).lower())
    return _FailedAttemptError("the answer was cut short")
