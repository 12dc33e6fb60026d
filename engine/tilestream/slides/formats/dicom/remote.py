"""Groups the URLs of DICOM instances into series."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ....core.errors import SlideError
from ....core.threads import run_in_io_threads
from ....storage.urls import Url
from ..headers import opened_as_is
from .series import is_idc_instance, listed_urls, series_in

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def map_together(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Call a function that waits on storage for many items at a time."""
    return run_in_io_threads(len(items), lambda at, _: function(items[at]), len(items)) if items else []


@dataclass(frozen=True)
class RemoteSeries:
    url: Url
    """That of its first instance by name. It has the others as `parts`, unless their folder holds nothing else."""
    fault: str
    """Why it is not known to be complete. Without one of its instances, it might open at a lower resolution."""


def series_by_instance(urls: Collection[Url], folders: Collection[Url]) -> dict[Url, RemoteSeries]:
    """The series of each DICOM instance among `urls` and directly in `folders`. A series lies in one folder."""
    found, faults = {*urls}, dict[Url, str]()
    for folder, listing in zip(folders, map_together(_listing_or_error, [*folders]), strict=True):
        if isinstance(listing, SlideError):
            faults[folder] = f"the other instances of this DICOM series cannot be listed: {listing}"
        else:
            found.update(listing)
    unknown = [url for url in found if not is_idc_instance(url)]
    uids = dict(zip(unknown, map_together(_series_or_error, unknown), strict=True))
    groups, series = defaultdict[tuple[Url, str], list[Url]](list), dict[Url, RemoteSeries]()
    for url in sorted(found, key=lambda url: (url.name, str(url))):
        if isinstance(uid := uids.get(url, ""), str):
            groups[url.folder, uid].append(url)
        elif uid:
            faults[url.folder] = f"{url.name} may be part of this DICOM series, and cannot be read: {uid}"
            series[url] = RemoteSeries(url, str(uid))
    for (folder, uid), own in groups.items():
        url = own[0] if not uid and folder.can_list else replace(own[0], parts=tuple(own))
        series |= dict.fromkeys(own, RemoteSeries(url, faults.get(folder, "")))
    return series


def first_instance(folder: Url) -> Url:
    """The URL of the only series directly under a prefix."""
    found = {*series_by_instance(listed_urls(folder), ()).values()}
    if fault := min((each.fault for each in found if each.fault), default=""):
        raise SlideError(fault)
    if len(found) != 1:
        raise SlideError("it is a prefix, and not that of one DICOM series; name an object in it")
    return found.pop().url


def _listing_or_error(folder: Url) -> list[Url] | SlideError:
    try:
        return listed_urls(folder)
    except SlideError as error:
        return error


def _series_or_error(url: Url) -> str | SlideError | None:
    try:
        with opened_as_is(url) as (_, handle):
            return series_in(handle)
    except SlideError as error:
        return error
