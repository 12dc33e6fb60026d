from dataclasses import dataclass
from pathlib import Path

from ...options import option, require
from ...tiling.settings import MAX_SIZE


@dataclass(frozen=True, kw_only=True)
class NeuralSettings:
    """DeepSurv and NN-Surv."""

    baseline_arch: str = option("inception_v4", "The timm model of the baselines that learn from tiles.")
    baseline_pretrained: bool = option(False, "Start it from timm's weights, and not from scratch.")
    baseline_weights: Path | None = option(None, "Start it from this weights file.")
    baseline_size: int | None = option(None, "Resize its tiles to so many pixels a side. By default the run's.")
    baseline_tiles: int = option(32, "Tiles that it draws from each slide in an epoch.")
    baseline_bag: int = option(512, "Tiles that the attention baselines draw from a patient for each step.")
    baseline_batch: int = option(64, "Tiles a step, or patients for the attention baselines.")
    baseline_epochs: int = option(30, "Epochs of each neural baseline, at most.")
    baseline_patience: int = option(5, "Stop after so many epochs without a lower validation loss.")
    baseline_learning_rate: float | None = option(None, "Adam's rate: 0.001, or 0.0001 from pretrained weights.")

    def __post_init__(self) -> None:
        for name in ("baseline_tiles", "baseline_bag", "baseline_epochs", "baseline_patience"):
            require(self, name, getattr(self, name) >= 1, "1 or more")
        require(self, "baseline_batch", self.baseline_batch >= 2, "2 or more")
        size, rate = self.baseline_size, self.baseline_learning_rate
        require(self, "baseline_size", size is None or 8 <= size <= MAX_SIZE, f"from 8 to {MAX_SIZE}")
        require(self, "baseline_learning_rate", rate is None or 0 < rate <= 1, "above 0, and 1 at most")

    @property
    def is_pretrained(self) -> bool:
        """A timm name with a tag, such as resnet18.a1_in1k, asks for those weights."""
        return bool(self.baseline_pretrained or self.baseline_weights) or "." in self.baseline_arch
