"""How far a stream has come, and the check that a saved state belongs to the stream that loads it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Indices
from ..core.errors import InputError, SlideError
from ..core.hung_calls import call_each
from ..slides.formats.ome_zarr.store import is_store
from .plan import ListedTiles, StreamConfig
from .samplers import Sampler

_STATE_FORMAT = 1
# An endless sampler does not know where a trainer ends its epochs, so it resumes beyond every step that was used.
_ENDLESS_EPOCH_STEPS = 10**9


@dataclass(frozen=True)
class Position:
    """A place between two batches. With only a `step`, it is the start of a pass."""

    step: int = 0
    """The number of the next batch."""
    batches_in_pass: int = 0
    slide: int = 0
    """Without a sampler, the index of the slide that gave the latest tile."""
    tiles_of_slide: int = 0
    """Without a sampler, the number of tiles that this slide has given."""

    def after(self, slides: Indices | None) -> "Position":
        """The position one batch later. `slides` has the slide of each tile, or is None for a sampler's batch."""
        if slides is None:
            return Position(self.step + 1, self.batches_in_pass + 1)
        last = int(slides[-1])
        tiles = int(np.count_nonzero(slides == last)) + (self.tiles_of_slide if last == self.slide else 0)
        return Position(self.step + 1, self.batches_in_pass + 1, last, tiles)


class Progress:
    """Counts the batches that a stream has delivered. Those that it has only prepared do not count."""

    def __init__(self, sampler: Sampler | None) -> None:
        self.position = Position()
        self._steps = sampler.steps if sampler else None
        self._epoch_steps = (sampler.steps or _ENDLESS_EPOCH_STEPS) if sampler else None
        self._latest: list[Position] = []
        self._resumes_pass = self._was_placed = False

    def move_to(self, position: Position) -> None:
        """Make the next pass start here."""
        self.position, self._latest = position, []
        self._resumes_pass = self._was_placed = True

    def start_pass(self) -> Position:
        is_finished = self._steps is not None and self.position.batches_in_pass >= self._steps
        if is_finished or not self._resumes_pass:
            self.position = Position(self.position.step)
        self._resumes_pass, self._latest = False, []
        return self.position

    def deliver(self, position: Position) -> None:
        self.position, self._latest = position, [*self._latest[-1:], position]

    def end_pass(self, step: int) -> None:
        self.position = Position(step)
        self._latest = [self.position]

    def use(self, step: int) -> None:
        """Note that the batch with this number is in use. If the next one was delivered, it was only read ahead.

        Lightning reads one batch ahead of a stream that has no length, and saves the state without that batch.
        """
        self.position = next((each for each in self._latest if each.step == step + 1), self.position)

    def set_epoch(self, epoch: int) -> None:
        """Start at this epoch, unless a state was loaded. Lightning loads none from the end of an epoch."""
        if self._epoch_steps and epoch and not self._was_placed and not self.position.step:
            self.move_to(Position(epoch * self._epoch_steps))
        self._was_placed = True


@dataclass(frozen=True)
class StreamIdentity:
    """What decides a stream's tiles. It holds digests and no names, because a slide's name can identify a patient."""

    settings: dict[str, Any]
    slide_ids: str
    files: list[str]
    """A digest of each slide's size and selection, or an empty string if those could not be read."""

    @classmethod
    def of(
        cls,
        slides: Sequence[SlideSource],
        config: StreamConfig,
        mpps: Sequence[float],
        sampler: Sampler | None,
        batch_size: int,
    ) -> "StreamIdentity":
        tiles = config.settings
        settings = vars(tiles) | tiles.stored() | {"batch_size": batch_size, "min_focus": config.min_focus or None}
        settings |= {"mpp": list(mpps), "max_background": tiles.background_limit, "tiles_of": bool(config.tiles_of)}
        settings |= {"stain_target": _digest(asdict(config.target)), "sampler": sampler and type(sampler).__name__}
        settings |= asdict(sampler) if sampler else {}
        # Every rank loads the state that rank 0 saved, and a resumed job may have more steps or another reader.
        for name in ("rank", "ranks", "steps", "reader"):
            settings.pop(name, None)

        def file_digest(slide: SlideSource) -> str:
            try:
                is_folder = slide.path.is_dir() if isinstance(slide.path, Path) else is_store(slide.path)
                size = 0 if is_folder else slide.path.stat().st_size
                listed = config.tiles_of.fingerprint(slide.id) if isinstance(config.tiles_of, ListedTiles) else ""
                return _digest([size, slide.mpp, config.regions.fingerprint(slide.id), listed])
            except (OSError, SlideError):
                return ""

        # `torch.load` refuses NumPy's numbers.
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}
        calls = call_each({number: [partial(file_digest, slide)] for number, slide in enumerate(slides)})
        files = [calls[number].result() if calls[number].done() else "" for number in range(len(slides))]
        return cls(plain, _digest([slide.id for slide in slides]), files)

    def state(self, position: Position) -> dict[str, Any]:
        return {"format": _STATE_FORMAT} | asdict(position) | asdict(self)

    def position_in(self, state: Mapping[str, Any], slides: Sequence[SlideSource]) -> Position:
        """Return the position of a saved state, or raise `InputError` if it is the state of another stream."""
        names = [each.name for each in fields(Position)]
        is_whole = isinstance(state, Mapping) and state.keys() >= {"format", *names, *vars(self)}
        if not is_whole or state["format"] != _STATE_FORMAT:
            raise InputError("this is not the state of a TileStream; pass what its state_dict() returned")
        remedy = "make the stream as it was, or set `stream.step` instead of loading the state"
        if state["slide_ids"] != self.slide_ids:
            counts = f"it had {len(state['files'])}, and this stream has {len(slides)}"
            raise InputError(f"the state was saved with other slides or in another order ({counts}); {remedy}")
        for name, value in self.settings.items():
            if (saved := state["settings"].get(name)) != value:
                raise InputError(f"the state was saved with {name}={saved!r}, not {value!r}; {remedy}")
        for slide, before, now in zip(slides, state["files"], self.files, strict=True):
            if before and now and before != now:
                what = "its file, pixel size, mask, annotations or list of tiles"
                raise InputError(f"{slide.id} has changed since the state was saved ({what}); {remedy}")
        return Position(*(state[name] for name in names))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
