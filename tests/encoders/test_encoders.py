"""Encoders: the named architectures, each source of models, and fast inference."""

import json
import pickle
import shutil
import subprocess
import sys
import warnings
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import tilestream as ts
from tests.support.command import tilestream
from tilestream.core.devices import CPU, Device
from tilestream.demo.slides import write_slide
from tilestream.encoders import fp8
from tilestream.encoders.catalogue import NAMED_ENCODERS, default_tiles, find_named, listing
from tilestream.encoders.encoder import Encoder
from tilestream.encoders.inference import transformer_blocks
from tilestream.encoders.settings import EncoderSettings
from tilestream.encoders.sources import load_model
from tilestream.encoders.tile_encoder import load_encoder
from tilestream.runs.probe import probe_images, same_output, summarise_output

# Millions of parameters, width, and tokens before the patches.
PUBLISHED = {
    "uni": (303, 1024, 1),
    "uni2-h": (681, 1536, 9),
    "conch": (87.6, 512, 0),
    "conch-v1.5": (306.1, 768, 0),
    "ctranspath": (27.5, 768, 0),
    "chief-ctranspath": (27.5, 768, 0),
    "gigapath-flash": (21.7, 384, 1),
    "gpfm": (303, 1024, 1),
    "keep": (304.7, 768, 0),
    "phikon": (85.8, 768, 1),
    "virchow": (632, 2560, 1),
    "virchow2": (632, 2560, 5),
    "gigapath": (1135, 1536, 1),
    "h-optimus-0": (1135, 1536, 5),
    "h-optimus-1": (1135, 1536, 5),
    "h0-mini": (86, 768, 5),
    "phikon-v2": (303, 1024, 1),
    "midnight": (1136, 3072, 1),
    "openmidnight": (1135, 1536, 5),
    "lunit-vits8": (21.7, 384, 1),
    "lunit-vits16": (21.7, 384, 1),
    "kaiko-vits8": (21.7, 384, 1),
    "kaiko-vits16": (21.7, 384, 1),
    "kaiko-vitb8": (85.8, 768, 1),
    "kaiko-vitb16": (85.8, 768, 1),
    "kaiko-vitl14": (304, 1024, 5),
}
# Like Virchow2's, the SwiGLU of this timm model has a width that FP8 must pad.
SMALL = {
    "timm": {"embed_dim": 48, "depth": 3, "num_heads": 3, "mlp_ratio": 5},
    "transformers": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3},
}


@pytest.fixture
def shrunk(monkeypatch, tmp_path):
    """Makes a named model small, and gives it with a file of weights under which every block matters."""

    def shrink(name):
        named = NAMED_ENCODERS[name]
        monkeypatch.setitem(NAMED_ENCODERS, name, replace(named, arguments=named.arguments | SMALL[named.library]))
        torch.manual_seed(0)
        model = load_model(EncoderSettings(name), None, pretrained=False).model.eval().requires_grad_(False)
        for key, weight in model.named_parameters():
            weight += 1 if key.endswith("gamma") else 0.02 * torch.randn_like(weight)
        if named.library == "transformers":
            model.save_pretrained(tmp_path / "saved")
            return model, shutil.copy(tmp_path / "saved/model.safetensors", tmp_path / "w.safetensors")
        save_file(model.state_dict(), tmp_path / "w.safetensors")
        return model, tmp_path / "w.safetensors"

    return shrink


