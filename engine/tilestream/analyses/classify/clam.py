"""CLAM (Lu et al. 2021), and its weights in the layout of CLAM's own checkpoints.

The model pools a slide's tiles by attention, and also learns to tell the most attended tiles from the least attended.
"""

import math
import pickle
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from ...core.arrays import Indices
from ...core.errors import InputError, one_line
from ...core.tensor_files import Tensors, read_tensors
from ..common.attention import StackedLinear
from ..common.mil.folds import Sampler
from ..common.mil.network import AttentionMil
from .settings import ClamSettings

_HARD_HINGE_FROM = math.log(1000)
_ATTENTION = "attention_net.3.attention_"


class Clam(AttentionMil):
    """The classification head. Its outputs are the classes' logits."""

    settings: ClamSettings

    def __init__(self, width: int, classes: int, settings: ClamSettings, members: int = 1) -> None:
        super().__init__(width, classes, settings, members, branches=classes if settings.clam == "mb" else 1)
        self.classes = classes
        self.instance_heads = StackedLinear(settings.hidden, 2 * classes, members, parts=classes)

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none").mean()

    def predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.double().softmax(dim=1)

    def forward(self, bags: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        """Training adds the instance loss. Both losses are sums over the bags."""
        tiles = self._project(bags)
        pooled, scores = self.attention(tiles, mask)
        loss = functional.cross_entropy(self._outputs(pooled), labels, reduction="sum")
        if (weight := self.settings.bag_weight) < 1:
            loss = weight * loss + (1 - weight) * self._instance_loss(tiles, scores.detach(), mask, labels)
        return {"loss": loss}

    def _instance_loss(
        self, tiles: torch.Tensor, scores: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        k, device = min(self.settings.instances, mask.shape[1]), tiles.device
        lowest_first = (-scores).masked_fill(~mask[:, None], -math.inf)
        indices = torch.stack([scores, lowest_first], dim=2).topk(k).indices
        instances = tiles.gather(1, indices.flatten(1)[..., None].expand(-1, -1, tiles.shape[2]))
        logits = self.instance_heads(instances).float().view(*indices.shape, self.classes, 2)
        # [B, top or bottom, k, class]: the positive logit minus the negative one, for the tiles of each class's branch.
        margins = (logits[..., 1] - logits[..., 0]).expand(-1, self.classes, -1, -1, -1).diagonal(dim1=1, dim2=4)

        # In a small bag the top and bottom sets shrink, so that no tile is in both.
        counts = (mask.sum(dim=1) // 2).clamp(max=k)[:, None, None]
        weights = (torch.arange(k, device=device)[:, None] < counts) / counts.clamp(min=1)
        is_true_class = (torch.arange(self.classes, device=device) == labels[:, None])[:, None]
        loss_as_negative = self._margin_loss(margins)
        in_class_loss = (self._margin_loss(-margins[:, 0]) + loss_as_negative[:, 1]) / 2
        if self.settings.subtyping or self.classes > 2:
            return (weights * in_class_loss.where(is_true_class, loss_as_negative[:, 0])).sum() / self.classes
        return (weights * in_class_loss * is_true_class).sum()

    def _margin_loss(self, margin: torch.Tensor) -> torch.Tensor:
        """`margin` is the wrong class's logit minus the right one's."""
        if self.settings.instance_loss == "ce":
            return functional.softplus(margin)
        return torch.where(margin.abs() < _HARD_HINGE_FROM, functional.softplus(1 + margin), (1 + margin).relu())


def balanced_sampler(labels: Indices) -> Sampler:
    """Draws the classes equally often."""

    def draw(train: Indices, rng: np.random.Generator) -> Indices:
        weights = 1 / np.bincount(labels[train])[labels[train]]
        return rng.choice(train, len(train), p=weights / weights.sum())

    return draw


def read_model(path: Path) -> Clam:
    """Reads a model that `classify` stored, or one of CLAM's own checkpoints."""
    try:
        stored = read_tensors(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return from_clam_layout(stored)
    except InputError:
        raise
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, AttributeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)[:80]
        raise InputError(f"{path} is not a gated CLAM-SB or CLAM-MB ({cause}); give an s_N_checkpoint.pt") from error


def to_clam_layout(model: Clam) -> Tensors:
    """One model's weights with the names and shapes that CLAM uses. The first layer absorbs the standardisation."""
    state, weights = model.state_dict(), {}
    state["project.weight"] = state["project.weight"] * model.scale.mT
    state["project.bias"] = state["project.bias"] - model.centre @ state["project.weight"]
    for layer, names in _clam_layers(model).items():
        for kind, whole in (("weight", state[f"{layer}.weight"][0].T), ("bias", state[f"{layer}.bias"][0, 0])):
            for name, part in zip(names, whole.chunk(len(names)), strict=True):
                weights[f"{name}.{kind}"] = part.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return weights


def from_clam_layout(stored: Tensors) -> Clam:
    """Returns the model in evaluation mode. The weights of any other model raise `KeyError` or `RuntimeError`."""
    # Old files have DataParallel's prefixes and the SVM loss's buffer. Without dropout, the attention is layer 2.
    weights = {
        name.replace(".module", "").removeprefix("module.").replace("attention_net.2.", "attention_net.3."): value
        for name, value in stored.items()
        if not name.startswith("instance_loss_fn")
    }
    hidden, width = weights["attention_net.0.weight"].shape
    branches, attention_hidden = weights[f"{_ATTENTION}c.weight"].shape
    settings = ClamSettings(clam="mb" if branches > 1 else "sb", hidden=hidden, attention_hidden=attention_hidden)
    model = Clam(width, branches if branches > 1 else len(weights["classifiers.bias"]), settings)
    state = model.state_dict()
    for layer, names in _clam_layers(model).items():
        state[f"{layer}.weight"] = torch.cat([weights.pop(f"{name}.weight") for name in names]).T[None]
        state[f"{layer}.bias"] = torch.cat([weights.pop(f"{name}.bias") for name in names])[None, None]
    if weights:
        raise RuntimeError(f"it also has {min(weights)}")
    model.load_state_dict(state)
    return model.eval()


def _clam_layers(model: Clam) -> dict[str, list[str]]:
    """For each of our layers, the layers of CLAM whose outputs it concatenates."""
    classes = range(model.classes)
    return {
        "project": ["attention_net.0"],
        "attention.content": [f"{_ATTENTION}a.0"],
        "attention.gate": [f"{_ATTENTION}b.0"],
        "attention.score": [f"{_ATTENTION}c"],
        "head": [f"classifiers.{each}" for each in classes] if model.branches > 1 else ["classifiers"],
        "instance_heads": [f"instance_classifiers.{each}" for each in classes],
    }
