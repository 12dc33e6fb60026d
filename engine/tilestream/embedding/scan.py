"""Fingerprints every slide of a job, with its masks and lists, whether or not its storage answers."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..cohorts.slide_list import SlideSource
from ..core.errors import InputError, SlideError, one_line
from ..core.threads import core_count
from ..slides.fingerprint import Fingerprint
from ..storage.urls import StoreError
from ..tiling.regions.regions import Regions
from ..tiling.settings import RegionSettings
from .resume import Standing


class Survey:
    def __init__(self, settings: RegionSettings, coords_from: Path | None) -> None:
        self._regions, self._lists = Regions(settings), None
        if coords_from:
            from ..runs.tile_lists import TileLists

            self._lists = TileLists(coords_from)

    def look_at(self, sources: list[SlideSource], patience: float) -> list[Standing]:
        return examine_each(
            [Standing(source, None, "") for source in sources], lambda each: self._look(each.source), patience
        )

    def _look(self, source: SlideSource) -> Standing:
        try:
            fingerprint = Fingerprint.of(source.path)
        except StoreError as error:
            return Standing(source, None, "", refusal=str(error))
        except OSError:
            fingerprint = None
        try:
            listed = self._lists.fingerprint(source.id) if self._lists else ""
            return Standing(source, fingerprint, self._regions.fingerprint(source.id) + listed)
        except (SlideError, OSError) as error:
            return Standing(source, fingerprint, "", lacking=one_line(error))


def examine_each(slides: list[Standing], examine: Callable[[Standing], Standing], patience: float) -> list[Standing]:
    """Examine many slides at a time. One that takes over `patience` seconds is refused, and the others go on."""
    waiting, seen = iter(enumerate(slides)), dict[int, Standing]()
    started, finished = set[int](), queue.SimpleQueue[tuple[int, Standing | Exception]]()

    def work() -> None:
        for number, slide in waiting:
            started.add(number)
            try:
                finished.put((number, examine(slide)))
            except Exception as error:
                finished.put((number, error))

    while len(seen) < len(slides):
        answered = len(seen)
        for _ in range(min(16, 4 * core_count())):
            threading.Thread(target=work, daemon=True, name="tilestream-survey").start()
        with suppress(queue.Empty):
            while len(seen) < len(slides):
                number, result = finished.get(timeout=patience)
                if isinstance(result, Exception):
                    raise result
                seen[number] = result
        if answered and len(seen) == answered:
            raise InputError(f"no slide has answered for {2 * patience:g} s; check their storage, then run it again")
        # Those threads are lost, and the next ones take over.
        refusal = f"reading it has hung for {patience:g} s (--timeout); check its storage"
        seen |= {number: replace(slides[number], refusal=refusal) for number in started - seen.keys()}
    return [seen[number] for number in range(len(slides))]
