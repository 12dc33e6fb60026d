"""Opens the results that have saved a model, which are those of `classify`, `regress` and `survival`."""

from pathlib import Path

import torch

from ..cohorts.split_files import load_splits
from ..core.devices import Device
from ..core.errors import InputError
from ..runs.results.reader import default_output, kind_of
from ..runs.run import Run
from .classify.result import ClassifyResult
from .common.mil.result import ModelResult
from .common.mil.stored import FoldModels
from .common.stored_models import SavedModel, SlidePrediction, features_to_predict, open_model
from .regress.result import RegressResult
from .survival.result import SurvivalResult
from .survival.settings import CLUSTERS

MODEL_RESULTS: dict[str, type[ModelResult]] = {
    "classify": ClassifyResult,
    "regress": RegressResult,
    "survival": SurvivalResult,
}


class AttentionEnsemble(SavedModel):
    """Predictions and attention are the means over the folds."""

    tile_value_name = "attention"

    def __init__(self, stored: FoldModels, device: Device) -> None:
        result, splits = stored.result, load_splits(stored.result.path / "splits.json")
        patients = {
            each for fold in stored.ranking for part in ("train", "val") for each in splits[fold].patients[part]
        }
        slides = result.table(f"{stored.folder}slides.csv", ["fingerprint"])
        slides = slides[slides.patient_id.isin(patients)]
        fingerprints = {each for cell in slides.fingerprint for each in cell.split()}
        training = list(slides.slide_id), sorted(patients), fingerprints
        super().__init__(result, stored.title, stored.target, result.facts["signature"], *training)
        self._stored, self._memory = stored, device.memory
        self._models = [model.to(device.memory) for model in stored.load().values()]

    def predict(self, run: Run, slide_id: str) -> SlidePrediction:
        features = torch.from_numpy(features_to_predict(run, slide_id)).to(self._memory)
        outputs, branches = zip(*(each.predict(features[None]) for each in self._models), strict=True)
        predictions = torch.cat([each.predictions(own) for each, own in zip(self._models, outputs, strict=True)])
        means, classes = predictions.mean(dim=0).cpu().numpy(), self._stored.classes
        # Every fold shows the branch of the ensemble's class, even if it would itself predict another.
        scores = torch.cat(branches)[:, int(means.argmax()) % self._models[0].branches]
        values: dict[str, str | float] = {"prediction": classes[means.argmax()] if classes else float(means[0])}
        values.update(zip(self._stored.columns, means.tolist(), strict=True))
        return SlidePrediction(values, scores.softmax(dim=1).mean(dim=0).cpu().numpy())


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
