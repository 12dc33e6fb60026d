"""Opens the results that have saved a model, which are those of `classify`, `regress` and `survival`."""

from pathlib import Path

from ..core.devices import Device
from ..core.errors import InputError
from ..runs.results.reader import default_output, kind_of
from .classify.result import ClassifyResult
from .common.mil.ensemble import AttentionEnsemble
from .common.mil.result import ModelResult
from .common.stored_models import SavedModel, open_model
from .regress.result import RegressResult
from .survival.result import SurvivalResult
from .survival.settings import CLUSTERS

MODEL_RESULTS: dict[str, type[ModelResult]] = {
    "classify": ClassifyResult,
    "regress": RegressResult,
    "survival": SurvivalResult,
}


def load_model(path: Path, device: Device, name: str | None = None) -> SavedModel:
    """`path` is a result, or a run that holds one. `name` chooses among the models of a survival result."""
    places = (path, *(default_output(path, kind) for kind in MODEL_RESULTS))
    folders = [folder for folder in places if kind_of(folder) in MODEL_RESULTS]
    if not folders:
        raise InputError(f"{path} holds no model; give --model a result of `classify`, `regress` or `survival`")
    if len(folders) > 1:
        raise InputError(f"{path} holds several models; give --model {' or '.join(map(str, folders))}")
    kind = kind_of(folders[0])
    result = MODEL_RESULTS[kind](open_model(folders[0], kind).path)
    if kind == "survival" and name in (None, CLUSTERS):
        from .survival.cluster_model import SavedClusterModel

        return SavedClusterModel(result, device)
    return AttentionEnsemble(result.fold_models(name), device)
