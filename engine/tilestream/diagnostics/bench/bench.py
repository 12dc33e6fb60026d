"""Runs `bench`: times each stage and each other library, and says what limits the job."""

import tempfile
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ...core.devices import resolve_device
from ...core.errors import one_line
from ...core.threads import core_count
from ...demo.slides import write_large_slide
from ...embedding.presets import resolve_tile_settings
from ...embedding.stream_config import adapt_to_encoder
from ...encoders.encoder import Encoder
from ...encoders.settings import EncoderOptions, EncoderSettings
from ...runs.progress import plain_console
from ...storage.urls import Url
from ...stream.tile_stream import TileStream
from ...tiling.settings import TileSettings
from ..settings import BenchConfig
from .peers import PeerPool, peers
from .workload import Work, Workload, calibrate, interleaved_rates

GENERATED_SIDE = 46_000

_ACTIVITIES = {
    "encoder": "the encoder",
    "tissue mask and stain fit": "finding each slide's tissue and fitting its stain",
    "read": "reading the files",
    "decode": "decoding",
    "cut and filter": "cutting and filtering the tiles",
    "vahadane": "stain normalisation",
}


@dataclass
class PeerResult:
    tiles_per_second: float | None
    how: str
    """Its fastest setting, or why it could not run."""


@dataclass(frozen=True)
class BenchResult:
    device: str
    cores: int
    slides: int
    tiles: int
    decoders: list[str]
    failures: list[str]
    plan_seconds: float
    """The time for one slide's tissue mask and stain fit."""
    stages: dict[str, float]
    """The median tiles per second of each stage."""
    peers: dict[str, PeerResult]
    repeats: int
    spread: dict[str, list[float]]
    """The lowest and the highest tiles per second of each stage and each peer."""
    bottleneck: str
    """The slowest part of embedding."""
    stream_bottleneck: str
    """The slowest part without the encoder."""
    limit: str
    """A sentence that says what limits the job."""

    @property
    def data(self) -> dict[str, Any]:
        """What the command prints with --json."""
        return asdict(self)

    @property
    def failure(self) -> str:
        return "; ".join(self.failures)

    def summary(self) -> str:
        lines = [
            f"{self.device}, {self.cores} cores; decoder: {', '.join(self.decoders)}",
            f"slides: {self.slides}, with {self.tiles:,} tiles",
            f"tissue mask and stain fit: {self.plan_seconds:.2f} s per slide",
            f"{'tiles/s':>30}   lowest to highest of {self.repeats}",
            *(self._row(stage, rate) for stage, rate in self.stages.items()),
        ]
        for library, peer in self.peers.items():
            if rate := peer.tiles_per_second:
                ratio = self.stages["tiles"] / rate
                lines.append(f"{self._row(library, rate):54} tilestream is {ratio:.1f}x ({peer.how})")
            else:
                lines.append(f"{library:20}{'-':>10}   {peer.how}")
        return "\n".join([*lines, *(f"left out {failure}" for failure in self.failures), self.limit])

    def _row(self, name: str, rate: float) -> str:
        lowest, highest = self.spread[name]
        return f"{name:20}{rate:10,.0f}   {lowest:,.0f} to {highest:,.0f}"


def run(config: BenchConfig) -> BenchResult:
    model = EncoderSettings(config.encoder, config.weights, **asdict(config.part(EncoderOptions)))
    tiles = resolve_tile_settings(config.part(TileSettings), config.given, model=model)
    device = resolve_device(config.device)
    spinner = plain_console(quiet=False).status("loading the encoder", refresh_per_second=2)
    with spinner, tempfile.TemporaryDirectory() as folder, ExitStack() as pools:
        encoder = Encoder(model, device, pretrained=model.weights is not None)
        slides = config.slides
        if slides is None:
            spinner.update("generating a slide")
            slides = write_large_slide(Path(folder) / "generated.svs", GENERATED_SIDE)
        spinner.update("planning")
        load = Workload(TileStream(slides, device=device, **asdict(tiles)))
        stage_works = stream_stages(load) | encoder_stages(load, encoder, config.batch_size)
        works, peer_results = {}, {}
        for stage, work in stage_works.items():
            spinner.update(f"warming up: {stage}")
            works[stage] = work, calibrate(work, config.seconds, first=16)[0]
        for library in dict.fromkeys(peer.library for peer in peers(device.is_cuda)):
            spinner.update(f"tuning {library}")
            peer_results[library], fastest = _tune_peer(library, load, config.seconds, pools)
            if fastest:
                works[library] = fastest
        spinner.update(f"timing each stage {config.repeats} times")
        rates = interleaved_rates(works, config.repeats)
    stages = {stage: median(rates[stage]) for stage in stage_works}
    for library in peer_results.keys() & rates.keys():
        peer_results[library].tiles_per_second = median(rates[library])
    planning, with_stain = load.plan_seconds * len(load.plans) / load.tiles, tiles.stain != "none"
    bottleneck, stream_bottleneck = find_bottlenecks(stages, planning, with_stain)
    return BenchResult(
        device=device.name,
        cores=core_count(),
        slides=len(load.plans),
        tiles=load.tiles,
        decoders=load.decoders,
        failures=load.failures,
        plan_seconds=load.plan_seconds,
        stages=stages,
        peers=peer_results,
        repeats=config.repeats,
        spread={name: [min(each), max(each)] for name, each in rates.items()},
        bottleneck=bottleneck,
        stream_bottleneck=stream_bottleneck,
        limit=describe_limit(stages, planning, with_stain),
    )


