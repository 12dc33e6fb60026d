"""The model and its training, against a plain implementation."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn import metrics as sk

from tests.support.clam import PlainClam, train_plainly
from tests.support.runs import feature_run
from tilestream.analyses.classify.clam import Clam, balanced_sampler, from_clam_layout, to_clam_layout
from tilestream.analyses.classify.settings import ClamSettings, ClamTrainingSettings
from tilestream.analyses.common.attention import GatedAttention, dropout
from tilestream.analyses.common.bags import BagSource
from tilestream.analyses.common.classification_metrics import performance
from tilestream.analyses.common.mil import loader, network
from tilestream.analyses.common.mil.checkpoints import Checkpoints
from tilestream.analyses.common.mil.folds import each_once, make_folds
from tilestream.analyses.common.mil.loader import BagLoader
from tilestream.analyses.common.mil.trainer import MilTrainer
from tilestream.core.devices import Device
from tilestream.tiling.settings import RegionSettings
from tilestream.training.early_stopping import EarlyStopping, train_until_stopped
from tilestream.training.loop import DivergedError
from tilestream.training.ranks import Ranks
from tilestream.training.settings import LoopSettings
from tilestream.training.stepper import Stepper, adam

SMALL = ClamSettings(hidden=16, attention_hidden=8, dropout=0.0)
SIZES = (1, 7, 15, 16, 40, 2, 23, 31, 9, 18, 27, 12)


def plain_copy(model):
    plain = PlainClam(model.width, model.classes, model.settings)
    plain.load_state_dict(to_clam_layout(model))
    return plain.eval()


def padded(bags):
    mask = torch.arange(max(map(len, bags))) < torch.tensor(list(map(len, bags)))[:, None]
    return torch.nn.utils.rnn.pad_sequence(bags, batch_first=True, padding_value=9.0), mask


def clam_folds(bags, parts, clam, training, seed):
    classes, sampler = int(bags.targets.max()) + 1, balanced_sampler(bags.targets)
    return make_folds(bags, parts, lambda _: Clam(bags.width, classes, clam), sampler, training, seed)


def bags_on(folder, memory, classes=2):
    rng, labels = np.random.default_rng(0), np.arange(len(SIZES)) % classes
    features = {f"s{n}": 1 + rng.normal(size=(size, 6)) + labels[n] / 4 for n, size in enumerate(SIZES)}
    source = BagSource.of(feature_run(folder, features), RegionSettings(), features)
    bags = BagLoader(source, [[name] for name in features], labels, Device(memory, kernels=False))
    return bags, [torch.from_numpy(source.features(name)).float() for name in features]


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.integers(2, 4),
    st.builds(
        replace,
        st.just(SMALL),
        clam=st.sampled_from(["sb", "mb"]),
        subtyping=st.booleans(),
        instance_loss=st.sampled_from(["svm", "ce"]),
        bag_weight=st.sampled_from([0.7, 1.0]),
    ),
    st.sampled_from([1, 12]),
)
def test_loss_of_padded_bags_is_the_plain_one(sizes, classes, settings, weight_scale):
    torch.manual_seed(sum(sizes))
    model, bags = Clam(5, classes, settings), [torch.randn(size, 5) for size in sizes]
    model.instance_heads.weight.data *= weight_scale
    labels, plain = torch.randint(classes, (len(bags),)), plain_copy(model)
    expected = sum(plain.loss(bag, label) for bag, label in zip(bags, labels, strict=True))
    torch.testing.assert_close(model(*padded(bags), labels)["loss"], expected)


@pytest.mark.parametrize("kind", ["sb", "mb"])
def test_large_bags_are_attended_in_parts(kind, monkeypatch):
    monkeypatch.setattr(network, "_TILES_AT_ONCE_ON_CPU", 16)
    torch.manual_seed(0)
    plain, bags = PlainClam(5, 3, replace(SMALL, clam=kind)).eval(), [4 * torch.randn(size, 5) for size in (3, 50)]
    logits, scores = from_clam_layout(plain.state_dict()).predict(*padded(bags))
    for row, bag in enumerate(bags):
        torch.testing.assert_close((logits[row], scores[row, :, : len(bag)]), plain(bag)[:2])


def test_default_model_has_clams_size_and_first_weights():
    torch.manual_seed(0)
    weights = to_clam_layout(Clam(1024, 2, ClamSettings()))
    assert sum(each.numel() for each in weights.values()) == 790_791
    for name, value in weights.items():
        expected = (2 / sum(value.shape)) ** 0.5 if name.endswith("weight") else 0
        assert value.square().mean().sqrt().item() == pytest.approx(expected, rel=0.15)


def test_one_dropout_draw_is_as_good_as_one_on_each_branch():
    torch.manual_seed(0)
    model = Clam(5, 2, replace(SMALL, dropout=0.25))
    tiles = torch.randn(1, 16).expand(40_000, -1)
    ours, theirs = model.attention.scores(tiles[None]), plain_copy(model).train().attention_net[3](tiles)[0]
    torch.testing.assert_close(torch.std_mean(ours), torch.std_mean(theirs), rtol=0.02, atol=0.005)


@pytest.mark.parametrize("rate", [0.1, 0.25, 0.999])
def test_dropout_keeps_the_right_fraction_and_the_mean(rate, torch_device):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(100_001, 3, device=torch_device), rate, True)
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 3, abs=0.005)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)


def test_attention_pools_bags_on_its_own():
    torch.manual_seed(0)
    attention, bags = GatedAttention(4, 3, branches=2), [torch.randn(size, 4) for size in (1, 6)]
    pooled, _ = attention(*padded(bags))
    torch.testing.assert_close(pooled[0], bags[0].expand(2, -1))
    torch.testing.assert_close(pooled[1], attention(bags[1][None])[0][0])


@pytest.mark.parametrize(
    ("kind", "classes", "width", "length", "is_resident"),
    [("sb", 2, 4, 40, True), ("mb", 3, 3, 48, False), ("sb", 2, 1, 0, False)],
)
def test_stacked_folds_take_the_steps_of_a_plain_loop(
    tmp_path, torch_device, monkeypatch, kind, classes, width, length, is_resident
):
    if not is_resident:
        monkeypatch.setattr(loader, "_RESIDENT_HOST_BYTES", 0)
        monkeypatch.setattr(loader, "_RESIDENT_GPU_FRACTION", 0)
    bags, loaded = bags_on(tmp_path, torch_device, classes)
    training = ClamTrainingSettings(epochs=12, min_epochs=3, patience=2, learning_rate=5e-3, precision="float32")
    everything = np.arange(len(SIZES))
    parts = [np.split(np.roll(everything, 3 * fold), [cut]) for fold, cut in enumerate((9, 7, 8, 4))]
    folds = clam_folds(bags, parts, replace(SMALL, clam=kind, no_standardise=True), training, seed=1)
    references = copy.deepcopy(folds)
    MilTrainer(bags, training, width, length).train(folds, Checkpoints(tmp_path / "checkpoints"))

    for fold, reference in zip(folds, references, strict=True):

        def draw_epoch(reference=reference):
            drawn = reference.pending
            reference.draw_epoch()
            return drawn

        plain = plain_copy(reference.model)
        losses = train_plainly(plain, loaded.__getitem__, bags.targets, draw_epoch, reference.val, training)
        assert fold.stopping.losses == pytest.approx(losses, abs=1e-3)
        # The softmax ignores this bias, so Adam moves it by rounding errors alone.
        ours, theirs = (
            each | {"attention_net.3.attention_c.bias": 0} for each in (to_clam_layout(fold.model), plain.state_dict())
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert len({len(fold.stopping.losses) for fold in folds}) > 1


def test_on_a_gpu_bags_are_padded_alike_and_as_many_folds_are_stacked_as_fit(tmp_path):
    bags, _ = bags_on(tmp_path, torch.device("cpu"))
    bags.counts[4] = 41
    small, large = (MilTrainer.for_gpu(bags, ClamTrainingSettings(), SMALL, free) for free in (0, 10**6))
    assert (small.stack_size, small.padded_length, large.padded_length) == (1, 48, 48) and 1 < large.stack_size < 20
    bags.counts[4] = 30_000
    uneven = MilTrainer.for_gpu(bags, ClamTrainingSettings(), SMALL, 10**12)
    assert (uneven.stack_size, uneven.padded_length) == (1, 0)


@pytest.mark.parametrize("kind", ["sb", "mb"])
def test_a_step_reads_no_value_and_makes_nothing_on_the_host(kind, monkeypatch):
    """Either would break a CUDA graph, and either fails on tensors that have no values."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    stack = Clam(6, 3, replace(SMALL, clam=kind, dropout=0.25), members=4).to("meta")
    bags, mask, labels = torch.ones(4, 24, 6).half(), torch.ones(4, 24).bool(), torch.ones(4).long()
    stack(bags.to("meta"), mask.to("meta"), labels.to("meta"))["loss"].backward()
    assert all(weight.grad.is_meta for weight in stack.parameters())


