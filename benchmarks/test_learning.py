"""Whether pretraining learns, and what it learns of slides. About half an hour on two cores.

Each slide has its own tint and blur, and five lung images of each class. A linear probe
is fitted on the pretraining slides and tested on others.
"""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tilestream as ts
from benchmarks.lung import SIDE, needs_images, shuffled_images, write_mosaic
from tilestream.encoders.checkpoint import find_checkpoint
from tilestream.encoders.settings import EncoderSettings
from tilestream.pretraining.monitor import batch_effect, batch_effect_by_chance
from tilestream.training.backbones import create_backbone

ARCH, SIZE, MPP, STEPS, SLIDES, TRAINING = "test_resnet", 28, 2.0, 3000, 20, 14

pytestmark = needs_images


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """A row of images for each class."""
    folder, rng = tmp_path_factory.mktemp("lung"), np.random.default_rng(0)
    groups = np.split(shuffled_images(rng), SLIDES, axis=1)
    return [write_mosaic(folder / f"{number:02}.svs", own, rng) for number, own in enumerate(groups)]


def measure(model, slides, report):
    (batch,) = ts.TileStream(slides, SIZE, MPP, batch_size=10_000, max_background=1)
    images, slide, (x, y) = batch.images.permute(0, 3, 1, 2) / 255, batch.slide, batch.coords.T
    with torch.no_grad():
        features = model.to(images.device).eval()(images).cpu()
    is_training, label = slide < TRAINING, y // SIDE
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=2000))
    probe.fit(features[is_training], label[is_training])
    report("% right on held-out slides", 100 * probe.score(features[~is_training], label[~is_training]))
    # One tile of each image at a time, since two of one image are alike whatever their slide.
    places = (y % SIDE) * SIDE + x % SIDE
    scores = [batch_effect(features[places == place], slide[places == place]) for place in places.unique()]
    report("% batch effect", 100 * np.mean(scores), f"chance is {100 * batch_effect_by_chance(slide[places == 0]):.1f}")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slides_per_batch", ["untrained", "1", "4", "random"])
def test_learning(benchmark, report, slides, tmp_path, slides_per_batch, seed):
    if slides_per_batch == "untrained":
        torch.manual_seed(seed)
        return measure(benchmark.pedantic(create_backbone, (ARCH, SIZE))[0], slides, report)
    settings = {"size": SIZE, "mpp": MPP, "overlap": 0, "stain": "none", "max_background": 1}
    settings |= {"arch": ARCH, "slides_per_batch": slides_per_batch, "steps": STEPS, "seed": seed}
    benchmark.pedantic(ts.pretrain, (slides[:TRAINING], tmp_path), settings | {"key_momentum": 0.99, "queue": 1024})
    measure(find_checkpoint(EncoderSettings(str(tmp_path))).backbone(), slides, report)
