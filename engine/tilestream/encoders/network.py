"""A model as its source gives it, and the pooling that turns it into one row a tile."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..core.errors import InputError
from .preprocessing import Preprocessing
from .settings import EncoderSettings, Pooling

Reading = Callable[[Any, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Network:
    name: str
    model: nn.Module
    preprocessing: Preprocessing
    prefix_tokens: int = 0
    """The class token and the registers, which come before the patch tokens. 0 without a class token."""
    tokens: Reading = lambda model, x: model.forward_features(x)
    pooled: Reading = lambda model, x: model(x)
    """The model's own pooling."""
    pooling: Pooling = "auto"
    half: str = "float16"
    """Its `auto` precision on a GPU."""
    stored_in: tuple[str, ...] = ()
    """The half precisions that are known to be safe for all of it. For the others autocast chooses, step by step."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What a run records of its origin."""

    def choose_pooling(self, settings: EncoderSettings) -> Pooling:
        if self.prefix_tokens:
            choices = settings.pooling, settings.token_pooling
            return next((choice for choice in choices if choice != "auto"), self.pooling)
        if "cls" in settings.pooling:
            raise InputError(f"{self.name} has no class token; leave out --pooling")
        return "auto"


class Pooled(nn.Module):
    def __init__(self, network: Network, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling, self.prefix_tokens = network.model, pooling, network.prefix_tokens
        self.run = network.pooled if pooling == "auto" else network.tokens

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = self.run(self.model, x)
        if self.pooling == "auto":
            return output
        parts = self.pooling.split("+")
        return torch.cat([output[:, 0] if p == "cls" else output[:, self.prefix_tokens :].mean(1) for p in parts], 1)