def test_standardising_sees_training_bags_only_and_folds_into_the_checkpoint(tmp_path, torch_device):
    bags, loaded = bags_on(tmp_path, torch_device)
    parts = [(np.array([2, 3, 4]), np.array([0, 1]))]
    (fold,) = clam_folds(bags, parts, SMALL, ClamTrainingSettings(), 0)
    model, weights = fold.model.cpu(), np.concatenate([np.full(size, 1 / size) for size in SIZES[2:5]])
    standardised = ((torch.cat(loaded[2:5]) - model.centre[0]) * model.scale[0]).numpy()
    assert np.average(standardised, 0, weights) == pytest.approx(0, abs=1e-5)
    assert np.average(standardised**2, 0, weights) == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(model.predict(loaded[6][None])[0][0], plain_copy(model)(loaded[6])[0])


def test_weighted_sampling_draws_classes_equally_and_the_other_each_bag_once():
    labels, train = np.array([0] * 900 + [1] * 100), np.arange(1000)
    weighted = balanced_sampler(labels)(train, np.random.default_rng(0))
    assert len(weighted) == 1000 and labels[weighted].mean() == pytest.approx(0.5, abs=0.05)
    assert sorted(each_once(train, np.random.default_rng(0))) == [*train]


@pytest.mark.parametrize(
    ("losses", "stops", "kept"),
    [
        ([1, 2] + [3] * 300, 52, 1),
        ([*range(60, 0, -1)] + [5] * 300, 80, 60),
        ([1] * 300, 200, 200),
        ([1] + [np.nan] * 99, 52, 1),
    ],
)
def test_early_stopping_is_the_papers(losses, stops, kept):
    defaults = ClamTrainingSettings()
    stopping, weight = EarlyStopping(defaults.epochs, defaults.patience, defaults.min_epochs), torch.zeros(())
    while not stopping.is_done:
        stopping.observe(losses[len(stopping.losses)], {"epoch": weight.add_(1)})
    assert (len(stopping.losses), stopping.best_epoch, stopping.best_weights["epoch"]) == (stops, kept, kept)


