"""The network that projects a bag's tiles and pools them by attention. Each analysis adds its head as a subclass."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch
from torch import nn

from ....core.devices import Device
from ....core.tensor_files import read_facts, read_tensors, write_tensors
from ..attention import GatedAttention, StackedLinear, dropout
from .settings import NetworkSettings

_TILES_AT_ONCE_ON_CPU, _TILES_AT_ONCE_ON_GPU = 1024, 32_768


class AttentionMil(nn.Module, ABC):
    """One model, or a stack of `members` models that each take one bag. Every weight's first axis is the member.

    The constructor of a subclass takes the same first four arguments.
    """

    def __init__(
        self, width: int, outputs: int, settings: NetworkSettings, members: int = 1, branches: int = 1
    ) -> None:
        super().__init__()
        self.width, self.outputs, self.settings, self.branches = width, outputs, settings, branches
        hidden = settings.hidden
        self.project = StackedLinear(width, hidden, members)
        self.attention = GatedAttention(hidden, settings.attention_hidden, branches, settings.dropout, members)
        self.head = StackedLinear(hidden, outputs, members, parts=branches)
        self.centre = nn.Buffer(torch.zeros(members, 1, width))
        self.scale = nn.Buffer(torch.ones(members, 1, width))

    @abstractmethod
    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean loss of `outputs` [B, outputs]."""

    @abstractmethod
    def predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        """Turns `outputs` into what users read, such as probabilities, as float64 [B, columns]."""

    def forward(self, bags: torch.Tensor, mask: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """The loss of bags [B, N, width] with `mask` [B, N]. It is the sum of the members' losses."""
        pooled, _ = self.attention(self._project(bags), mask)
        return {"loss": len(self.centre) * self.loss(self._outputs(pooled), targets)}

    @torch.no_grad()
    def predict(self, bags: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns outputs [B, outputs] and raw attention [B, branches, N]. Large bags are processed in chunks."""
        step = Device.of(bags.device).choose(gpu=_TILES_AT_ONCE_ON_GPU, cpu=_TILES_AT_ONCE_ON_CPU)
        chunks = []
        for start in range(0, bags.shape[1], step):
            span = slice(start, start + step)
            chunks.append(self.attention(self._project(bags[:, span]), None if mask is None else mask[:, span]))
        pooled, scores = zip(*chunks, strict=True)
        weights = torch.stack([each.logsumexp(dim=-1, keepdim=True) for each in scores]).softmax(dim=0)
        # A chunk that holds only padding has a weight of 0, and its mean is NaN.
        combined = (weights * torch.stack(pooled)).where(weights != 0, 0).sum(dim=0)
        return self._outputs(combined), torch.cat(scores, dim=-1)

    def predict_bag(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns one bag's `predictions`, and its raw attention [N] in the branch of the largest output."""
        outputs, scores = self.predict(features[None])
        return self.predictions(outputs)[0], scores[0, outputs[0].argmax() % self.branches]

    def stacked(self, members: int) -> Self:
        """A new stack of models with this one's shape."""
        return type(self)(self.width, self.outputs, self.settings, members)

    def start_from(self, outputs: torch.Tensor) -> None:
        """Makes the model give these outputs for every bag, so that training need not first undo random outputs."""
        self.head.load_state_dict({"weight": torch.zeros_like(self.head.weight), "bias": outputs[None, None]})

    def save(self, path: Path) -> None:
        network = {"width": self.width, "outputs": self.outputs, "settings": asdict(self.settings)}
        write_tensors(path, {name: value.cpu() for name, value in self.state_dict().items()}, {"network": network})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Returns the model on the CPU, in evaluation mode."""
        network = read_facts(path, "network")
        model = cls(network["width"], network["outputs"], NetworkSettings(**network["settings"]))
        model.load_state_dict(read_tensors(path))
        return model.eval()

    def _project(self, bags: torch.Tensor) -> torch.Tensor:
        kind = bags.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        # This reads the bags once, and rounds the features only after they are standardised.
        standard = torch.addcmul(-self.centre * self.scale, bags, self.scale, out=torch.empty_like(bags, dtype=dtype))
        return dropout(self.project(standard).relu(), self.settings.dropout, self.training)

    def _outputs(self, pooled: torch.Tensor) -> torch.Tensor:
        """Each output reads its own attention branch, or the only one."""
        return self.head(pooled).float().expand(-1, self.outputs, -1).diagonal(dim1=1, dim2=2)