@pytest.fixture
def tiles(tissue):
    return lambda count, size=224: torch.from_numpy(
        np.stack([tissue[n : n + size, 2 * n : 2 * n + size] for n in np.arange(count) * (256 // count)])
    )


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def from_hub(hub_id):
    try:
        return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors"]))
    except Exception as error:
        pytest.skip(f"{hub_id} cannot be downloaded ({type(error).__name__})")


def make(name="resnet50", device=CPU.memory, **settings):
    return Encoder(EncoderSettings(str(name), **settings), Device(device, kernels=False))


def normalised(images, preprocessing):
    return ((images / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)).permute(0, 3, 1, 2)


def assert_close(features, expected, tolerance=0.005):
    torch.testing.assert_close(features.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", sorted(NAMED_ENCODERS.keys() - {"resnet50"}))
def test_named_architectures_have_their_published_size(name):
    millions, width, prefix_tokens = PUBLISHED[name]
    with torch.device("meta"):
        network = load_model(EncoderSettings(name), None, pretrained=False)
        side = network.preprocessing.crop or network.preprocessing.size
        features = network.with_pooling(network.pooling).eval()(torch.empty(2, 3, side, side))
    assert sum(weight.numel() for weight in network.model.parameters()) / 1e6 == pytest.approx(millions, rel=0.005)
    assert (features.shape[1], NAMED_ENCODERS[name].width, network.prefix_tokens) == (width, width, prefix_tokens)
    assert len(transformer_blocks(network.model)) >= (6 if "ctranspath" in name else 12)


def test_names_and_default_tiles():
    found = [find_named(EncoderSettings(name)).name for name in ("UNI2-h", "uni_v2", "hoptimus0", "paige-ai/Virchow2")]
    assert found == ["uni2-h", "uni2-h", "h-optimus-0", "virchow2"]
    sizes = [default_tiles(EncoderSettings(name)) for name in ("UNI", "virchow2", "CTransPath", "resnet50", "resnet18")]
    assert sizes == [{"size": 256, "mpp": 0.5}, {"size": 224, "mpp": 0.5}, {"size": 256, "mpp": 1}, {}, {}]
    assert [find_named(EncoderSettings(name)).name for name in ("conch_v1", "conch_v15", "conch1_5")] == [
        *("conch", "conch-v1.5", "conch-v1.5")
    ]
    assert not any(find_named(EncoderSettings(name)) for name in ("MahmoodLab/hest-bench", "owkin/phikon", ""))
    assert [row["name"] for row in listing()] == list(NAMED_ENCODERS)


def test_the_catalogue_loads_no_model_library():
    code = "import sys, tilestream.encoders.catalogue; sys.exit(bool({'torch', 'timm'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_registers_are_left_out_of_the_mean(shrunk, tiles, offline):
    model, weights = shrunk("virchow2")
    encoder = make("Virchow2", weights=weights.parent)
    tokens = model.forward_features(normalised(tiles(2), encoder.preprocessing))
    assert_close(encoder(tiles(2)), torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1))
    assert_close(make("virchow2", weights=weights, token_pooling="cls")(tiles(2)), tokens[:, 0])
    expected = {"name": "virchow2", "pooling": "cls+mean", "filter": "bicubic", "licence": "CC BY-NC-ND 4.0"}
    assert encoder.describe().items() >= (expected | {"trained_on": ["Memorial Sloan Kettering", "others"]}).items()


def test_gigapath_sees_the_centre_of_its_tile(shrunk, tiles):
    model, weights = shrunk("gigapath")
    encoder, images = make("gigapath", weights=weights), tiles(2, 256)
    assert_close(encoder(images), model(normalised(images[:, 16:240, 16:240], encoder.preprocessing)))
    assert (encoder.describe()["size"], encoder.describe()["crop"]) == (256, 224)


def test_weights_in_dinov2s_own_layout(shrunk, tiles, tmp_path):
    model, weights = shrunk("openmidnight")
    renames = {"reg_token": "register_tokens", "mlp.fc1": "mlp.w12", "mlp.fc2": "mlp.w3"}
    theirs = model.state_dict() | {"mask_token": torch.zeros(1, 48), "cls_token": model.cls_token - 1}
    theirs["pos_embed"] = torch.cat([torch.ones(1, 1, 48), model.pos_embed], 1)
    for ours, other in renames.items():
        theirs = {key.replace(ours, other): value for key, value in theirs.items()}
    torch.save(theirs, tmp_path / "teacher.pt")
    assert_close(*(make("openmidnight", weights=file)(tiles(1)) for file in (weights, tmp_path / "teacher.pt")))


def test_a_named_transformers_model_needs_only_its_weights(shrunk, tiles, tmp_path, offline):
    model, weights = shrunk("midnight")
    tokens = model(normalised(tiles(2), NAMED_ENCODERS["midnight"].preprocessing)).last_hidden_state
    encoders = [make("midnight", weights=path) for path in (weights, tmp_path / "saved")]
    for encoder in encoders:
        assert_close(encoder(tiles(2)), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    assert encoders[0].describe() == encoders[1].describe()


@pytest.mark.parametrize("name", ["uni", "phikon", "phikon-v2", "test_vit"])
def test_weights_load_whole_or_not_at_all(shrunk, tmp_path, name):
    whole = (shrunk(name)[0] if name in NAMED_ENCODERS else timm.create_model(name)).state_dict()
    key = next(key for key in whole if key.endswith(("norm1.bias", "layernorm_before.bias")))
    for damaged, message in [
        ({other: value for other, value in whole.items() if other != key}, "1 missing"),
        (whole | {f"{key}2": torch.ones(1)}, "1 unexpected"),
        (whole | {key: torch.ones(1)}, "cannot load"),
        (whole | {key: Path()}, "never unpickled"),
    ]:
        torch.save(damaged, tmp_path / "damaged.pt")
        with pytest.raises(ts.InputError, match=message):
            make(name, weights=tmp_path / "damaged.pt")


def test_a_siblings_weights_are_refused(shrunk):
    shrunk("kaiko-vits8")
    with pytest.raises(ts.InputError, match="patch_embed"):
        make("kaiko-vits8", weights=shrunk("kaiko-vits16")[1])


def test_timm_models_are_described_as_in_earlier_runs(tiny_weights):
    assert make("test_resnet", weights=tiny_weights).describe().keys() == {
        *("name", "weights_sha256", "pooling", "size", "filter", "mean", "std", "probe")
    }


def test_a_folder_saved_by_timm(tmp_path, tiles, offline):
    model = timm.create_model("test_vit").eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    model.reset_classifier(0)
    for encoder in make(tmp_path), make("hf-hub:someone/vit", weights=tmp_path):
        assert_close(encoder(tiles(1, 160)), model(normalised(tiles(1, 160), encoder.preprocessing)))


@pytest.mark.parametrize("hub_id", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_a_hub_model_agrees_with_transformers_pipeline(tmp_path, slide_file, hub_id):
    folder = from_hub(hub_id)
    encoder, tile = make(hub_id), Image.fromarray(ts.open_slide(slide_file).read(600, 500, 300, 300).numpy())
    size, filter = encoder.preprocessing.size, Image.Resampling[encoder.preprocessing.filter.upper()]
    images = torch.from_numpy(np.array(tile.resize((size, size), filter)))[None]
    tokens = transformers.pipeline("image-feature-extraction", hub_id, device="cpu")(tile, return_tensors=True)
    assert torch.cosine_similarity(encoder(images).float(), tokens[:, 0]) > 0.9999
    local = make(folder, pooling="mean")
    assert torch.cosine_similarity(local(images).float(), tokens[:, 1:].mean(1)) > 0.9999
    assert local.describe()["weights_sha256"] == encoder.describe()["weights_sha256"]


def test_other_kinds_of_transformers_model(tmp_path, tiles, offline):
    small = SMALL["transformers"] | {"intermediate_size": 32}
    resnet = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1]))
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=small, vision_config=small))
    registers = transformers.AutoModel.from_config(transformers.Dinov2WithRegistersConfig(**SMALL["transformers"]))
    for model, processor, pooling, embed in [
        (resnet, transformers.ConvNextImageProcessor(size=224), "auto", lambda x: resnet(x).pooler_output.flatten(1)),
        (clip, transformers.CLIPImageProcessor(), "auto", lambda x: clip.get_image_features(x).pooler_output),
        (registers, transformers.ViTImageProcessor(), "mean", lambda x: registers(x).last_hidden_state[:, 5:].mean(1)),
    ]:
        model.eval().save_pretrained(folder := tmp_path / type(model).__name__)
        processor.save_pretrained(folder)
        encoder = make(folder, pooling=pooling)
        images = tiles(1, encoder.preprocessing.size)
        assert_close(encoder(images), embed(processor(images.numpy(), return_tensors="pt").pixel_values))


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoModel": "code.Model"}}))
    (tmp_path / "code.py").write_text("raise SystemExit")
    with pytest.raises(ts.InputError, match="never run"):
        make(tmp_path)


