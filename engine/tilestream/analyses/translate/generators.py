"""A result's two trained generators."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from ...core.arrays import Pixels
from ...core.tensor_files import read_facts, read_tensors
from ...training.backbones import channels_last
from ...training.stepper import strip_prefix
from .cyclegan import LOSSES, Design, Generator
from .draws import to_network
from .tiles import resized

FILE, GENERATORS = "generators.safetensors", "generators"

_PIXELS_AT_ONCE = 1 << 19


class Generators:
    def __init__(self, path: Path, device: torch.device) -> None:
        self._task, self._device, tensors = read_facts(path, GENERATORS, "translate"), device, read_tensors(path)
        self._networks = nn.ModuleList(Generator(Design(**self._task["design"])) for _ in range(2))
        self._networks.load_state_dict(strip_prefix(tensors, "generators."))
        channels_last(self._networks.to(device))
        self._history = tensors["history"].numpy()

    @torch.inference_mode()
    def translate(self, images: Pixels, label: str) -> tuple[Pixels, Pixels]:
        """Tiles of one class, before and after. Both have been to the scale of training and back."""
        network, side = self._networks[self._task["classes"].index(label)], self._task["side"]
        seen = resized(images, side)
        made = [
            ((network(to_network(part.to(self._device))) + 1) * 127.5).round().byte().movedim(1, -1).cpu()
            for part in torch.from_numpy(seen).split(max(1, _PIXELS_AT_ONCE // side**2))
        ]
        return resized(seen, images.shape[1]), resized(torch.cat(made).numpy(), images.shape[1])

    def losses(self) -> pd.DataFrame:
        """Means over the steps up to each `step`."""
        rows = self._history[self._history[:, 0] > 0]
        table = pd.DataFrame(rows[:, 1:] / rows[:, :1], columns=LOSSES).astype(float).round(5)
        table.insert(0, "step", np.cumsum(rows[:, 0].astype(int)))
        return table
