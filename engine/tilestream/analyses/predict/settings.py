from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Union

from ...cohorts.settings import SLIDES_HELP, SlideInputs, TableLike
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, override_default, required_option
from ...embedding.settings import ComputeSettings, WorkerSettings
from ...encoders.settings import EncoderOptions, EncoderPrecision
from ...tiling.settings import Segmenter, TileSettings

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    """What `embed` needs and a model cannot store. Each is passed on under its own name."""

    encoder: Union[str, "Module", None] = option(None, "The model's encoder, if it came from a file or a folder.")
    weights: StrPath | None = option(None, "That encoder's weights, if they came from a file.")
    stain_target: StrPath | None = option(None, "The image to which the training slides were normalised, if any.")
    segmenter: Segmenter | None = option(None, "The FILE.py:FUNCTION that found the training slides' tissue, if any.")
    slide_mpp: float | None = override_default(TileSettings, "slide_mpp", None)
    upsample: bool = option(False, "Enlarge slides that are coarser than the model's tiles.")
    precision: EncoderPrecision = override_default(EncoderOptions, "precision", "auto")
    no_compile: bool = override_default(EncoderOptions, "no_compile", False)
    timeout: float = override_default(WorkerSettings, "timeout", WorkerSettings.timeout)
    redo: bool = option(False, "Embed the slides again, even if an earlier command has embedded them.")
    quiet: bool = option(False, "Print no progress.")


@dataclass(frozen=True)
class PredictConfig(JobConfig, EmbeddingSettings, ComputeSettings):
    slides: SlideInputs = argument(SLIDES_HELP)
    _: KW_ONLY
    model: StrPath = required_option("A result of classify, regress or survival, or a run that holds one.")
    out: StrPath = required_option("The folder to write the predictions to. Running the command again resumes it.")
    model_name: str | None = option(None, "For a survival result: clusters (the default), deepsurv-mil or nnsurv-mil.")
    annotations: StrPath | None = option(None, "The new slides' annotations, if the model was trained within some.")
    masks: StrPath | None = option(None, "The new slides' masks, if the model was trained within some.")
    keep: TableLike | None = option(None, "The filter's result for the new slides, if the model was trained with one.")
    no_maps: bool = option(False, "Do not draw heatmaps.")
    workers: int | None = option(None, "Worker processes for each device. The default is 1, or 0 for a single slide.")
