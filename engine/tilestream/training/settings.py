from dataclasses import dataclass
from typing import Literal

from ..core.settings import check_choices, option, require

Precision = Literal["auto", "float32", "float16", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """How training runs. A resumed job may change any of it."""

    device: str = option("auto", "auto, cpu, cuda or cuda:N. Under torchrun each rank takes its own GPU.")
    precision: Precision = option("auto", "auto is bfloat16 on a GPU, float16 on older ones, and float32 on the CPU.")
    compile: bool = option(False, "Compile the model first: minutes to start, and faster steps.")
    no_cuda_graph: bool = option(False, "Launch each step's kernels one by one.")
    checkpoint_minutes: float = option(15.0, "Minutes between checkpoints.")

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "checkpoint_minutes", self.checkpoint_minutes >= 0, "0 or more")
