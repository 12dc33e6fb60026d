"""Separates the signature or token in a URL's query from the part that may be shown and stored."""

import hashlib
import re
from collections.abc import Iterable
from urllib.parse import unquote

# Query parameters are of three kinds. These choose the file, and are shown as they are.
_PUBLIC = re.compile(r"id|file|filename|name|path|version|versionid|generation|alt|download|dl|raw", re.IGNORECASE)
# These grant access, or are the terms of that grant (S3, GCS, CloudFront, Azure). They change with every signing.
_GRANT = re.compile(
    r"(.*[-_])?(sig|signature|token|hmac|jwt|auth|authorization|password|secret|apikey)|(api|access)[-_]key",
    re.IGNORECASE,
)
_TERMS = re.compile(
    r"x-(amz|goog)-.*|response-.*|x-id|awsaccesskeyid|googleaccessid|key-pair-id|keyname|policy|expires?|expiry|exp"
    r"|s[eiprstv]|sdd|ses|sip|spr|srt|sk(e|oid|s|t|tid|v)|s(aoid|uoid|cid)|rsc[cdelt]",
    re.IGNORECASE,
)
HASHED = "query-hash"
"""Any other parameter may be either, so only a hash of those is shown, under this name."""

# A shorter value could be in another URL by chance, so it counts only together with its name.
_SHORTEST_DISTINCT_SECRET = 12
# `Path` leaves one slash of the two. The punctuation after a URL belongs to the sentence.
_URL_START = re.compile(r"\b(https?|s3|gs|gcs):/", re.IGNORECASE)
_LOGIN = re.compile(r"\b((?:https?|s3|gs|gcs)://?)[^/\s]+@", re.IGNORECASE)
_QUERY = re.compile(r"(?<=\S)\?([^\s#]*[^\s#'\"`),;:.])")


def public_query(query: str) -> str:
    """It is the same for every signing of a URL, and differs between the files that a query chooses."""
    public, unknown = [], []
    for parameter in filter(None, query.split("&")):
        name = parameter.partition("=")[0]
        # A value may itself be a URL with a signature.
        if (_PUBLIC.fullmatch(name) or name == HASHED) and not {*"?@"} & {*unquote(parameter)}:
            public.append(parameter)
        elif not (_GRANT.fullmatch(name) or _TERMS.fullmatch(name)):
            unknown.append(parameter)
    if unknown:
        public.append(f"{HASHED}={hashlib.sha256('&'.join(sorted(unknown)).encode()).hexdigest()[:12]}")
    return "&".join(public)


def secret_texts(query: str, with_unknown: bool) -> list[str]:
    """The texts by which to recognise the signature or token of `query` in another URL, once that is decoded."""
    texts = []
    for parameter in query.split("&"):
        name = parameter.partition("=")[0]
        value = unquote(parameter.split("=", 1)[-1])
        is_unknown = not (_PUBLIC.fullmatch(name) or _TERMS.fullmatch(name))
        if len(value) >= _SHORTEST_DISTINCT_SECRET:
            if _GRANT.fullmatch(name) or (with_unknown and is_unknown):
                texts.append(value)
        elif value and _GRANT.fullmatch(name):
            texts.append(unquote(parameter))
    return texts


def repeats_secret(part: str, secrets: Iterable[str]) -> bool:
    """Whether a part of a URL holds one of these texts. It is encoded twice if it is in a URL within the URL."""
    forms = part, unquote(part), unquote(unquote(part))
    return any(secret in form for secret in secrets for form in forms)


def redact(text: str) -> str:
    """Remove the logins, signatures and tokens from the URLs in a text."""
    if not (start := _URL_START.search(text)):
        return text
    rest = _LOGIN.sub(r"\1", text[start.start() :])
    return text[: start.start()] + _QUERY.sub(lambda query: (kept := public_query(query[1])) and f"?{kept}", rest)
