"""The `demo` job and its options."""

from dataclasses import KW_ONLY, dataclass

from ..core.jobs import JobConfig, JobResult, job
from ..core.settings import StrPath, argument, option, override_default
from ..embedding.settings import ComputeSettings
from ..encoders.settings import EncoderOptions, EncoderSettings


@dataclass(frozen=True)
class DemoConfig(JobConfig, EncoderOptions, ComputeSettings):
    folder: StrPath = argument("The folder for the cohort and the results.", "tilestream-demo")
    _: KW_ONLY
    encoder: str | None = option(None, "An encoder, as for `embed`. By default, a small one that needs no download.")
    weights: StrPath | None = override_default(EncoderSettings, "weights", None)


@job(DemoConfig)
def demo(config: DemoConfig) -> JobResult:
    """Generate a synthetic cohort, and run a study on it. Without --encoder, nothing is downloaded."""
    from .job import run_demo

    return run_demo(config.folder, {name: getattr(config, name) for name in config.given - {"folder"}})
