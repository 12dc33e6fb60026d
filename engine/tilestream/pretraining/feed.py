"""The stream's views as the loop takes them, through short outages of the storage."""

import time
from collections.abc import Generator
from contextlib import closing

from rich.console import Console

from ..core.errors import SlideError
from ..stream.tile_stream import TileStream
from ..training.loop import Metrics, StepInputs

_PAUSES = (1, 2, 4, 8, 15, 30, 60)


class ViewFeed:
    def __init__(self, stream: TileStream, console: Console) -> None:
        self._stream, self._console, self.access = stream, console, stream.plan()
        self._slides_in_batch: dict[int, int] = {}
        self._fetched_bytes = 0

    def views(self, first: int) -> Generator[StepInputs, None, None]:
        self._stream.step, pauses = first, iter(_PAUSES)
        while True:
            try:
                with closing(self._stream.sampled()) as batches:
                    for batch in batches:
                        for fault in self.access.new_faults():
                            self._console.print(fault, style="yellow")
                        self._slides_in_batch[self._stream.step], pauses = len(set(batch.slide.tolist())), iter(_PAUSES)
                        yield batch.views
            except SlideError as error:
                if (seconds := next(pauses, None)) is None:
                    raise
                self._console.print(f"trying again in {seconds} s: {error}", style="yellow")
                time.sleep(seconds)

    def metrics(self, step: int) -> Metrics:
        before, self._fetched_bytes = self._fetched_bytes, self.access.fetched_bytes
        return {"slides": self._slides_in_batch.pop(step), "fetched_mb": (self._fetched_bytes - before) / 1e6}
