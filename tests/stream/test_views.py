"""DALI's views against torchvision and Pillow."""

import gc
import multiprocessing
import os
import warnings
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop, functional as reference

import tilestream as ts

pytest.importorskip("nvidia.dali")

PLAIN = {"area": (1, 1), "aspect": (1, 1), "flip_chance": 0, "jitter_chance": 0, "grey_chance": 0, "blur_chance": 0}
ONLY = PLAIN | {"jitter_chance": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


@pytest.fixture(scope="module")
def images(tissue):
    return torch.from_numpy(np.stack([tissue[:96, x : x + 96] for x in range(0, 960, 96)]))


def made(images, device, view):
    """Each input and output as a picture, with the numbers drawn for it."""
    (outputs,) = ts.Views([view], dtype=torch.uint8)(images.to(device), seed=1)
    numbers = view.draw(len(images), 96, np.random.default_rng(1))
    for row, (image, output) in enumerate(zip(images.numpy(), outputs.permute(0, 2, 3, 1).cpu().numpy(), strict=True)):
        yield Image.fromarray(image), output.astype(int), {name: values[row] for name, values in numbers.items()}


def hue_of(numbers):
    return np.arctan2(3**0.5 * (numbers["colour"][1, 0] - numbers["colour"][0, 1]), np.trace(numbers["colour"]) - 1) / (
        2 * np.pi
    )


@pytest.mark.parametrize(
    ("options", "expected", "mean_error"),
    [
        (PLAIN, lambda image, _: image, 0),
        (ONLY | {"brightness": 0.4}, lambda image, n: reference.adjust_brightness(image, n["brightness"]), 0.7),
        (ONLY | {"contrast": 0.4}, lambda image, n: reference.adjust_contrast(image, n["contrast"]), 0.8),
        (
            ONLY | {"saturation": 0.4},
            lambda image, n: reference.adjust_saturation(image, n["colour"][0, 0] - n["colour"][1, 0]),
            0.7,
        ),
        (ONLY | {"hue": 0.1}, lambda image, n: reference.adjust_hue(image, hue_of(n)), 16),
        (PLAIN | {"grey_chance": 1}, lambda image, _: reference.to_grayscale(image, 3), 0.1),
        (PLAIN | {"blur_chance": 1}, lambda image, n: image.filter(ImageFilter.GaussianBlur(float(n["sigma"]))), 1.2),
        (PLAIN | {"solarise_chance": 1}, lambda image, _: ImageOps.solarize(image), 0),
    ],
    ids=["plain", "brightness", "contrast", "saturation", "hue", "grey", "blur", "solarise"],
)
def test_each_step_is_torchvisions(torch_device, images, options, expected, mean_error):
    for image, output, numbers in made(images, torch_device, ts.View(96, **options)):
        assert np.abs(output - np.asarray(expected(image, numbers))).mean() <= mean_error


def test_hue_turns_as_far_as_hsvs_does(torch_device, images):
    for image, output, numbers in made(images, torch_device, ts.View(96, **ONLY | {"hue": 0.1})):
        before, after = (
            np.asarray(each.convert("HSV"))[..., 0] / 255 for each in (image, Image.fromarray(output.astype(np.uint8)))
        )
        assert np.median((after - before + 0.5) % 1 - 0.5) == pytest.approx(hue_of(numbers), abs=0.008)


@pytest.mark.parametrize("size", [96, 32])
def test_crops_and_flips_are_pillows(torch_device, images, size):
    view, flips = ts.View(size, **PLAIN | {"area": (0.2, 1), "aspect": (3 / 4, 4 / 3), "flip_chance": 0.5}), set()
    for image, output, numbers in made(images, torch_device, view):
        (top, left), (bottom, right) = np.sort([numbers["start"], numbers["end"]], axis=0).tolist()
        flipped = tuple(np.flatnonzero(numbers["start"] > numbers["end"]))
        expected = np.flip(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, right, bottom)), flipped)
        assert np.abs(output - expected).mean() < 0.6
        flips.add(flipped)
    assert len(flips) > 2


def test_rotations_are_the_four_quarter_turns(torch_device, images):
    found = []
    for image, output, _ in made(images.repeat(4, 1, 1, 1), torch_device, ts.View(96, **PLAIN, rotate90=True)):
        (turns,) = (k for k in range(4) if np.array_equal(output, np.rot90(image, k)))
        found.append(turns)
    assert set(found) == {0, 1, 2, 3}


