"""The jobs that examine the installation and slides."""

from dataclasses import asdict, dataclass
from typing import Any

from ..core.jobs import job
from ..embedding.presets import resolve_tile_settings
from ..embedding.settings import ComputeSettings
from ..encoders.settings import EncoderOptions, EncoderSettings
from ..tiling.settings import TileSettings
from .settings import BenchConfig, DoctorConfig, InspectConfig


@dataclass(frozen=True)
class Diagnosis:
    data: Any
    """What the command prints with --json."""
    text: str
    failure: str

    def summary(self) -> str:
        return self.text


@job(DoctorConfig)
def doctor(config: DoctorConfig) -> Diagnosis:
    """Check the installation, and decode a slide on every device."""
    from .doctor import examine

    findings = list(examine())
    text = "\n".join(f"{each.verdict:7}{each.name:14}{each.detail}" for each in findings)
    broken = ", ".join(each.name for each in findings if each.verdict == "broken")
    return Diagnosis([asdict(each) for each in findings], text, broken and f"these checks failed: {broken}")


@job(InspectConfig)
def inspect(config: InspectConfig) -> Diagnosis:
    """Show each slide's format, pixel size, levels and decoder."""
    from ..cohorts.slide_list import list_slides
    from .inspect import inspect_slide, slide_lines

    found = [inspect_slide(source) for source in list_slides(config.slides)]
    failed = sum(bool(facts["error"]) for facts in found)
    return Diagnosis(found, "\n".join(map(slide_lines, found)), f"{failed} slides cannot be read" if failed else "")


@job(BenchConfig)
def bench(config: BenchConfig) -> Diagnosis:
    """Time each stage beside OpenSlide and cuCIM, and name the bottleneck."""
    from ..runs.progress import plain_console
    from .bench.bench import bench, bench_lines

    model = EncoderSettings(config.encoder, config.weights, **asdict(config.part(EncoderOptions)))
    tiles = resolve_tile_settings(config.part(TileSettings), config.given, model=model)
    with plain_console(quiet=False).status("starting", refresh_per_second=2) as status:
        results = bench(config.slides, tiles, model, config.part(ComputeSettings), config.seconds, status.update)
    return Diagnosis(asdict(results), bench_lines(results), "; ".join(results.failures))
