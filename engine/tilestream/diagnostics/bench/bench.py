"""Runs `bench`: times each stage and each other library, and names the bottleneck."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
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
from .peers import Peer, PeerPool, peers
from .workload import Workload, tiles_per_second

GENERATED_SIDE = 46_000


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
    """The tiles per second of each stage."""
    peers: dict[str, PeerResult]
    bottleneck: str
    """The slowest part of embedding."""
    stream_bottleneck: str
    """The slowest part without the encoder."""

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
            f"{'tiles/s':>30}",
            *(f"{stage:20}{rate:10,.0f}" for stage, rate in self.stages.items()),
        ]
        for library, peer in self.peers.items():
            if peer.tiles_per_second:
                ratio = self.stages["tiles"] / peer.tiles_per_second
                lines.append(f"{library:20}{peer.tiles_per_second:10,.0f}   tilestream is {ratio:.1f}x ({peer.how})")
            else:
                lines.append(f"{library:20}{'-':>10}   {peer.how}")
        lines.append(f"bottleneck: {self.bottleneck} (of the stream alone: {self.stream_bottleneck})")
        return "\n".join([*lines, *(f"left out {failure}" for failure in self.failures)])


def run(config: BenchConfig) -> BenchResult:
    model = EncoderSettings(config.encoder, config.weights, **asdict(config.part(EncoderOptions)))
    tiles = resolve_tile_settings(config.part(TileSettings), config.given, model=model)
    device = resolve_device(config.device)
    spinner = plain_console(quiet=False).status("loading the encoder", refresh_per_second=2)
    with spinner, tempfile.TemporaryDirectory() as folder:
        encoder = Encoder(model, device, pretrained=model.weights is not None)
        slides = config.slides
        if slides is None:
            spinner.update("generating a slide")
            slides = write_large_slide(Path(folder) / "generated.svs", GENERATED_SIDE)
        spinner.update("planning")
        load = Workload(TileStream(slides, device=device, **asdict(tiles)))
        stages, peer_results = {}, {}
        for stage, work in (stream_stages(load) | encoder_stages(load, encoder, config.batch_size)).items():
            spinner.update(stage)
            stages[stage] = tiles_per_second(work, config.seconds, first=16)
        for library in ("OpenSlide", "cuCIM"):
            spinner.update(library)
            peer_results[library] = fastest_peer(library, load, config.seconds)
    planning = load.plan_seconds * len(load.plans) / load.tiles
    bottleneck, stream_bottleneck = find_bottlenecks(stages, planning, with_stain=tiles.stain != "none")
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
        bottleneck=bottleneck,
        stream_bottleneck=stream_bottleneck,
    )


def stream_stages(load: Workload) -> dict[str, Callable[[int], int]]:
    return ({"read": load.read} if load.is_indexed else {}) | {
        "decode": load.decode,
        "tiles": partial(load.stream, stain=False),
        "tiles + vahadane": partial(load.stream, stain=True),
    }


def encoder_stages(load: Workload, encoder: Encoder, batch_size: int | None = None) -> dict[str, Callable[[int], int]]:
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
    if any(isinstance(plan.slide.path, Url) for plan in load.plans):
        return PeerResult(None, "it does not read URLs")
    best = PeerResult(None, "")
    for peer in peers(load.config.device.is_cuda):
        if peer.library != library:
            continue
        try:
            rate = _time_peer(peer, load, seconds)
        except Exception as error:  # The library is not installed, or cannot read these slides.
            best.how = best.how or one_line(error)
            continue
        if rate > (best.tiles_per_second or 0):
            best = PeerResult(rate, str(peer))
    return best


def _time_peer(peer: Peer, load: Workload, seconds: float) -> float:
    with PeerPool(peer, load.config.size) as pool:
        # The warm-up is large enough to start every process.
        return tiles_per_second(lambda tiles: pool.read(load.portions(tiles)), seconds, first=128 * core_count())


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