def stream_stages(load: Workload) -> dict[str, Work]:
    return ({"read": load.read} if load.is_indexed else {}) | {
        "decode": load.decode,
        "tiles": partial(load.stream, stain=False),
        "tiles + vahadane": partial(load.stream, stain=True),
    }


def encoder_stages(load: Workload, encoder: Encoder, batch_size: int | None = None) -> dict[str, Work]:
    config = adapt_to_encoder(load.given_config, encoder)
    batch_size = batch_size or encoder.batch_size(config.settings.size)
    on_device = torch.randint(
        256, (batch_size, config.size, config.size, 3), dtype=torch.uint8, device=encoder.device.memory
    )

    def encode(batches: Iterable[torch.Tensor]) -> int:
        features, previous = [], None
        for images in batches:
            current = encoder.submit(images, batch_size)
            if previous:
                features.append(previous()[:, 0].clone())
            previous = current
        return len(torch.cat([*features, previous()[:, 0]]).cpu()) if previous else 0

    def embed(tiles: int) -> int:
        batches = load.batches(tiles, config.settings.stain != "none", batch_size, config)
        return encode(batch.images for batch in batches)

    return {"encoder alone": lambda tiles: encode([on_device] * -(-tiles // batch_size)), "embed": embed}


def fastest_peer(library: str, load: Workload, seconds: float) -> PeerResult:
    """Time each of a library's settings for about `seconds`, and return the fastest."""
    with ExitStack() as pools:
        return _tune_peer(library, load, seconds, pools)[0]


def _tune_peer(
    library: str, load: Workload, seconds: float, pools: ExitStack
) -> tuple[PeerResult, tuple[Work, int] | None]:
    """Also return the fastest setting's function and number of tiles. It can be called until `pools` closes."""
    if any(isinstance(plan.slide.path, Url) for plan in load.plans):
        return PeerResult(None, "it does not read URLs"), None
    best, fastest = PeerResult(None, ""), None
    for peer in peers(load.config.device.is_cuda):
        if peer.library != library:
            continue
        pool, before = pools.enter_context(PeerPool(peer, load.config.size)), (best, fastest)
        for block in peer.blocks:
            work = partial(_read_with_peer, pool, block, load)
            try:
                # The warm-up is large enough to start every process.
                tiles, rate = calibrate(work, seconds, first=128 * core_count())
            except Exception as error:  # The library is not installed, or cannot read these slides.
                if isinstance(error, BrokenExecutor):  # It crashed, so its other settings cannot be timed again.
                    best, fastest = before
                best.how = best.how or one_line(error)
                continue
            if rate > (best.tiles_per_second or 0):
                best, fastest = PeerResult(rate, f"{peer.mode}, {block} x {block} tiles per read"), (work, tiles)
    return best, fastest


def _read_with_peer(pool: PeerPool, block: int, load: Workload, tiles: int) -> int:
    return pool.read(load.portions(tiles), block)


def describe_limit(stages: dict[str, float], planning_seconds: float, with_stain: bool) -> str:
    """Say in one sentence what limits embedding. `planning_seconds` is for one tile."""
    bottleneck, stream_bottleneck = find_bottlenecks(stages, planning_seconds, with_stain)
    encoder, stream = stages["encoder alone"], stages["tiles + vahadane" if with_stain else "tiles"]
    if stream_bottleneck == "tissue mask and stain fit":
        stream = min(stream, 1 / planning_seconds)
    return (
        f"The job is limited by {_ACTIVITIES[bottleneck]}: the slides can supply {stream:,.0f} tiles/s, "
        f"and the encoder can take {encoder:,.0f}."
    )


def find_bottlenecks(stages: dict[str, float], planning_seconds: float, with_stain: bool) -> tuple[str, str]:
    """Return the slowest part of embedding and of the stream alone. `planning_seconds` is for one tile."""
    parts = {"read": "read", "decode": "decode", "tiles": "cut and filter"}
    if with_stain:
        parts["tiles + vahadane"] = "vahadane"
    seconds, stream_seconds = {"tissue mask and stain fit": planning_seconds}, 0.0
    for stage, part in parts.items():
        if stages.get(stage):
            # Each stage includes those before it, so its own time is the difference.
            seconds[part] = 1 / stages[stage] - stream_seconds
            stream_seconds = 1 / stages[stage]
    slowest = max(seconds, key=lambda part: seconds[part])
    is_encoder = 1 / stages["encoder alone"] > max(stream_seconds, seconds[slowest])
    return "encoder" if is_encoder else slowest, slowest
