"""A user's own model: a module, or a function that makes one."""

import copy
import re
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from torch import nn

from ..core.errors import InputError, one_line
from .from_timm import timm_network
from .network import Network
from .settings import EncoderSettings
from .weights import has_parameters, load_strictly, read_weights, select_weights

_FUNCTION = re.compile(r"(?!timm:|hf_hub:)(.+\.py|[\w.]+):(\w+)")


def is_code(settings: EncoderSettings) -> bool:
    return settings.module is not None or bool(_FUNCTION.fullmatch(settings.encoder))


def code_network(settings: EncoderSettings) -> Network:
    if settings.module is None:
        own = replace(_call(settings.encoder), encoder=Path(settings.encoder).name)
    else:
        own = replace(settings, module=copy.deepcopy(settings.module))  # the caller's stays on its device, as it is
    network = timm_network(own.encoder, own.module)
    if settings.weights:
        tensors = select_weights(read_weights(settings.weights), partial(has_parameters, network.model))
        load_strictly(network.model, tensors)
    return replace(network, preprocessing=network.preprocessing.overridden(own))


def _call(reference: str) -> EncoderSettings:
    where, _, function = reference.rpartition(":")
    try:
        made = getattr(_import(where), function)()
        module, preprocessing = made if isinstance(made, tuple) else (made, {})
        own = EncoderSettings(module=module, **preprocessing)
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"cannot make a model with {reference} ({cause}); check the name and the code") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} returned {type(module).__name__}; make it return a torch.nn.Module")
    return own


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        return import_module(where)
    file = Path(where).expanduser().resolve()
    spec = spec_from_file_location(f"_tilestream_encoder_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(file.parent) not in sys.path:  # so that it can import the files beside it
        sys.path.append(str(file.parent))
    spec.loader.exec_module(module)
    return module
