"""The slide encoders, on generated weights with the published keys and on model folders with the same interface."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scipy.special import expit, softmax

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.core.devices import Device
from tilestream.encoders.slide_encoders import _on_whole_pixel_grid

TITAN_REVISION = "dac6773d9961cfc75503440676ff157a2c6e8d2e"
CONFIGURATION = """
from transformers import PretrainedConfig
class Config(PretrainedConfig):
    model_type = "slide-encoder-for-tests"
"""
# Like TITAN, this never calls post_init, and it finds each tile's grid cell by integer division.
TITAN = """
import numpy, torch
from transformers import PreTrainedModel
from .configuration import Config
class Model(PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(768, config.outputs, bias=False)
    def encode_slide_from_patch_features(self, features, coords, patch_size_lv0):
        assert (features.dtype, coords.dtype, type(patch_size_lv0)) == (torch.float32, torch.int64, numpy.int64)
        cells = (coords[0] - coords[0].min(0).values) // patch_size_lv0
        return self.linear((features * cells.sum(1)[:, None]).mean(1))
"""
# Like PRISM's, this text decoder lists its tied weights in the way of transformers 4.
BIOGPT = """
import torch
from transformers import PreTrainedModel
class BioGptForCausalLM(PreTrainedModel):
    _tied_weights_keys = ["output_projection.weight"]
    def __init__(self, config):
        config.tie_word_embeddings = True
        super().__init__(config)
        self.biogpt = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(3, 2)})
        self.output_projection = torch.nn.Linear(2, 3, bias=False)
        self.post_init()
