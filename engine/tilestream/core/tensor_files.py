"""Checkpoint files: safetensors with versioned metadata inside, so that one rename replaces both."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from .atomic_writes import replace_file
from .errors import InputError, one_line

FORMAT = 1

Tensors = dict[str, torch.Tensor]

_REMEDIES = {
    "pretrain": "give other weights as --weights, or its folder",
    "translate": "choose another --out",
    "filter": "fit it again",
}


def write_tensors(path: Path, tensors: Tensors, facts: dict[str, Any]) -> None:
    replace_file(path, save(tensors, {"format": "pt", "tilestream": json.dumps({"format": FORMAT} | facts)}))


def read_facts(path: Path, kind: str, command: str = "pretrain") -> Any:
    with _reading(path), safe_open(path, "pt") as file:
        facts = json.loads((file.metadata() or {}).get("tilestream", "{}"))
    if facts.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has checkpoint format {facts['format']}, not {FORMAT}; upgrade tilestream")
    if kind not in facts:
        raise InputError(f"{path} is not the {kind} of a `{command}` job; {_REMEDIES[command]}")
    return facts[kind]


def read_tensors(path: Path) -> Tensors:
    with _reading(path):
        return load_file(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the checkpoint {path} ({one_line(error)}); copy it again") from error
