"""Loads the model that a result of `classify`, `regress` or `survival` has saved."""

from pathlib import Path

from ..core.devices import Device
from ..core.errors import InputError
from ..runs.results.reader import default_output, kind_of
from .common.mil.result import ModelResult
from .common.stored_models import SavedModel, open_model
from .results import result_class

KINDS_WITH_MODELS = ("classify", "regress", "survival")


def load_model(path: Path, device: Device, name: str | None = None) -> SavedModel:
    """`path` is a result, or a run that holds one. `name` chooses among the models of a survival result."""
    places = (path, *(default_output(path, kind) for kind in KINDS_WITH_MODELS))
    folders = [folder for folder in places if kind_of(folder) in KINDS_WITH_MODELS]
    if not folders:
        raise InputError(f"{path} holds no model; give --model a result of `classify`, `regress` or `survival`")
    if len(folders) > 1:
        raise InputError(f"{path} holds several models; give --model {' or '.join(map(str, folders))}")
    kind = kind_of(folders[0])
    result = result_class(kind)(open_model(folders[0], kind).path)
    assert isinstance(result, ModelResult)
    return result.saved_model(device, name)