def test_hed_scales_and_shifts_each_stain_by_at_most_its_strength(torch_device, images):
    stains, changes = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]), []
    view = ts.View(96, **PLAIN, hed=0.2, hed_chance=0.6)
    for image, output, numbers in made(images.repeat(3, 1, 1, 1), torch_device, view):
        if not numbers["is_restained"]:
            np.testing.assert_array_equal(output, image)
            continue
        factors = np.diag(np.linalg.inv(stains.T) @ numbers["stain_matrix"] @ stains.T)
        white = numbers["stain_matrix"] @ np.log([255] * 3) + numbers["stain_offset"]
        shifts = (np.log(255) - white) @ np.linalg.inv(stains)
        amounts = -np.log(np.maximum(image, 1) / 255) @ np.linalg.inv(stains)
        expected = (255 * np.exp(-(amounts * factors + shifts) @ stains)).clip(0, 255)
        assert np.abs(output - expected).max() < 0.51
        changes.append([*(factors - 1), *shifts])
    assert 10 < len(changes) < 26
    assert np.abs(changes).max(axis=0) == pytest.approx([0.175] * 6, abs=0.025)


def test_the_numbers_follow_the_papers_recipe():
    numbers = ts.View().draw(4000, 299, np.random.default_rng(0))
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(3, 299, 299), (0.2, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
    )
    ours = np.column_stack([np.minimum(numbers["start"], numbers["end"]), np.abs(numbers["end"] - numbers["start"])])
    assert all(ks_2samp(own, other).pvalue > 0.001 for own, other in zip(ours.T, theirs.T, strict=True))
    is_grey = np.ptp(numbers["colour"], axis=1).max(axis=1) < 1e-6
    shares = [numbers["brightness"] != 1, is_grey, numbers["is_blurred"], *(numbers["start"] > numbers["end"]).T]
    assert np.mean(shares, axis=1) == pytest.approx([0.8, 0.2, 0.5, 0.5, 0.5], abs=0.03)
    spans = [(numbers[name].min(), numbers[name].max()) for name in ("brightness", "contrast", "sigma")]
    np.testing.assert_allclose(spans, [(0.6, 1.4), (0.6, 1.4), (0.1, 2.0)], atol=0.01)


def test_multi_crop_views_are_normalised_seeded_and_alike_on_every_device(torch_device, images):
    config, mean, std = ts.multi_crop_views(64, 24, 3), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
    views = ts.Views(config, mean, std, torch.bfloat16)
    first, again, other = (views(images.to(torch_device), seed) for seed in (0, 0, 1))
    assert [(view.shape, view.dtype) for view in first] == [
        ((10, 3, side, side), torch.bfloat16) for side in (64, 64, 24, 24, 24)
    ]
    assert first[0].is_contiguous(memory_format=torch.channels_last)
    assert all(map(torch.equal, first, again)) and not any(map(torch.equal, first, other))
    assert not torch.equal(first[2], first[3])
    for view, pixels in zip(first, ts.Views(config, dtype=torch.uint8)(images, 0), strict=True):
        assert (view.cpu() - reference.normalize(pixels / 255, mean, std)).abs().mean() < 0.02


@pytest.mark.parametrize("sampler", [None, ts.TwoLevelSampler(2, steps=12)])
def test_a_streams_views_are_of_its_own_tiles(torch_device, six_slides, sampler):
    views = ts.Views([ts.View(64, **PLAIN), ts.View(32)], dtype=torch.uint8)
    batches = list(ts.TileStream(six_slides[:3], 64, 1.0, None, sampler, 28, torch_device, views=views))
    assert len(batches) > 10 and all(torch.equal(each.views[0].permute(0, 2, 3, 1), each.images) for each in batches)


def test_a_forked_child_makes_its_own_pipeline(images):
    views = ts.Views([ts.View(32)], dtype=torch.uint8)
    expected = views(images, 0)[0].numpy().copy()
    work = lambda: os._exit(int((views(images, 0)[0].numpy() != expected).any()))  # noqa: E731
    child = multiprocessing.get_context("fork").Process(target=lambda: torch.set_num_threads(1) or work(), daemon=True)
    with warnings.catch_warnings(action="ignore"):
        child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_forked_child_does_not_destroy_its_parents_pipeline(images):
    """DALI would wait there for threads that the child does not have."""
    (held := [ts.Views([ts.View(32)])])[0](images)
    child = multiprocessing.get_context("fork").Process(target=lambda: held.clear() or gc.collect(), daemon=True)
    with warnings.catch_warnings(action="ignore"):
        child.start()
    child.join(30)
    assert child.exitcode == 0
    pipeline = weakref.ref(next(iter(held.pop()._idle.values())).get()._dali)
    gc.collect()
    assert pipeline() is None


def test_bad_views_and_bad_tiles_are_named(images):
    with pytest.raises(ts.InputError, match="area must be"):
        ts.View(area=(1.0, 0.2))
    with pytest.raises(ts.InputError, match="blur must be like"):
        ts.View(blur=1.0)
    with pytest.raises(ts.InputError, match="square uint8 tiles"):
        ts.Views(ts.moco_views())(images.permute(0, 3, 1, 2))
