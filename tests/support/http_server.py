"""A range server on loopback that can be slow, unreliable or strict, and that logs what it is asked."""

import random
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

_PIECE = 32 << 10
FAULTS = (429, 500, 503, "drop", "cut")
# On a busy machine, parallel requests start tens of milliseconds apart, and must still count as one round trip.
COUNTING_LATENCY = 0.3


@dataclass
class Request:
    method: str
    target: str
    """The path and the query, as they were sent."""
    headers: dict
    began: float
    answered: float = float("inf")
    status: object = None
    sent: int = 0

    @property
    def path(self):
        return unquote(urlsplit(self.target).path).lstrip("/")


class Log(list):
    @property
    def bytes(self):
        return sum(request.sent for request in self)

    @property
    def round_trips(self):
        """The longest chain of requests of which each began after the last was answered. It needs a `latency`."""
        depths = []
        for request in sorted(self, key=lambda each: each.began):
            depth = 1 + max((depth for answered, depth in depths if answered <= request.began), default=0)
            depths.append((request.answered, depth))
        return max((depth for _, depth in depths), default=0)


class HttpServer:
    """Serves the files under `root`, and those given to `put`. Every option is an attribute that may be changed.

    latency: seconds added to every request.
    rate: bytes a second, for all connections together.
    failure_rate, faults, seed: this fraction of the requests gets one of `faults`.
    fault: a function from a `Request` to None or a fault, which is a status, "drop", "cut" or "stall".
    retry_after: the Retry-After header of 429 and 503.
    redirect: a function from a `Request` to None or a Location.
    token: the X-Auth-Token that is required.
    signature: the value of the query parameter Signature that is required. The value "expired" gets S3's answer.
    ignores_ranges: always answer 200 with the whole file.
    allows_head: otherwise HEAD gets 403, as it does with a signed URL.
    has_etag: whether answers state the version of the file.
    tls: a server's `ssl.SSLContext`.
    """

    def __init__(self, root=None, tls=None, seed=0, **options):
        self.root, self.files, self.file_names, self.log = root and Path(root), {}, {}, Log()
        self.latency, self.rate, self.failure_rate, self.faults, self.retry_after = 0.0, None, 0.0, FAULTS, None
        self.fault = self.redirect = self.token = self.signature = None
        self.ignores_ranges, self.allows_head, self.has_etag = False, False, True
        assert options.keys() <= vars(self).keys(), options
        vars(self).update(options)
        self._random, self._lock, self._link_free_at = random.Random(seed), threading.Lock(), 0.0
        self._stopped, self._connections = threading.Event(), set()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True, do_handshake_on_connect=False)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def url(self, name):
        return f"{self.address}/{quote(str(name))}" + (f"?Signature={self.signature}" if self.signature else "")

    def put(self, name, content, file_name=None):
        """Serve bytes or a `Path` as `name`, and return its URL. `file_name` goes into Content-Disposition."""
        self.files[name], self.file_names[name] = content, file_name
        return self.url(name)

    @contextmanager
    def counted(self):
        """Yield a `Log` of the requests that arrive in the block."""
        self.log = Log()
        try:
            yield self.log
        finally:
            self.log = Log()

    def stop(self):
        self._stopped.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _choose_fault(self, request):
        with self._lock:
            if self._random.random() < self.failure_rate:
                return self._random.choice(self.faults)
            return self.fault and self.fault(request)

    def _wait_for_link(self, count):
        if self.rate:
            with self._lock:
                # The allowance makes up for threads that wake late, as a network card's buffer would.
                self._link_free_at = due = max(self._link_free_at, time.monotonic() - 0.005) + count / self.rate
            time.sleep(max(0, due - time.monotonic()))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        self.socket.bind(self.server_address)  # The base class would look up the host's name.
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        self.server.owner._connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.owner._connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_GET(self):
        owner = self.server.owner
        self.entry = request = Request(self.command, self.path, dict(self.headers), time.monotonic())
        owner.log.append(request)
        fault = owner._choose_fault(request)
        time.sleep(owner.latency)
        request.answered = time.monotonic()
        signature = parse_qs(urlsplit(self.path).query).get("Signature", [None])[0]
        content = owner.files.get(request.path, owner.root and owner.root / request.path)
        if fault in ("drop", "stall"):
            request.status, self.close_connection = fault, True
            owner._stopped.wait(None if fault == "stall" else 0)
        elif isinstance(fault, int):
            self._answer(fault, {"Retry-After": owner.retry_after if fault in (429, 503) else None})
        elif signature == "expired":
            self._answer(403, body=b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>")
        elif owner.signature not in (None, signature) or owner.token not in (None, self.headers["X-Auth-Token"]):
            self._answer(403, body=f"refused {self.path} {self.headers['X-Auth-Token']}".encode())
        elif self.command == "HEAD" and not owner.allows_head:
            self._answer(403)
        elif location := owner.redirect and owner.redirect(request):
            self._answer(302, {"Location": location})
        elif content is None or (isinstance(content, Path) and not content.is_file()):
            self._answer(404)
        else:
            self._send_file(content, is_cut=fault == "cut")

    do_HEAD = do_GET

    def _send_file(self, content, is_cut):
        owner, is_file = self.server.owner, isinstance(content, Path)
        size = content.stat().st_size if is_file else len(content)
        version = content.stat().st_mtime_ns if is_file else hash(content)
        name = owner.file_names.get(self.entry.path)
        headers = {
            "ETag": f'"{version:x}"' if owner.has_etag else None,
            "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT" if owner.has_etag else None,
            "Content-Type": "text/html" if self.entry.path.endswith(".html") else None,
            "Content-Disposition": name and f"attachment; filename={name}",
        }
        status, start, stop = 200, 0, size
        if not owner.ignores_ranges and (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")):
            start = int(asked[1]) if asked[1] else max(0, size - int(asked[2]))
            stop = min(size, int(asked[2]) + 1) if asked[1] and asked[2] else size
            if start >= size:
                return self._answer(416, headers | {"Content-Range": f"bytes */{size}"})
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        self._begin(status, headers, stop - start)
        if is_cut:
            stop, self.close_connection, self.entry.status = (start + stop) // 2, True, "cut"
        if self.command == "HEAD":
            return None
        with content.open("rb") if is_file else memoryview(content) as source:
            for at in range(start, stop, _PIECE):
                count = min(_PIECE, stop - at)
                if is_file:
                    source.seek(at)
                owner._wait_for_link(count)
                self.entry.sent += count
                self.wfile.write(source.read(count) if is_file else source[at : at + count])
        return None

    def _answer(self, status, headers=None, body=b""):
        self._begin(status, headers or {}, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _begin(self, status, headers, length):
        self.entry.status = status
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