"""
PRISM = """
import torch
from transformers import PreTrainedModel
from .biogpt_hf import BioGptForCausalLM
from .configuration import Config
class Model(PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.linear, self.text_decoder = torch.nn.Linear(2560, config.outputs, bias=False), BioGptForCausalLM(config)
    def slide_representations(self, features):
        return {"image_embedding": self.linear(features.amax(1)), "image_latents": None}
"""


def run_of(folder, encoder, width, microns, **described):
    """Two slides whose 256 px grid has tiles of this physical size."""
    random = np.random.default_rng(0)
    run = feature_run(
        folder, {"a": random.normal(size=(40, width)), "b": random.normal(size=(3, width))}, name=encoder, **described
    )
    for record in run.records():
        run.record_path(record["slide_id"]).write_text(
            json.dumps(record | dict.fromkeys(("slide_mpp", "mpp"), microns / 256))
        )
    return run


def model_folder(folder, code, width):
    folder.mkdir()
    for name, text in {"configuration": CONFIGURATION, "modeling": code, "biogpt_hf": BIOGPT}.items():
        (folder / f"{name}.py").write_text(text)
    classes = {"AutoConfig": "configuration.Config", "AutoModel": "modeling.Model"}
    (folder / "config.json").write_text(json.dumps({"auto_map": classes, "outputs": 5}))
    weights = {"linear.weight": torch.randn(5, width, generator=torch.Generator().manual_seed(0)) / width}
    decoder = {"text_decoder.biogpt.embed_tokens.weight": torch.ones(3, 2)} if code is PRISM else {}
    save_file(weights | decoder, folder / "model.safetensors")
    return weights["linear.weight"].numpy()


@pytest.fixture(autouse=True)
def _model_code_stays_out_of_the_home_folder(tmp_path_factory, monkeypatch):
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """Records each download, and answers it with links to the files in `model`, as the hub's cache does."""
    asked = []

    def download(hub_id, revision, allow_patterns):
        asked.append((hub_id, revision))
        (snapshot := tmp_path / "snapshot").mkdir()
        for number, file in enumerate(file for each in allow_patterns for file in (tmp_path / "model").glob(each)):
            (snapshot / file.name).symlink_to(file.rename(tmp_path / f"blob-{number}"))
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return asked


@pytest.mark.parametrize(
    ("method", "encoder", "width", "microns", "hidden", "first", "attention"),
    [
        ("feather", "conch-v1.5", 768, 256, 384, "model.patch_embed.0", "model.global_attn"),
        ("feather", "uni_v2", 1536, 128, 384, "model.patch_embed.0", "model.global_attn"),
        ("chief", "chief-ctranspath", 768, 256, 256, "attention_net.0", "attention_net.3"),
    ],
)
def test_attention_pooling(tmp_path, torch_device, method, encoder, width, microns, hidden, first, attention):
    run, random = run_of(tmp_path / "run", encoder, width, microns), np.random.default_rng(1)
    names = first, f"{attention}.attention_a.0", f"{attention}.attention_b.0", f"{attention}.attention_c"
    shapes = (512, width), (hidden, 512), (hidden, 512), (1, hidden)
    layers = [(random.normal(size=shape) / 10, random.normal(size=shape[0])) for shape in shapes]
    weights = {
        f"{name}.{part}": torch.from_numpy(values).float()
        for name, layer in zip(names, layers, strict=True)
        for part, values in zip(("weight", "bias"), layer, strict=True)
    }
    unused = {"organ_embedding": torch.ones(2), "classifiers.weight": torch.ones(2)} if method == "chief" else {}
    torch.save(weights | unused, file := tmp_path / "weights.pth")
    ts.pool(run, method=method, weights=file, device=str(torch_device))

    def linear(number, x):
        return x @ layers[number][0].T + layers[number][1]

    for slide_id, vector in run.slide_features(method).iterrows():
        h = np.maximum(linear(0, x := run.features(slide_id).astype(np.float64)), 0)
        scores = linear(3, np.tanh(linear(1, h)) * expit(linear(2, h)))[:, 0]
        np.testing.assert_allclose(vector, softmax(scores) @ (x if method == "chief" else h), atol=1e-4)
    for damaged in dict(list(weights.items())[1:]), weights | {f"{first}.scale": torch.ones(1)}:
        torch.save(damaged, file)
        with pytest.raises(ts.InputError, match=r"1 (missing|unexpected)"):
            ts.pool(run, method=method, weights=file)


@pytest.mark.parametrize(
    ("method", "run", "fault", "flags"),
    [
        ("titan", ("uni", 1024, 128), "features of conch-v1.5, but .* those of uni", "conch-v1.5 --size 512 --mpp 0.5"),
        ("titan", ("conch-v1.5", 768, 128), "tiles of 256 µm.* are 128 µm", "conch-v1.5 --size 512 --mpp 0.5"),
        ("prism", ("virchow", 1280, 112), "the width 2560, but .* 1280", "virchow --size 224 --mpp 0.5"),
        ("prism", ("virchow", 2560, 128), "tiles of 112 µm", "virchow --size 224 --mpp 0.5"),
        ("prism", ("virchow2", 2560, 112), "those of virchow2", "virchow --size 224 --mpp 0.5"),
        ("chief", ("ctranspath", 768, 256), "those of ctranspath", "chief-ctranspath --size 256 --mpp 1"),
        ("feather", ("uni2-h", 1536, 256), "tiles of 128 µm", "uni2-h --size 256 --mpp 0.5"),
    ],
)
def test_the_wrong_tiles_are_refused_with_the_right_command(tmp_path, downloads, method, run, fault, flags):
    done = tilestream("pool", run_of(tmp_path / "my run", *run).path, "--method", method)
    assert done.status == 2 and re.search(fault, done.err) and not downloads
    out = f"{tmp_path}/my run-{flags.split()[0]}"
    command = ["tilestream", "embed", "SLIDES", "--out", out, "--encoder", *flags.split()]
    assert shlex.split(done.err.split("`")[1]) == command


def test_tridents_ctranspath_is_chiefs(tmp_path):
    exported = ts.export(run_of(tmp_path / "run", "chief-ctranspath", 768, 256), tmp_path / "files", format="trident")
    with pytest.raises(ts.InputError, match=r"not on Hugging Face; get CHIEF_pretraining.pth"):
        ts.pool(ts.import_features(exported.path, tmp_path / "imported"), method="chief")


def test_titan_runs_its_own_code_at_the_pinned_revision(tmp_path, downloads, torch_device):
    run, weight = run_of(tmp_path / "run", "conch-v1.5", 768, 256), model_folder(tmp_path / "model", TITAN, 768)
    with pytest.raises(ts.InputError, match=f"TITAN/tree/{TITAN_REVISION}; read it.*trust_remote_code"):
        ts.pool(run, method="titan")
    assert not downloads
    result = ts.pool(run, method="TITAN", trust_remote_code=True, device=str(torch_device))
    assert downloads == [("MahmoodLab/TITAN", TITAN_REVISION)]
    assert result.facts["slide_encoder"]["revision"] == TITAN_REVISION
    expected = weight @ (run.features("a") * (run.coords("a") / 256).sum(1, keepdims=True)).mean(0)
    np.testing.assert_allclose(run.slide_features("titan").loc["a"], expected, atol=2e-4)
    assert ts.search(run, "a", method="titan").nearest.slide_id.tolist() == ["b"]
    ts.export(run, tmp_path / "out", format="stamp", method="titan")
    assert (tmp_path / "out/titan-slide/a.h5").exists()


def test_a_name_finds_the_vectors_of_the_latest_weights(tmp_path):
    run, weight = run_of(tmp_path / "run", "conch-v1.5", 768, 256), model_folder(tmp_path / "model", TITAN, 768)
    options = {"method": "titan", "weights": tmp_path / "model", "trust_remote_code": True, "device": "cpu"}
    only_a = {"table": pd.DataFrame({"slide_id": ["a"], "patient_id": ["p"]})}
    first = ts.pool(run, **options).slide_features
    ts.pool(run, **options, **only_a)
    pd.testing.assert_frame_equal(run.slide_features("titan"), first)
    save_file({"linear.weight": torch.from_numpy(-weight)}, tmp_path / "model/model.safetensors")
    ts.pool(run, **options, **only_a)
    np.testing.assert_allclose(run.slide_features("titan", ["a"]), -first.loc[["a"]], atol=1e-6)


def test_prism_needs_a_revision_or_a_folder(tmp_path, downloads):
    run, weight = run_of(tmp_path / "run", "virchow", 2560, 112), model_folder(tmp_path / "model", PRISM, 2560)
    with pytest.raises(ts.InputError, match="give its full hash as `revision`"):
        ts.pool(run, method="prism", trust_remote_code=True)
    for source in {"weights": tmp_path / "model"}, {"revision": "0" * 40}:
        result = ts.pool(run, method="prism", trust_remote_code=True, device="cpu", **source)
        np.testing.assert_allclose(result.slide_features.loc["b"], weight @ run.features("b").max(0), atol=1e-5)
    assert downloads == [("paige-ai/Prism", "0" * 40)]


def test_a_folders_code_runs_only_if_it_is_trusted_and_complete(tmp_path):
    run, folder = run_of(tmp_path / "run", "conch-v1.5", 768, 256), tmp_path / "model"
    model_folder(folder, f"open({str(tmp_path / 'ran')!r}, 'w')\nimport a_package_that_is_missing\n", 768)
    with pytest.raises(ts.InputError, match="read it, and then give `trust_remote_code`"):
        ts.pool(run, method="titan", weights=folder)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ts.InputError, match=r"needs a package.*a_package_that_is_missing"):
        ts.pool(run, method="titan", weights=folder, trust_remote_code=True)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("modeling.", "other/repo--m."))
    with pytest.raises(ts.InputError, match="other/repo, at no fixed revision"):
        ts.pool(run, method="titan", weights=folder, trust_remote_code=True)


def test_a_slide_too_large_for_titan_fails_alone(tmp_path, monkeypatch):
    run = run_of(tmp_path / "run", "conch-v1.5", 768, 256)
    model_folder(tmp_path / "model", TITAN, 768)
    monkeypatch.setattr(Device, "free_bytes", lambda *_, **__: 10_000)
    with pytest.warns(UserWarning, match="1 of the slides could not be pooled"):
        result = ts.pool(run, method="titan", weights=tmp_path / "model", trust_remote_code=True)
    assert list(result.slide_features.index) == ["b"] and "for 40 tiles" in result.slides.reason[0]


@pytest.mark.parametrize("spacing", [512, 1012.4, 1023.6])
def test_every_tile_gets_its_own_cell_of_titans_grid(spacing):
    cells = np.random.default_rng(0).permutation(np.indices((2000, 2)).reshape(2, -1).T)
    corners, step = _on_whole_pixel_grid(np.rint((cells + 7) * spacing).astype(np.int64), spacing)
    np.testing.assert_array_equal((corners - corners.min(0)) // step, cells)
    with pytest.raises(ts.SlideError, match="share their cell"):
        _on_whole_pixel_grid(corners, 2 * spacing)
