"""One model's weights under the names and in the shapes of CLAM's own checkpoints."""

import torch

from .clam import Clam
from .settings import ClamSettings

Weights = dict[str, torch.Tensor]

_ATTENTION = "attention_net.3.attention_"


def to_clam_layout(model: Clam) -> Weights:
    """Any standardising becomes part of the first layer."""
    own, weights = model.state_dict(), {}
    own["project.weight"] = own["project.weight"] * model.scale.mT
    own["project.bias"] = own["project.bias"] - model.centre @ own["project.weight"]
    for layer, names in _names(model).items():
        for kind, whole in (("weight", own[f"{layer}.weight"][0].T), ("bias", own[f"{layer}.bias"][0, 0])):
            for name, part in zip(names, whole.chunk(len(names)), strict=True):
                weights[f"{name}.{kind}"] = part.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return weights


def from_clam_layout(stored: Weights) -> Clam:
    """In evaluation mode. Raises `KeyError` or `RuntimeError` for any other model."""
    # Old files have the marks of DataParallel and of the SVM loss, and without dropout the attention is layer 2.
    weights = {
        name.replace(".module", "").removeprefix("module.").replace("attention_net.2.", "attention_net.3."): value
        for name, value in stored.items()
        if not name.startswith("instance_loss_fn")
    }
    hidden, width = weights["attention_net.0.weight"].shape
    branches, attention_hidden = weights[f"{_ATTENTION}c.weight"].shape
    settings = ClamSettings(clam="mb" if branches > 1 else "sb", hidden=hidden, attention_hidden=attention_hidden)
    model, own = Clam(width, branches if branches > 1 else len(weights["classifiers.bias"]), settings), {}
    for layer, names in _names(model).items():
        own[f"{layer}.weight"] = torch.cat([weights.pop(f"{name}.weight") for name in names]).T[None]
        own[f"{layer}.bias"] = torch.cat([weights.pop(f"{name}.bias") for name in names])[None, None]
    if weights:
        raise RuntimeError(f"it also has {min(weights)}")
    model.load_state_dict(model.state_dict() | own)
    return model.eval()


def _names(model: Clam) -> dict[str, list[str]]:
    """CLAM's layers, whose outputs lie side by side in each of ours."""
    classes = range(model.classes)
    return {
        "project": ["attention_net.0"],
        "attention.content": [f"{_ATTENTION}a.0"],
        "attention.gate": [f"{_ATTENTION}b.0"],
        "attention.score": [f"{_ATTENTION}c"],
        "classifier": [f"classifiers.{each}" for each in classes] if model.branches > 1 else ["classifiers"],
        "instance_heads": [f"instance_classifiers.{each}" for each in classes],
    }
