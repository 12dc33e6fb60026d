"""The Genomic Data Commons (GDC): the address of a file, and the token for controlled-access files."""

import os
import re
from pathlib import Path

from ..core.errors import InputError

ENDPOINT_VARIABLE, TOKEN_VARIABLE = "TILESTREAM_GDC_ENDPOINT", "TILESTREAM_GDC_TOKEN_FILE"
NO_ACCESS = f"if its access is controlled, set {TOKEN_VARIABLE} to the path of a current token from the GDC portal"
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

_ENDPOINT = "https://api.gdc.cancer.gov"


def file_address(file_id: str) -> str:
    endpoint = os.environ.get(ENDPOINT_VARIABLE) or _ENDPOINT
    return f"{endpoint.rstrip('/')}/data/{file_id}"


def is_gdc(address: str) -> bool:
    """Whether it is the address of a file at the endpoint. The content of such a file never changes."""
    return re.fullmatch(re.escape(file_address("")) + UUID, address.partition("#")[0]) is not None


def token_headers(address: str) -> dict[str, str]:
    """The headers that a request for this address needs. No address but a GDC file's gets the token."""
    token = read_token() if is_gdc(address) else ""
    return {"X-Auth-Token": token} if token else {}


def read_token() -> str:
    """Empty if no token file is named. Messages leave out the variable's value, which may be the token itself."""
    if not (name := os.environ.get(TOKEN_VARIABLE)):
        return ""
    remedy = "set it to the path of the token file that the GDC portal gives"
    try:
        token = Path(name).expanduser().read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(f"cannot read the file in {TOKEN_VARIABLE} ({error.strerror}); {remedy}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"the file in {TOKEN_VARIABLE} does not hold one token; {remedy}")
    return token
