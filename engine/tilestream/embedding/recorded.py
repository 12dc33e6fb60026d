"""What a job takes from the records of its runs, so that it need not read its finished slides again."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from ..cohorts.slide_list import SlideSource
from ..core.errors import InputError
from ..runs.run import Record, Run
from ..slides.fingerprint import Fingerprint
from ..slides.formats.dicom.series import has_idc_name, is_idc_instance, series_version
from ..slides.formats.ome_zarr.store import is_store
from ..storage.gdc import is_gdc
from ..storage.urls import Url, locate


class RecordedSlides:
    """A record of a remote slide is used only if the store still states the version that was recorded."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self._runs: list[Run] = []
        for folder in folders:
            with suppress(InputError):  # The job creates the run, or refuses the folder.
                self._runs.append(Run(folder))
        self._stat = cache(Url.stat)

    def fingerprint(self, source: SlideSource) -> Fingerprint | None:
        """It takes one request, whereas sampling the file takes nine."""
        if not isinstance(url := source.path, Url) or not (record := self._record(source)):
            return None
        stored = record["source"]
        if url.can_list and is_idc_instance(url):  # One listing states the versions of all the instances.
            return Fingerprint(**stored) if series_version(url) == stored.get("series") else None
        if not self._has_version_of(url, record):
            return None
        return Fingerprint(stored["content"], stored["modified_ns"], series_version(url))

    def scene_count(self, url: Url) -> int | None:
        """It shares its request with `fingerprint`, whereas counting the scenes reads every directory of a TIFF."""
        record = self._record(SlideSource(url))
        is_known = record and record.get("scene_count") and self._has_version_of(url, record)
        return record["scene_count"] if record and is_known else None

    def series_id(self, source: SlideSource) -> str:
        """The id that a series of the Imaging Data Commons already has, if it differs from today's, or else "".

        By URL, such a series is named after its folder, which a download does not keep.
        """
        ids = has_idc_name(source.path.name) and self._ids_by_instance.get(source.path.name)
        return min(ids) if ids and source.id not in ids else ""

    @cached_property
    def _ids_by_instance(self) -> dict[str, set[str]]:
        ids = defaultdict[str, set[str]](set)
        for record in (record for run in self._runs for record in run.each_record()):
            if record["status"] != "failed" and record["path"]:
                ids[locate(record["path"]).name].add(record["slide_id"])
        return ids

    def _record(self, source: SlideSource) -> Record | None:
        if is_store(source.path):  # An OME-Zarr is a prefix, which has no version of its own.
            return None
        records = (run.record(source.id) for run in self._runs)
        return next((each for each in records if each and each["source"] and each["path"] == str(source.path)), None)

    def _has_version_of(self, url: Url, record: Record) -> bool:
        version = self._stat(url).st_mtime_ns
        # It is 0 if the server states none.
        return version == record["source"]["modified_ns"] and bool(version or is_gdc(str(url)))
