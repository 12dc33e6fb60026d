"""Times each stage and each peer, and names the bottleneck."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch

from ...cohorts.slide_list import Slides
from ...core.devices import resolve_device
from ...core.errors import InputError, one_line
from ...core.threads import core_count
from ...demo.slides import write_large_slide
from ...embedding.settings import ComputeSettings
from ...embedding.stream_config import adapt_to_encoder
from ...encoders.encoder import Encoder
from ...encoders.settings import EncoderSettings
from ...storage.urls import Url
from ...stream.tile_stream import TileStream
from ...tiling.settings import TileSettings
from .peers import Peer, PeerPool, peers
from .timing import tiles_per_second
from .workload import Workload

GENERATED_SIDE = 46_000


@dataclass
class PeerResult:
    tiles_per_second: float | None
    how: str
    """Its fastest setting, or why it could not run."""


@dataclass
class Results:
    device: str
    cores: int
    slides: int
    tiles: int
    decoders: list[str]
    failures: list[str]
    plan_seconds: float
    """Tissue mask and stain fit, for one slide."""
    stages: dict[str, float] = field(default_factory=dict)
    """Tiles/s."""
    peers: dict[str, PeerResult] = field(default_factory=dict)
    bottleneck: str = ""
    """Of embedding."""
    stream_bottleneck: str = ""


def bench(
    slides: Slides | None,
    tiles: TileSettings,
    model: EncoderSettings,
    compute: ComputeSettings,
    seconds: float,
    announce: Callable[[str], object] = lambda _: None,
) -> Results:
    if not seconds > 0:
        raise InputError(f"--seconds must be above 0, not {seconds:g}")
    device = resolve_device(compute.device)
    encoder = Encoder(model, device, pretrained=model.weights is not None)
    with tempfile.TemporaryDirectory() as folder:
        if not slides:
            announce("generating a slide")
            slides = write_large_slide(Path(folder) / "generated.svs", GENERATED_SIDE)
        announce("planning")
        stream = TileStream(slides, device=device, **asdict(tiles))
        load = Workload(stream)
        name = torch.cuda.get_device_name(device.memory) if device.is_cuda else "cpu"
        results = Results(
            name, core_count(), len(load.plans), load.tiles, load.decoders, load.failures, load.plan_seconds
        )
        stages = stream_stages(load) | encoder_stages(load, encoder, compute.batch_size)
        for stage, work in stages.items():
            announce(stage)
            results.stages[stage] = tiles_per_second(work, seconds, first=16)
        for library in ("OpenSlide", "cuCIM"):
            announce(library)
            results.peers[library] = fastest_peer(library, load, seconds)
    _name_bottlenecks(results, with_stain=tiles.stain != "none")
    return results


def stream_stages(load: Workload) -> dict[str, Callable[[int], int]]:
    return ({"read": load.read} if load.is_indexed else {}) | {
        "decode": load.decode,
        "tiles": partial(load.stream, stain=False),
        "tiles + vahadane": partial(load.stream, stain=True),
    }


def encoder_stages(load: Workload, encoder: Encoder, batch_size: int | None = None) -> dict[str, Callable[[int], int]]:
    config = adapt_to_encoder(load.given_recipe, encoder)
    batch_size = batch_size or encoder.batch_size(config.settings.size)
    resident = torch.randint(
        256, (batch_size, config.size, config.size, 3), dtype=torch.uint8, device=encoder.device.memory
    )

    def encode(batches: Iterable[torch.Tensor]) -> int:
        features = [encoder(images, batch_size)[:, 0].clone() for images in batches]
        return len(torch.cat(features).cpu()) if features else 0

    def embed(tiles: int) -> int:
        batches = load.batches(tiles, config.settings.stain != "none", batch_size, config)
        return encode(batch.images for batch in batches)

    return {"encoder alone": lambda tiles: encode([resident] * -(-tiles // batch_size)), "embed": embed}


def fastest_peer(library: str, load: Workload, seconds: float) -> PeerResult:
    if any(isinstance(plan.slide.path, Url) for plan in load.plans):
        return PeerResult(None, "it does not read URLs")
    best = PeerResult(None, "")
    for peer in peers(load.config.device.is_cuda):
        if peer.library != library:
            continue
        try:
            rate = _time_peer(peer, load, seconds)
        except Exception as error:  # not installed, or it cannot read these slides
            best.how = best.how or one_line(error)
            continue
        if rate > (best.tiles_per_second or 0):
            best = PeerResult(rate, str(peer))
    return best


def _time_peer(peer: Peer, load: Workload, seconds: float) -> float:
    with PeerPool(peer, load.config.size) as pool:
        # Enough to start every process before the clock does.
        return tiles_per_second(lambda tiles: pool.read(load.portions(tiles)), seconds, first=128 * core_count())


def _name_bottlenecks(results: Results, with_stain: bool) -> None:
    """Each stream stage includes the one before, so its own time is the difference."""
    own, before = {"tissue mask and stain fit": results.plan_seconds * results.slides / results.tiles}, 0.0
    names = {"read": "read", "decode": "decode", "tiles": "cut and filter"} | (
        {"tiles + vahadane": "vahadane"} if with_stain else {}
    )
    for stage, name in names.items():
        if results.stages.get(stage):
            own[name], before = 1 / results.stages[stage] - before, 1 / results.stages[stage]
    results.stream_bottleneck = max(own, key=own.__getitem__)
    is_encoder = 1 / results.stages["encoder alone"] > max(before, *own.values())
    results.bottleneck = "encoder" if is_encoder else results.stream_bottleneck


def bench_lines(results: Results) -> str:
    lines = [
        f"{results.device}, {results.cores} cores; decoder: {', '.join(results.decoders)}",
        f"slides: {results.slides}, with {results.tiles:,} tiles",
        f"tissue mask and stain fit: {results.plan_seconds:.2f} s a slide",
        f"{'tiles/s':>30}",
        *(f"{stage:20}{rate:10,.0f}" for stage, rate in results.stages.items()),
    ]
    for library, peer in results.peers.items():
        if peer.tiles_per_second:
            ratio = results.stages["tiles"] / peer.tiles_per_second
            lines.append(f"{library:20}{peer.tiles_per_second:10,.0f}   tilestream is {ratio:.1f}x ({peer.how})")
        else:
            lines.append(f"{library:20}{'-':>10}   {peer.how}")
    lines.append(f"bottleneck: {results.bottleneck} (of the stream alone: {results.stream_bottleneck})")
    return "\n".join([*lines, *(f"left out {failure}" for failure in results.failures)])
