"""Parses a URL into the part that may be shown and stored, and the secrets that may not."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Self
from urllib.parse import quote, unquote

from ..core.redaction import HASHED, public_query

# `Path` leaves one slash of the two.
SCHEME = re.compile(r"([a-z][a-z0-9+]+)://|(s3|gs|gcs|https?):/", re.IGNORECASE)
# A secret key may hold slashes, and an object's name may hold "@" or "?".
_LOGIN, _QUERY = re.compile(r"^([^/]*:.*|[^/]*)@"), re.compile(r"\?.*=.*", re.DOTALL)
_HTTP = re.compile(
    r"(?:(?P<login>[^/?#]*)@)?(?P<host>(?:[\w.-]+|\[[\da-f:.]+\])(?::\d{1,5})?)"
    r"(?P<path>/[^?#]*)?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE | re.DOTALL,
)
_FRAGMENT = re.compile(r"#(?=name=|parts=)(?:name=(?P<name>[^&#?]*)&?)?(?:parts=(?P<parts>[^&#?]*))?$")
_URL_CHARACTERS = "%/:?@!$&'()*+,;=[]"
_SCRIPTS = ("", ".php", ".asp", ".aspx", ".ashx", ".cgi", ".jsp")


class Secrets:
    """What a request needs beyond the public address. It is pickled for workers, but never printed.

    It is not a dataclass, so that `asdict` and pretty printers cannot look inside it.
    """

    def __init__(self, query: str = "", headers: Mapping[str, str] | None = None) -> None:
        self.query, self.headers = query, dict(headers or {})

    def __repr__(self) -> str:
        return "<hidden>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secrets) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.query)

    def __bool__(self) -> bool:
        return bool(self.query or self.headers)


@dataclass(frozen=True)
class Address:
    """Where an object is. Two addresses are equal whatever their secrets, and `str` and `repr` show none."""

    scheme: str
    key: str
    """The bucket and the name of the object, or the host and the percent-encoded path."""
    is_malformed: bool = False
    """Whether it was given with something that cannot be used, and that was dropped because it may be a secret."""
    query: str = ""
    """The part of an HTTP query that identifies the file and may be stored."""
    file_name: str = ""
    """The name of the file, if the path does not give it. It is written after the URL, as #name=a.svs."""
    parts: tuple[Self, ...] = ()
    """All the objects of a slide that has several, each with its own secrets. They are written as #parts=a,b."""
    secrets: Secrets = field(default=Secrets(), compare=False, repr=False)

    @classmethod
    def parse(cls, scheme: str, rest: str) -> Self:
        """`rest` is what follows `scheme://`."""
        is_http = scheme in ("http", "https")
        if fragment := _FRAGMENT.search(rest):
            url = cls.parse(scheme, rest[: fragment.start()])
            parts = [url._part(unquote(each)) for each in (fragment["parts"] or "").split(",") if each]
            return replace(url, file_name=unquote(fragment["name"] or ""), parts=tuple(parts))
        if is_http and (found := _HTTP.fullmatch(rest.strip())):
            return cls._from_http(scheme, **found.groupdict(""))
        login, query = _LOGIN.search(rest), _QUERY.search(rest)
        # Where the two overlap, neither can be told from the name, and nothing is kept.
        key = rest[login.end() if login else 0 : query.start() if query else None]
        return cls(scheme, key.partition("?")[0] if is_http else key, is_http or key != rest)

    @classmethod
    def _from_http(cls, scheme: str, login: str, host: str, path: str, query: str) -> Self:
        public = public_query(query := quote(query, _URL_CHARACTERS))
        basic = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode()
        return cls(
            scheme,
            host.lower() + quote(path or "/", _URL_CHARACTERS),
            query=public,
            secrets=Secrets("" if query == public else query, {"Authorization": f"Basic {basic}"} if login else {}),
        )

    def __str__(self) -> str:
        parts = ",".join(quote(each.name if each == self.parent / each.name else str(each), "") for each in self.parts)
        fields = {"name": quote(self.file_name), "parts": parts}
        fragment = "&".join(f"{name}={value}" for name, value in fields.items() if value)
        return f"{self.scheme}://{self.key}{self.query and '?'}{self.query}{fragment and '#'}{fragment}"

    def _part(self, text: str) -> Self:
        """A part is given by its URL, or by its name in the same folder."""
        scheme = SCHEME.match(text)
        return self.parse((scheme[1] or scheme[2]).lower(), text[scheme.end() :]) if scheme else self.parent / text

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def server(self) -> tuple[str, str]:
        """The scheme, and the host or the bucket."""
        return self.scheme, self.key.partition("/")[0]

    @property
    def lacks_its_query(self) -> bool:
        """Whether it was read back from a run, which stores only a hash of the query."""
        return f"{HASHED}=" in self.query and not self.secrets.query

    @property
    def name(self) -> str:
        path = PurePosixPath(self.file_name or (unquote(self.key) if self.is_http else self.key))
        if self.query and not self.file_name and path.suffix.lower() in _SCRIPTS:
            return re.sub(r"[^\w.]+", "-", f"{path.stem}-{unquote(self.query)}")
        return path.name

    @property
    def parent(self) -> Self:
        """The prefix that holds the object. It keeps the secrets, which may be valid for the whole prefix."""
        return replace(self, key=self.key.rstrip("/").rpartition("/")[0] or self.key, file_name="", parts=())

    def __truediv__(self, name: str) -> Self:
        """An object under this prefix, with the same secrets."""
        key = f"{self.key.rstrip('/')}/{quote(name) if self.is_http else name}"
        return replace(self, key=key, file_name="", parts=())

    def with_secrets_of(self, other: "Address") -> Self:
        """Restore the secrets of a stored address from one that the user gave, if both are on the same server."""
        other = next((part for part in other.parts if (part.key, part.query) == (self.key, self.query)), other)
        is_same = (self.server, self.query) == (other.server, other.query)
        return replace(self, secrets=other.secrets) if is_same else self
