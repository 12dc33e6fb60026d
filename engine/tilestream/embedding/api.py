"""The jobs that stream slides into run folders."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, cast, overload

from ..core.jobs import job
from .settings import EmbedConfig, TileConfig

if TYPE_CHECKING:
    from ..runs.progress import WrittenRun
    from .estimates import DryRun

Keywords = ParamSpec("Keywords")


class _Embed(Protocol[Keywords]):
    @overload
    def __call__(self, *arguments: Any, dry_run: Literal[True], **keywords: Any) -> DryRun: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *arguments: Keywords.args, **keywords: Keywords.kwargs) -> WrittenRun: ...


def _typed_by_dry_run(function: Callable[Keywords, WrittenRun | DryRun]) -> _Embed[Keywords]:
    """Tell type checkers that only `dry_run=True` gives a `DryRun`."""
    return cast("_Embed[Keywords]", function)


@_typed_by_dry_run
@job(EmbedConfig)
def embed(config: EmbedConfig) -> WrittenRun | DryRun:
    """Compute a feature vector for each tissue tile of each slide.

    In Python, the encoder may also be a module that maps [N, 3, H, W] to [N, width]. It runs in the calling process,
    with the preprocessing that `input_size`, `mean` and `std` describe. With `dry_run`, the result is an estimate.
    """
    from .job import embed

    return embed(config)


@job(TileConfig)
def tile(config: TileConfig) -> WrittenRun:
    """Find the tissue tiles of each slide, and save their positions or their images."""
    from .job import tile

    return tile(config)