def test_epochs_over_a_stepper_end_with_the_best_weights(torch_device):
    model, seen, losses = Clam(3, 2, SMALL), [], iter([3.0, 1.0, 2.0, 2.0])
    stepper = Stepper(model, adam(), Ranks(0, 1, Device(torch_device, False)), LoopSettings())
    batch = [each.to(torch_device) for each in (*padded([torch.randn(5, 3)]), torch.tensor([1]))]

    def validate():
        seen.append(model.project.weight.clone())
        return next(losses)

    train_until_stopped(stepper, lambda: [batch] * 2, validate, 0.01, EarlyStopping(10, 2))
    assert [torch.equal(model.project.weight, each) for each in seen] == [False, True, False, False]
    with pytest.raises(DivergedError, match="--learning-rate"):
        EarlyStopping(10, 2).observe(float("nan"), {})


@given(st.integers(2, 4), st.integers(0, 1000))
def test_metrics_are_scikit_learns(classes, seed):
    rng = np.random.default_rng(seed)
    labels, weights = np.r_[np.arange(classes), rng.integers(classes, size=20)], rng.integers(1, 4, 20 + classes)
    counts = rng.integers(1, 5, (len(labels), classes))
    scores = counts / counts.sum(axis=1, keepdims=True)
    predicted, how = scores.argmax(axis=1), {"average": "binary" if classes == 2 else "macro", "sample_weight": weights}
    tables = sk.multilabel_confusion_matrix(labels, predicted, sample_weight=weights)[1 if classes == 2 else 0 :]
    expected = {
        "auc": sk.roc_auc_score(
            labels, scores[:, 1] if classes == 2 else scores, sample_weight=weights, multi_class="ovr"
        ),
        "accuracy": sk.accuracy_score(labels, predicted, sample_weight=weights),
        "sensitivity": sk.recall_score(labels, predicted, **how),
        "specificity": np.mean(tables[:, 0, 0] / tables[:, 0].sum(axis=1)),
        "f1": sk.f1_score(labels, predicted, **how),
    }
    assert {name: float(each) for name, each in performance(scores, labels, weights).items()} == pytest.approx(expected)
