"""CLAM (Lu et al. 2021), and its weights in the layout of CLAM's own checkpoints.

The model pools a slide's tiles by attention, and also learns to tell the most attended tiles from the least attended.
"""

import math
import pickle
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from ...core.devices import Device
from ...core.errors import InputError, one_line
from ...core.tensor_files import Tensors, read_tensors
from ..common.attention import GatedAttention, StackedLinear, dropout
from .settings import ClamSettings

_TILES_AT_ONCE_ON_CPU, _TILES_AT_ONCE_ON_GPU = 1024, 32_768
_HARD_HINGE_FROM = math.log(1000)
_ATTENTION = "attention_net.3.attention_"


class Clam(nn.Module):
    """One model, or a stack of `members` models that each take one bag. Every weight's first axis is the member."""

    def __init__(self, width: int, classes: int, settings: ClamSettings, members: int = 1) -> None:
        super().__init__()
        self.width, self.classes, self.settings = width, classes, settings
        self.branches = classes if settings.clam == "mb" else 1
        hidden = settings.hidden
        self.project = StackedLinear(width, hidden, members)
        self.attention = GatedAttention(hidden, settings.attention_hidden, self.branches, settings.dropout, members)
        self.classifier = StackedLinear(hidden, classes, members, parts=self.branches)
        self.instance_heads = StackedLinear(hidden, 2 * classes, members, parts=classes)
        self.centre = nn.Buffer(torch.zeros(members, 1, width))
        self.scale = nn.Buffer(torch.ones(members, 1, width))

    def forward(self, bags: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        """The loss of bags [B, N, width] with `mask` [B, N]. It is a sum, so that members' gradients stay separate."""
        tiles = self._project(bags)
        pooled, scores = self.attention(tiles, mask)
        loss = functional.cross_entropy(self._logits(pooled), labels, reduction="sum")
        if (weight := self.settings.bag_weight) < 1:
            loss = weight * loss + (1 - weight) * self._instance_loss(tiles, scores.detach(), mask, labels)
        return {"loss": loss}

    @torch.no_grad()
    def predict(self, bags: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns logits [B, classes] and raw attention [B, branches, N]. Large bags are processed in chunks."""
        step = Device.of(bags.device).choose(gpu=_TILES_AT_ONCE_ON_GPU, cpu=_TILES_AT_ONCE_ON_CPU)
        chunks = []
        for start in range(0, bags.shape[1], step):
            span = slice(start, start + step)
            chunks.append(self.attention(self._project(bags[:, span]), None if mask is None else mask[:, span]))
        pooled, scores = zip(*chunks, strict=True)
        weights = torch.stack([each.logsumexp(dim=-1, keepdim=True) for each in scores]).softmax(dim=0)
        # A chunk that holds only padding has a weight of 0, and its mean is NaN.
        combined = (weights * torch.stack(pooled)).where(weights != 0, 0).sum(dim=0)
        return self._logits(combined), torch.cat(scores, dim=-1)

    def _project(self, bags: torch.Tensor) -> torch.Tensor:
        kind = bags.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        # This reads the bags once, and rounds the features only after they are standardised.
        standard = torch.addcmul(-self.centre * self.scale, bags, self.scale, out=torch.empty_like(bags, dtype=dtype))
        return dropout(self.project(standard).relu(), self.settings.dropout, self.training)

    def _logits(self, pooled: torch.Tensor) -> torch.Tensor:
        """Each class reads its own attention branch, or the only one."""
        return self.classifier(pooled).float().expand(-1, self.classes, -1).diagonal(dim1=1, dim2=2)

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
        "classifier": [f"classifiers.{each}" for each in classes] if model.branches > 1 else ["classifiers"],
        "instance_heads": [f"instance_classifiers.{each}" for each in classes],
    }
