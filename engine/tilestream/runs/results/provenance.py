"""Records which runs and files a result was computed from, and finds what has changed in them since."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...cohorts.tables import is_frame
from ..run import Record, Run


def relative_path(path: Path, folder: Path) -> str:
    """Returns the way from a result's folder to `path`. It stays valid when both are moved together."""
    return os.path.relpath(path.resolve(), folder.resolve())


def place_of(path: Path, folder: Path) -> Record:
    return {"path": relative_path(path, folder), "absolute": str(path.resolve())}


def candidates(place: Record, folder: Path) -> Iterator[Path]:
    """Yields where a recorded input may be now: where it moved with the result, then where it was."""
    yield Path(os.path.normpath(folder.resolve() / place["path"]))
    if "absolute" in place:
        yield Path(place["absolute"])


def describe_run(run: Run, folder: Path) -> Record:
    encoder = (run.info["encoder"] or {}).get("name")
    return place_of(run.path, folder) | {
        "encoder": encoder,
        "slides": run.slide_digests(),
        "rejected": run.to_leave_out(),
    }


def find_run(place: Record, folder: Path) -> Run | None:
    return next((Run(path) for path in candidates(place, folder) if (path / "run.json").is_file()), None)


def changed_slides(recorded: Record, run: Run) -> list[str]:
    """Returns the recorded slides that the run has lost, or whose tiles or features are different now."""
    digests = run.slide_digests()
    return sorted(name for name, digest in recorded["slides"].items() if digest and digests.get(name) != digest)


def paths_in(value: Any) -> list[Path]:
    """Returns the paths in a setting, which may be a list of them."""
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Path)]


def describe_input(value: Any, folder: Path) -> Any:
    """Returns a setting as a question stores it: paths relative to the result, and DataFrames as digests."""
    items = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(item, Path) or is_frame(item) for item in items):
        return value
    return [relative_path(item, folder) if isinstance(item, Path) else with_digests(item) for item in items]


def with_digests(value: Any) -> Any:
    """Replaces a DataFrame, or those in a list, with a digest of the content. A result holds no copy of a table."""
    if isinstance(value, list | tuple):
        return [with_digests(item) for item in value]
    if not is_frame(value):
        return value
    return f"DataFrame-{hashlib.sha256(value.to_csv().encode(errors='backslashreplace')).hexdigest()[:16]}"


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
