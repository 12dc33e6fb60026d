"""A GPU streaming engine for whole-slide pathology images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.errors import InputError as InputError, SlideError as SlideError
from .core.idle_threads import limit_spinning as _limit_spinning

if TYPE_CHECKING:
    from .analyses.common.api import split as split
    from .analyses.common.clustering.gaussian_mixture import GaussianMixture as GaussianMixture
    from .analyses.common.nuclei.measure import measure_nuclei as measure_nuclei
    from .analyses.common.nuclei.segment import segment_nuclei as segment_nuclei
    from .analyses.maps import tile_map as tile_map
    from .analyses.registry import *  # noqa: F403
    from .analyses.results import open_result as open_result
    from .cohorts.cohort import Cohort as Cohort, load_cohort as load_cohort
    from .cohorts.split_files import load_splits as load_splits
    from .cohorts.splits import Split as Split
    from .diagnostics.api import bench as bench, doctor as doctor, inspect as inspect
    from .embedding.api import embed as embed, tile as tile
    from .encoders.tile_encoder import load_encoder as load_encoder
    from .pretraining.api import pretrain as pretrain
    from .pretraining.evaluation.api import evaluate as evaluate
    from .reporting.api import report as report, view as view
    from .runs.api import export as export, import_features as import_features, select as select
    from .runs.run import Run as Run, open_run as open_run
    from .slides.slide import Slide as Slide, open_slide as open_slide
    from .stain.vahadane import Vahadane as Vahadane
    from .stream.batches import Batch as Batch
    from .stream.samplers import (
        Sampler as Sampler,
        TwoLevelSampler as TwoLevelSampler,
        UniformSampler as UniformSampler,
    )
    from .stream.settings import CacheSettings as CacheSettings
    from .stream.tile_stream import TileStream as TileStream
    from .stream.views import (
        View as View,
        Views as Views,
        moco_views as moco_views,
        multi_crop_views as multi_crop_views,
    )
    from .studies.api import study as study

    __version__: str

_limit_spinning()

# Each name is imported on first use, so that `tilestream --help` does not wait for PyTorch.
_MODULES = {
    "Batch": ".stream.batches",
    "CacheSettings": ".stream.settings",
    "Cohort": ".cohorts.cohort",
    "GaussianMixture": ".analyses.common.clustering.gaussian_mixture",
    "Run": ".runs.run",
    "Sampler": ".stream.samplers",
    "Slide": ".slides.slide",
    "Split": ".cohorts.splits",
    "TileStream": ".stream.tile_stream",
    "TwoLevelSampler": ".stream.samplers",
    "UniformSampler": ".stream.samplers",
    "Vahadane": ".stain.vahadane",
    "View": ".stream.views",
    "Views": ".stream.views",
    "bench": ".diagnostics.api",
    "doctor": ".diagnostics.api",
    "embed": ".embedding.api",
    "evaluate": ".pretraining.evaluation.api",
    "export": ".runs.api",
    "import_features": ".runs.api",
    "inspect": ".diagnostics.api",
    "load_cohort": ".cohorts.cohort",
    "load_encoder": ".encoders.tile_encoder",
    "load_splits": ".cohorts.split_files",
    "measure_nuclei": ".analyses.common.nuclei.measure",
    "moco_views": ".stream.views",
    "multi_crop_views": ".stream.views",
    "open_result": ".analyses.results",
    "open_run": ".runs.run",
    "open_slide": ".slides.slide",
    "pretrain": ".pretraining.api",
    "report": ".reporting.api",
    "segment_nuclei": ".analyses.common.nuclei.segment",
    "select": ".runs.api",
    "split": ".analyses.common.api",
    "study": ".studies.api",
    "tile": ".embedding.api",
    "tile_map": ".analyses.maps",
    "view": ".reporting.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "__all__":
        return ["InputError", "SlideError", *_MODULES, *_analyses()]
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    if name in _analyses():
        return getattr(import_module(".analyses.registry", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]


def _analyses() -> list[str]:
    return list(import_module(".analyses.registry", __name__).ANALYSES)
