"""Reads weights without running pickled code, and requires that they fit the model exactly."""

import hashlib
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.errors import InputError, one_line
from ..core.tensor_files import Tensors
from ..training.stepper import strip_prefix

_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_DEEPEST_PREFIX = 4


def read_weights(path: Path) -> Tensors:
    """Read a weights file, or the one in a folder."""
    from timm.models import load_state_dict

    return load_state_dict(str(_file_in(path) if path.is_dir() else path), weights_only=True)


def select_weights(tensors: Tensors, fits: Callable[[Tensors], bool]) -> Tensors:
    """Find the model's weights in a training checkpoint, which may hold them under a prefix such as `backbone.`.

    If no set of keys fits, the checkpoint is returned unchanged, so that loading it reports what is missing.
    """
    if fits(tensors):
        return tensors
    flat = dict(flatten(tensors))
    paths = [key.split(".")[:-1] for key in flat]
    prefixes = {".".join(path[:depth]) + "." for path in paths if path for depth in range(1, _DEEPEST_PREFIX + 1)}
    fitting = [prefix for prefix in sorted(prefixes) if fits(strip_prefix(flat, prefix))]
    if len(fitting) > 1:
        raise InputError(
            f"the weights file holds {len(fitting)} models that fit, under {' and '.join(fitting)}; "
            "save the one that you want in a file of its own"
        )
    return strip_prefix(flat, fitting[0]) if fitting else tensors


def has_parameters(model: nn.Module, tensors: Tensors) -> bool:
    return all(name in tensors for name, _ in model.named_parameters())


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif torch.is_tensor(value):
            yield f"{prefix}{key}", value


def config_folder(weights: Path | None) -> Path | None:
    """Return the folder of these weights, if a model's configuration is there too."""
    folder = weights and (weights if weights.is_dir() else weights.parent)
    return folder if folder and (folder / "config.json").is_file() else None


def load_strictly(model: nn.Module, weights: Tensors, heads: tuple[str, ...] = (), assign: bool = False) -> None:
    """Only the weights of `heads`, which the model was built without, may be left over."""
    missing, unexpected = model.load_state_dict(weights, strict=False, assign=assign)
    require_fit(missing, [key for key in unexpected if not key.startswith(heads)])


def require_fit(missing: Collection[str], unexpected: Collection[str]) -> None:
    found = {"missing": missing, "unexpected": unexpected}
    if faults := [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in found.items() if keys]:
        raise ValueError(" and ".join(faults))


def weights_hash(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in filter(torch.is_tensor, model.state_dict().values()):
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def explain_load_errors(
    name: str, is_local: bool, hub_id: str = "", gated: bool = False, alternative: str = "give --weights"
) -> Iterator[None]:
    """Turn the errors of the hub, safetensors, PyTorch and the model libraries into one line with a remedy."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except InputError:
        raise
    except Exception as error:
        is_refused = any(isinstance(cause, GatedRepoError) for cause in _causes(error))
        if is_refused or (gated and not is_local and isinstance(error, OSError)):
            cause = "is gated" if is_refused else f"is gated, and the download failed ({one_line(error)})"
            raise InputError(
                f"{name} {cause}; ask for access at https://huggingface.co/{hub_id or name}, "
                f"then run `hf auth login` or set HF_TOKEN, or {alternative}"
            ) from error
        if any(isinstance(cause, pickle.UnpicklingError) for cause in _causes(error)):
            raise InputError(
                f"cannot load the weights of {name} (the file is damaged, or it holds Python objects, which are never "
                "unpickled); give a safetensors file, or a PyTorch file with only the model's state_dict"
            ) from error
        # PyTorch gives the tensor that does not fit on the line after its heading.
        cause = one_line(Exception(str(error).replace(":\n\t", ": ")))[:300]
        remedy = "check that they are for this model" if is_local else f"check the name and network, or {alternative}"
        raise InputError(f"cannot load the weights of {name} ({cause}); {remedy}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _file_in(folder: Path) -> Path:
    usual = [folder / name for name in _USUAL_FILES if (folder / name).is_file()]
    files = usual[:1] or [file for file in folder.iterdir() if file.suffix in _SUFFIXES]
    if len(files) != 1:
        raise InputError(f"{folder} has {len(files)} weights files; give one file as --weights")
    return files[0]
