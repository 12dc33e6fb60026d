"""The models of all folds, applied together to new slides."""

import torch

from ....cohorts.split_files import load_splits
from ....core.devices import Device
from ....runs.run import Run
from ..stored_models import SavedModel, SlidePrediction, features_to_predict
from .stored import FoldModels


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
