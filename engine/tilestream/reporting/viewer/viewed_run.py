"""What one viewer keeps in memory about its run."""

import gc
import threading
from contextlib import AbstractContextManager, nullcontext

from fastapi import Request

from ...slides.slide import Slide
from .cache import LruCache
from .review import Review
from .settings import ViewConfig
from .slide_view import SlideView
from .snapshot import Snapshot

SCOPE_KEY = "tilestream.run"

_OPEN_SLIDES, _CACHED_BYTES = 3, 128 << 20
_TILES_BETWEEN_COLLECTIONS = 400_000


class ViewedRun:
    def __init__(self, config: ViewConfig) -> None:
        self._config, self.snapshot = config, Snapshot(config)
        self.review = Review(self.snapshot.run)
        self._views, self._pictures = LruCache[SlideView](_OPEN_SLIDES), LruCache[bytes](_CACHED_BYTES, len)
        self._refreshing, self._opening = threading.Lock(), threading.Lock()
        self._tiles_of_closed_pages = 0

    @staticmethod
    def of(request: Request) -> "ViewedRun":
        """One process can serve several runs, each on its own port."""
        return request.scope[SCOPE_KEY]

    def refresh(self, shown_id: str | None = None) -> Snapshot:
        """Read the run again if a job has changed it."""
        with self._refreshing:
            if not self.snapshot.is_current(shown_id):
                self.snapshot = Snapshot(self._config)
            return self.snapshot

    def open_slide(self, shown_id: str) -> SlideView:
        """Read the slide and its overlays as they are now, for a page that is being opened."""
        return self._views.put(shown_id, SlideView(self.refresh(shown_id), shown_id, self._pictures))

    def page_closed(self, view: SlideView) -> None:
        """A page's elements form reference cycles, and Python collects those by their number and not by their size."""
        self._tiles_of_closed_pages += len(view.coords)
        if self._tiles_of_closed_pages >= _TILES_BETWEEN_COLLECTIONS:
            self._tiles_of_closed_pages = 0
            gc.collect()

    def slide_file(self, shown_id: str) -> AbstractContextManager[Slide]:
        """Opening a large slide takes longer than reading a tile, so the one that a page has opened is used."""
        if (view := self._views.get(shown_id)) and view.pyramid:
            return nullcontext(view.pyramid.slide)
        return self.snapshot.pixels.open(self.snapshot.record(shown_id)["slide_id"])

    def slide(self, shown_id: str) -> SlideView:
        """The slide as its page has read it, for the pictures of that page."""
        if view := self._views.get(shown_id):
            return view
        with self._opening:
            return self._views.get(shown_id) or self.open_slide(shown_id)