@pytest.mark.parametrize(("name", "page"), [("UNI", "MahmoodLab/UNI"), ("someone/model", "someone/model")])
def test_a_gated_model_says_how_to_get_access(monkeypatch, name, page):
    def refuse(*_, **__):
        raise OSError("cannot download") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", refuse)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(ts.InputError, match=f"is gated; .*huggingface.co/{page}, .*hf auth login.*HF_TOKEN.*--weights"):
        make(name)


def test_a_missing_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for path in ("models/moco", "./moco", "a/b/c"):
        with pytest.raises(ts.InputError, match="there is no checkpoint"):
            make(path)


OWN_CODE = """
from torch import nn
def colours(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
def centred(): return colours(), {"input_size": 32, "mean": [0.5] * 3, "std": [0.25] * 3}
def unpooled(): return nn.Identity()
def nothing(): pass
"""


def test_a_function_of_the_users_own(tmp_path, slide_file, monkeypatch):
    (tmp_path / "own_models.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    for out, encoder in ("plain", "own_models:colours"), ("centred", f"{tmp_path}/own_models.py:centred"):
        assert tilestream("embed", slide_file, "--out", tmp_path / out, "--encoder", encoder).status == 0
    plain, centred = (ts.open_run(tmp_path / out) for out in ("plain", "centred"))
    np.testing.assert_allclose(centred.features("scene"), (plain.features("scene") - 0.5) / 0.25, atol=0.02)
    assert centred.info["encoder"].items() >= {"name": "own_models.py:centred", "size": 32}.items()
    for function, message in {
        "unpooled": "one row for each tile",
        "nothing": "returned NoneType",
        "x": "no attr",
    }.items():
        with pytest.raises(ts.InputError, match=message):
            make(f"own_models:{function}")(torch.zeros(1, 8, 8, 3, dtype=torch.uint8))


def test_a_module_travels_in_its_settings(tiles, torch_device):
    module = nn.Sequential(nn.Conv2d(3, 8, 16), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    settings = pickle.loads(pickle.dumps(EncoderSettings(module=module, input_size=32, mean=(0.5,) * 3)))
    encoder = Encoder(settings, Device(torch_device, kernels=False))
    assert_close(encoder(tiles(3, 32).to(torch_device)), module.eval()(normalised(tiles(3, 32), encoder.preprocessing)))
    assert (encoder.describe()["name"], encoder.preprocessing.size, settings.module.training) == (
        "Sequential",
        32,
        True,
    )


@pytest.mark.filterwarnings("error:the encoder runs uncompiled")
@pytest.mark.parametrize("name", ["uni", "phikon-v2"])
def test_features_do_not_depend_on_the_batch_or_the_device(shrunk, tiles, torch_device, name):
    weights = shrunk(name)[1]
    encoder, images = make(name, torch_device, weights=weights), tiles(256).to(torch_device)
    whole = encoder(images, 256)
    assert_close(whole[:7], make(name, weights=weights)(images[:7].cpu()), 0.03)
    for count, pad_to in (1, 0), (7, 0), (7, 256):
        assert_close(encoder(images[:count], pad_to), whole[:count], 0.03)


class LimitedMemory(nn.Module):
    def __init__(self, largest_batch):
        super().__init__()
        self.largest_batch = largest_batch

    def forward(self, x):
        self.log(len(x))
        if len(x) > self.largest_batch:
            raise torch.OutOfMemoryError
        return x.mean((2, 3))


def test_a_batch_that_does_not_fit_is_halved_for_the_rest_of_the_job(tiles, torch_device, monkeypatch):
    monkeypatch.setattr(LimitedMemory, "log", (sizes := []).append, raising=False)
    encoder, images = make(device=torch_device, module=LimitedMemory(5)), tiles(16, 8).to(torch_device)
    for _ in range(2):
        assert_close(encoder(images, 16), images.float().mean((1, 2)) / 255)
    assert sizes == [16, 8] + [4] * 8
    with pytest.raises(ts.InputError, match="does not fit"):
        make(device=torch_device, module=LimitedMemory(0))(images)


@pytest.mark.parametrize("name", ["uni", "h-optimus-0", "virchow2", "midnight"])
def test_the_faster_layers_compute_the_same(shrunk, tiles, name):
    encoder = make(name, weights=shrunk(name)[1])
    expected = encoder(tiles(2))
    encoder._model.use_faster_layers()
    assert not any(type(layer) is nn.Conv2d for layer in encoder._model.model.modules())
    assert_close(encoder(tiles(2)), expected, 0.002)


def compiled_with(backend, encoder, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda *a, real=torch.compile, **k: real(*a, **k, backend=backend))
    encoder._model.compile()
    return encoder._model


@pytest.fixture
def fp8_anywhere(monkeypatch):
    """Recent versions of PyTorch multiply e4m3 on the CPU too, slowly."""

    def require_support(device):
        if not device.is_cuda and torch.__version__ < "2.12":
            pytest.skip("scaled_mm has no CPU form in this PyTorch")

    monkeypatch.setattr(fp8, "require_support", require_support)


@pytest.mark.parametrize(("name", "precision"), [("uni", "auto"), ("uni", "fp8"), ("midnight", "fp8")])
def test_one_block_is_compiled_for_all(shrunk, tiles, monkeypatch, fp8_anywhere, name, precision):
    graphs, encoder = [], make(name, weights=shrunk(name)[1], precision=precision)
    compiled_with(lambda graph, _: graphs.append(graph) or graph, encoder, monkeypatch)
    for count, pad_to in (2, 2), (1, 2), (3, 0):
        encoder(tiles(count), pad_to)
    assert len(graphs) == 1


def test_without_a_compiler_it_warns_once_and_runs(shrunk, tiles, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    encoder = make("uni", weights=shrunk("uni")[1])
    expected, forward = encoder(tiles(2)), compiled_with(no_compiler, encoder, monkeypatch)
    with pytest.warns(UserWarning, match="uncompiled.*Failed to find C compiler") as warned:
        for _ in range(2):
            assert_close(forward(tiles(2), 2), expected)
    assert sum("uncompiled" in str(warning.message) for warning in warned) == 1


@pytest.mark.filterwarnings("error:the encoder runs uncompiled")
@pytest.mark.parametrize("name", ["virchow2", "phikon-v2"])
def test_fp8_is_close_and_does_not_depend_on_the_first_tiles(shrunk, tiles, torch_device, fp8_anywhere, name):
    if torch_device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    weights, images = shrunk(name)[1], tiles(4).to(torch_device)
    first, second = (make(name, torch_device, weights=weights, precision="fp8") for _ in range(2))
    first(torch.zeros_like(images), 4)
    assert first.cosines == []
    second(255 - images, 4)
    assert torch.equal(first(images, 4), second(images, 4))
    assert (first.precision, 0.99 < np.mean(first.cosines) < 1) == ("fp8", True)


def test_fp8_on_real_weights_and_tiles(real_data, fp8_anywhere):
    encoder = make(from_hub("facebook/dinov2-small"), precision="fp8", input_size=224)
    files = sorted(real_data.glob("lung-tiles/*/*"))[::100]
    encoder(torch.from_numpy(np.stack([Image.open(file) for file in files])))
    assert np.mean(encoder.cosines) > 0.99


def test_fp8_that_is_not_precise_enough_stops_the_job(shrunk, tiles, fp8_anywhere, monkeypatch):
    monkeypatch.setattr(fp8, "_HEADROOM", 1e-3)
    with pytest.raises(ts.InputError, match=r"not precise enough for uni.*first 2 tiles.*below 0\.99"):
        make("uni", weights=shrunk("uni")[1], precision="fp8")(tiles(2))


def test_fp8_is_refused_where_it_cannot_run(monkeypatch, tiny_weights, tiles):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    for device, message in ("cpu", "not the CPU"), ("cuda", r"not 8\.0"):
        with pytest.raises(ts.InputError, match=message):
            make("uni", torch.device(device), precision="fp8")
    monkeypatch.setattr(fp8, "require_support", lambda device: None)
    with pytest.raises(ts.InputError, match="has none"):
        make("test_resnet", weights=tiny_weights, precision="fp8")(tiles(1))


@pytest.mark.parametrize("name", ["uni", "phikon-v2"])
def test_the_probe_is_the_same_in_every_precision_and_on_every_device(shrunk, torch_device, fp8_anywhere, name):
    weights = shrunk(name)[1]
    expected = make(name, weights=weights).describe()["probe"]
    for precision in ("float32", "float16", "bfloat16", "fp8"):
        assert same_output(make(name, torch_device, weights=weights, precision=precision).describe()["probe"], expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_probe_notices_a_change_of_direction_or_scale(seed):
    features, noise = np.random.default_rng(seed).normal(size=(2, 2, 384)).astype(np.float32)
    stored = summarise_output(features)
    assert same_output(stored, summarise_output(features + 0.005 * noise))
    assert same_output(stored, None)
    for changed in (features + 0.1 * noise, 1.05 * features, features[:, ::-1], 0 * features, np.nan * features):
        assert not same_output(stored, summarise_output(changed))


def test_the_probe_never_changes_because_runs_store_it():
    assert zlib.crc32(probe_images(64).tobytes()) == 1989114195
    assert summarise_output(np.arange(8, dtype=np.float32)).startswith("AACAwQAAAAAAAAAAAACAwAAA")


class Only24Pixels(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        if x.shape[-1] != 24:
            raise LookupError("the model has no positions for this size")
        return self.gain * x.mean((2, 3))


def test_the_probe_has_the_size_that_the_model_is_given():
    probes = [make(module=Only24Pixels(gain)).describe(24)["probe"] for gain in (1, 2)]
    assert same_output(probes[0], summarise_output(probe_images(24).mean((1, 2), dtype=np.float32) / 255))
    assert not same_output(*probes)
    assert make(module=Only24Pixels(1), input_size=24).describe(300)["probe"] == probes[0]
    assert "probe" not in make(module=Only24Pixels(1)).describe()


@pytest.mark.parametrize(("offset", "fault"), [(0, None), (3e3, "have a cosine"), (1e5, "overflows")])
def test_float16_falls_back_to_autocast_where_it_differs(shrunk, tiles, torch_device, recwarn, offset, fault):
    model, weights = shrunk("uni")
    model.pos_embed += offset  # layer norm removes it, but float16 cannot hold the residual stream beside it
    save_file(model.state_dict(), weights)
    encoder, images = make("uni", torch_device, weights=weights, precision="float16", no_compile=True), tiles(3)
    encoder(torch.zeros_like(images).to(torch_device))
    expected = model(normalised(images, encoder.preprocessing))
    for _ in range(2):
        assert torch.cosine_similarity(encoder(images.to(torch_device), 3).float().cpu(), expected).min() > 0.999
    warned = [str(each.message) for each in recwarn if "under autocast" in str(each.message)]
    assert [fault in message for message in warned] == ([True] if fault else [])
    assert next(encoder._model.model.parameters()).dtype == (torch.float32 if fault else torch.float16)


@pytest.mark.parametrize("precision", ["float16", "fp8"])
def test_a_late_overflow_falls_back_for_that_batch_and_all_later_ones(
    shrunk, tiles, torch_device, fp8_anywhere, monkeypatch, precision
):
    if precision == "fp8" and torch_device.type == "cuda":
        pytest.skip("not every GPU has FP8")
    monkeypatch.setattr(Device, "automatic_precision", lambda *_: "float16")
    model, weights = shrunk("uni")
    # Only a saturated green tile takes the sum of this token value and its position beyond float16's range.
    model.patch_embed.proj.weight[0] = torch.tensor([-1.0, 2.0, -1.0])[:, None, None] * 5
    model.pos_embed[..., 0] = 58_000
    save_file(model.state_dict(), weights)
    encoder = make("uni", torch_device, weights=weights, precision=precision, input_size=32, no_compile=True)
    ordinary, green = tiles(64, 32), torch.tensor([0, 255, 0], dtype=torch.uint8).expand(2, 32, 32, 3)
    with warnings.catch_warnings(action="error"):
        encoder(ordinary.to(torch_device))
    assert len(encoder.cosines) == 64

    batches = green, ordinary[:2], green
    pending = [encoder.submit(images.to(torch_device)) for images in batches[:2]]
    with pytest.warns(UserWarning, match="under autocast.*overflows") as warned:
        features = [result() for result in pending] + [encoder(green.to(torch_device))]
    assert len(warned) == 1
    model.set_input_size(img_size=(32, 32))
    for images, found in zip(batches, features, strict=True):
        assert_close(found, model(normalised(images, encoder.preprocessing)))


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "float16"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_bfloat16_is_not_chosen_before_ampere(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    gpu = Device(torch.device("cuda"), kernels=True)
    assert (gpu.automatic_precision("bfloat16"), gpu.automatic_precision("float16")) == (expected, "float16")


@pytest.mark.parametrize("name", ["resnet50", "gigapath", "midnight"])
def test_load_encoder_gives_the_features_of_embed(shrunk, tmp_path, tissue, torch_device, name):
    if name == "resnet50":
        torch.manual_seed(0)
        save_file(timm.create_model(name, zero_init_last=False).state_dict(), weights := tmp_path / "w.safetensors")
    else:
        weights = shrunk(name)[1]
    slide = write_slide(tmp_path / "small.svs", tissue[:256, :512], mpp=0.5)
    run = ts.embed(slide, tmp_path / "run", name, weights=weights, device="cpu", workers=0, max_background=1)
    expected = torch.from_numpy(run.features("small")).float()

    encoder = load_encoder(name, str(weights), device=torch_device)
    (resized,) = encoder.stream(slide, max_background=1)
    (plain,) = ts.TileStream(slide, run.info["settings"]["size"], device="cpu", max_background=1)
    transformed = torch.stack(
        [encoder.transform(Image.fromarray(tile).convert("RGBA")) for tile in plain.images.numpy()]
    )
    for images in resized.images, plain.images, transformed:
        assert (encoder(images).cpu() - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
def test_a_loaded_encoder_resizes_as_pillow_does(tiny_weights, tiles, filter):
    encoder = load_encoder("test_resnet", tiny_weights, input_size=40, device="cpu")
    encoder.preprocessing = replace(encoder.preprocessing, filter=filter)
    encoder.transform, encoder.backbone = replace(encoder.transform, preprocessing=encoder.preprocessing), nn.Identity()
    expected = np.array(Image.fromarray(tiles(1)[0].numpy()).resize((40, 40), Image.Resampling[filter.upper()]))
    assert_close(encoder(tiles(1)), normalised(torch.from_numpy(expected)[None], encoder.preprocessing), 0.02)

    # Sharp edges overshoot, and Pillow clips them between its two passes.
    edges = np.random.default_rng(0).choice(np.uint8([0, 255]), (46, 50, 3))
    expected = np.array(Image.fromarray(edges).resize((40, 40), Image.Resampling[filter.upper()]))
    error = encoder._resize(torch.from_numpy(edges)[None])[0].numpy().astype(int) - expected
    assert np.abs(error).max() <= 1


def test_the_transform_makes_transparent_pixels_white(tiny_weights):
    transform = load_encoder("test_resnet", tiny_weights, input_size=0, device="cpu").transform
    image = Image.fromarray(np.uint8([[[0, 0, 0, 0], [10, 20, 30, 255]]]))
    assert transform(image).tolist() == [[[255, 255, 255], [10, 20, 30]]]
    with pytest.raises(ts.InputError, match="takes a PIL image"):
        transform(np.asarray(image))


def test_a_pickled_model_is_refused_with_a_remedy_that_exists(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    with pytest.raises(ts.InputError, match="only the model's state_dict"):
        load_encoder("test_resnet", tmp_path / "whole.pt", device="cpu")
    with pytest.raises(ts.InputError, match="a name or a path, not Linear"):
        load_encoder(nn.Linear(2, 2))


def test_a_loaded_encoder_can_be_fine_tuned_and_names_bad_input(tiny_weights, tiles):
    encoder = load_encoder("test_resnet", tiny_weights, device="cpu")
    assert not encoder.training and not encoder(tiles(2)).requires_grad
    encoder.requires_grad_()(tiles(2)).sum().backward()
    assert all(weight.grad is not None for weight in encoder.parameters())
    for images in tiles(2).float(), tiles(2).permute(0, 3, 1, 2), tiles(2).numpy():
        with pytest.raises(ts.InputError, match=r"uint8 tensor \[N, H, W, 3\]"):
            encoder(images)
    with pytest.raises(ts.InputError, match="no class token; leave out `pooling`"):
        load_encoder("test_resnet", tiny_weights, pooling="cls")


@pytest.mark.parametrize("size", [64, 72])
def test_a_named_vit_takes_tiles_of_any_size_unresized(shrunk, tiles, size):
    model, weights = shrunk("uni")
    encoder = make("uni", weights=weights, input_size=0)
    x = normalised(tiles(2, size), encoder.preprocessing)
    padded = nn.functional.pad(x, (0, -size % 16, 0, -size % 16))
    model.set_input_size(img_size=padded.shape[2:])
    assert_close(encoder(tiles(2, size)), model(padded))
