"""The settings of the training loop."""

from dataclasses import dataclass
from typing import Literal

from ..core.settings import check_choices, option, require

Precision = Literal["auto", "float32", "float16", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """How training runs. All of these may change when a job resumes."""

    device: str = option("auto", "auto, cpu, cuda or cuda:N. Under torchrun, each rank uses its own GPU.")
    precision: Precision = option(
        "auto", "auto means bfloat16 on a GPU, float16 on an older one, and float32 on the CPU."
    )
    compile: bool = option(False, "Compile the model first. This takes minutes, and makes the steps faster.")
    no_cuda_graph: bool = option(False, "Launch each step's kernels one by one, instead of as a CUDA graph.")
    checkpoint_minutes: float = option(15.0, "Minutes between checkpoints.")

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "checkpoint_minutes", self.checkpoint_minutes >= 0, "0 or more")
