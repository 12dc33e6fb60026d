"""What reaches an encoder: presets, input sizes, and weights from training checkpoints."""

import h5py
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import tilestream as ts
from tests.support.command import tilestream
from tilestream.core.devices import CPU
from tilestream.embedding.presets import resolve_encoder_settings, resolve_tile_settings
from tilestream.encoders.encoder import Encoder
from tilestream.encoders.settings import EncoderSettings
from tilestream.runs.exchange.exporters import LAYOUTS, Bag
from tilestream.runs.exchange.importers import read_tiles
from tilestream.tiling.settings import TileSettings

IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def make(name, **settings):
    return Encoder(EncoderSettings(str(name), **settings), CPU)


def assert_same_features(encoder, model, tissue):
    size, preprocessing = encoder.preprocessing.size, encoder.preprocessing
    images = torch.from_numpy(tissue[None, :size, :size].copy())
    x = transforms.Normalize(preprocessing.mean, preprocessing.std)(images.permute(0, 3, 1, 2) / 255)
    with torch.no_grad():
        torch.testing.assert_close(encoder(images).float(), model.eval()(x), atol=0.005, rtol=0.005)


@pytest.mark.parametrize("preset", ["trident", "clam"])
def test_presets_resize_resnet50s_tiles_as_their_tools_do(tmp_path, slide_file, preset):
    torch.manual_seed(0)
    model = timm.create_model("resnet50.tv_in1k", zero_init_last=False).eval()
    save_file(model.state_dict(), weights := tmp_path / "resnet.safetensors")
    (tmp_path / "tiles").mkdir()
    with h5py.File(tmp_path / "tiles/scene.h5", "w") as file:
        file.create_dataset("coords", data=[[600, 500]]).attrs["patch_size"] = 256
    command = "embed", slide_file, "--weights", weights, "--preset", preset, "--coords-from", tmp_path / "tiles"
    assert tilestream(*command, "--out", tmp_path / "run").status == 0

    tile = Image.fromarray(ts.open_slide(slide_file).read(600, 500, 256, 256).numpy())
    x = transforms.Compose([transforms.Resize(224), transforms.ToTensor(), IMAGENET])(tile)[None]
    with torch.no_grad():
        expected = model.forward_intermediates(x, indices=[3], intermediates_only=True)[0].mean((2, 3)).numpy()
    features = ts.open_run(tmp_path / "run").features("scene")
    assert np.linalg.norm(features - expected) < 0.005 * np.linalg.norm(expected)

    # Version 0.3.0 did not resize. Its runs are never continued with resized tiles.
    assert tilestream(*command, "--out", tmp_path / "old", "--input-size", 0).status == 0
    assert ts.open_run(tmp_path / "old").encoder["size"] is None
    result = tilestream(*command, "--out", tmp_path / "old")
    assert (result.status, "224" in result.err) == (2, True)


def test_the_trident_preset_cuts_the_tile_size_in_tridents_readme():
    sizes = dict.fromkeys(("uni_v1", "uni_v2", "gigapath", "kaiko-vitb8", "resnet50", "resnet18"), 256)
    sizes |= dict.fromkeys(
        ("virchow2", "phikon_v2", "hoptimus0", "hoptimus1", "h0-mini", "midnight12k", "openmidnight", "lunit-vits8"),
        224,
    )
    for name, size in sizes.items():
        assert resolve_tile_settings(TileSettings(), (), "trident", model=EncoderSettings(name)).size == size
    assert (
        resolve_tile_settings(TileSettings(size=512), {"size"}, "trident", model=EncoderSettings("virchow2")).size
        == 512
    )


def test_the_trident_preset_crops_lunits_tiles_as_timm_does():
    resize, crop, *_ = timm.data.create_transform(224, crop_pct=0.9).transforms
    encoder = Encoder(resolve_encoder_settings(EncoderSettings("lunit-vits8"), "trident"), CPU, pretrained=False)
    assert (encoder.preprocessing.size, encoder.preprocessing.crop) == (resize.size, crop.size[0])
    repeated = EncoderSettings.from_description(encoder.describe(), "lunit-vits8", None)
    assert Encoder(repeated, CPU, pretrained=False).preprocessing == encoder.preprocessing


def exported(tool, encoder, width, pooling=None, **record):
    geometry = {"slide_mpp": 0.5, "mpp": 0.5, "tile_side": 256, "width": 999, "height": 999, "bounds": None}
    record |= geometry | {"slide_id": "a", "mpp_source": "file"}
    features = np.ones((1, width), np.float16)
    return LAYOUTS[tool](Bag(record, {"mpp": 0.5}, encoder, np.zeros((1, 2), np.int64), features, pooling))


@pytest.mark.parametrize(
    ("encoder", "width", "pooling", "in_trident", "in_stamp"),
    [
        ("resnet50", 1024, "auto", "resnet50", "resnet50"),
        ("uni", 1024, "cls", "uni_v1", "uni"),
        ("uni", 1024, "mean", "uni-mean", "uni-mean"),
        ("uni_v2", 1536, None, "uni_v2", "uni2"),
        ("h-optimus-0", 1536, "cls", "hoptimus0", "h-optimus-0"),
        ("h-optimus-1", 1536, "cls", "hoptimus1", "h-optimus-1"),
        ("phikon-v2", 1024, "cls", "phikon_v2", "phikon-v2"),
        ("midnight", 1536, "cls", "midnight12k", "midnight"),
        ("gigapath", 1536, "cls", "gigapath", "gigapath"),
        ("virchow2", 2560, None, "virchow2", "virchow2-cls-mean"),
        ("virchow2", 1280, None, "virchow2-cls", "virchow2"),
        ("conch_v15", 768, None, "conch_v15", "conch1_5"),
    ],
)
def test_exports_use_each_tools_name_for_the_features(encoder, width, pooling, in_trident, in_stamp):
    assert f"20x_256px_0px_overlap/features_{in_trident}/a.h5" in exported("trident", encoder, width, pooling)
    assert list(exported("stamp", encoder, width, pooling)) == [f"{in_stamp}/a.h5"]


@pytest.mark.parametrize("tool", LAYOUTS)
def test_exports_say_that_a_filter_saw_the_slide(tmp_path, tool):
    for name, data in exported(tool, "uni", 1024, seen_by_filter=True).items():
        if name.endswith(".h5"):
            (tmp_path / "a.h5").write_bytes(data)
            assert read_tiles(tmp_path / "a.h5").known["seen_by_filter"]


def test_a_dinov2_teacher_runs_at_the_size_that_it_was_trained_at(tmp_path, tissue):
    name = "vit_small_patch14_reg4_dinov2"
    torch.manual_seed(0)
    model = timm.create_model(name, img_size=224, init_values=0.5)
    # DINOv2's own layout: a position for the class token, blocks in four chunks, and a head beside the backbone.
    theirs = {"mask_token": torch.zeros(1, 384)}
    for key, value in model.state_dict().items():
        part, _, rest = key.partition(".")
        chunked = f"blocks.{int(rest.split('.')[0]) // 3}.{rest}" if part == "blocks" else key
        theirs[chunked.replace("reg_token", "register_tokens")] = value
    theirs["pos_embed"] = torch.cat([torch.zeros(1, 1, 384), theirs["pos_embed"]], 1)
    teacher = {f"backbone.{key}": value for key, value in theirs.items()} | {"dino_head.mlp.0.bias": torch.ones(4)}
    torch.save({"teacher": teacher}, tmp_path / "teacher.pth")
    encoder = make(name, weights=tmp_path / "teacher.pth")
    assert encoder.preprocessing.size == 224
    assert_same_features(encoder, model, tissue)


@pytest.mark.parametrize(("trained_at", "input_size"), [(160, None), (96, None), (96, 192), (160, 64)])
def test_a_vits_input_size_comes_from_the_flag_or_its_weights(tmp_path, tissue, trained_at, input_size):
    model = timm.create_model("test_vit", img_size=trained_at, num_classes=0)
    save_file(model.state_dict(), tmp_path / "vit.safetensors")
    encoder = make("test_vit", weights=tmp_path / "vit.safetensors", input_size=input_size)
    size = input_size or trained_at
    assert encoder.preprocessing.size == size
    model.set_input_size(img_size=(size, size))
    assert_same_features(encoder, model, tissue)
    assert make("own", module=model).preprocessing.size == size


@pytest.mark.parametrize("trained_at", [160, 96])
def test_input_size_0_gives_a_timm_vit_the_tiles_as_they_are(tmp_path, slide_file, trained_at):
    model = timm.create_model("test_vit", img_size=trained_at, num_classes=0).eval()
    save_file(model.state_dict(), weights := tmp_path / "vit.safetensors")
    tiles = {"size": 128, "mpp": 2, "device": "cpu"}
    run = ts.embed(slide_file, tmp_path / "run", "test_vit", weights=weights, input_size=0, workers=0, **tiles)
    assert run.encoder["size"] is None and "probe" in run.encoder
    (batch,) = ts.TileStream(slide_file, **tiles)
    model.set_input_size(img_size=(128, 128))
    x = transforms.Normalize(run.encoder["mean"], run.encoder["std"])(batch.images.permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(run.features("scene"), model(x).detach(), atol=0.005, rtol=0.005)


@pytest.mark.parametrize("input_size", [0, 64])
def test_a_transformers_vit_takes_another_size_than_its_own(tmp_path, tissue, input_size):
    config = transformers.ViTConfig(hidden_size=48, num_hidden_layers=1, num_attention_heads=3, intermediate_size=8)
    model = transformers.ViTModel(config).eval()
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    images = torch.from_numpy(tissue[None, :64, :64].copy())
    expected = model(images.permute(0, 3, 1, 2) / 127.5 - 1, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(make(tmp_path, input_size=input_size)(images).float(), expected, atol=0.005, rtol=0.005)


def test_weights_with_another_patch_size_are_refused(tmp_path):
    save_file(timm.create_model("test_vit", patch_size=8).state_dict(), tmp_path / "vit.safetensors")
    with pytest.raises(ts.InputError, match="patch_embed"):
        make("test_vit", weights=tmp_path / "vit.safetensors")


@pytest.fixture
def dinov2_folder(tmp_path):
    config = transformers.Dinov2Config(hidden_size=48, num_hidden_layers=1, num_attention_heads=3, image_size=224)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dinov2")
    transformers.BitImageProcessor(size={"shortest_edge": 256}, crop_size=224).save_pretrained(tmp_path / "dinov2")
    return tmp_path / "dinov2"


def test_a_processors_crop_can_be_turned_off(dinov2_folder):
    for flags, expected in ({}, (256, 224)), ({"no_crop": True}, (224, None)), ({"input_size": 112}, (112, None)):
        preprocessing = make(dinov2_folder, **flags).preprocessing
        assert (preprocessing.size, preprocessing.crop) == expected


@pytest.mark.parametrize("kind", ["timm", "transformers", "module"])
def test_weights_load_from_under_a_prefix_if_exactly_one_set_fits(dinov2_folder, tiny_weights, kind):
    name, settings, plain = "test_resnet", {}, tiny_weights
    if kind == "transformers":
        name, plain = dinov2_folder, dinov2_folder / "model.safetensors"
    elif kind == "module":
        settings, plain = {"module": nn.Sequential(nn.Conv2d(3, 2, 1))}, dinov2_folder / "own.pt"
        torch.save(nn.Sequential(nn.Conv2d(3, 2, 1)).state_dict(), plain)
    tensors, file = timm.models.load_state_dict(str(plain)), dinov2_folder / "training.pt"
    expected = make(name, weights=plain, **settings).describe()

    def under(prefix):
        return {prefix + key: value for key, value in tensors.items()} | {"projection.weight": torch.ones(2)}

    for checkpoint in (
        under("backbone."),
        {"state_dict": under("module.encoder."), "epoch": 3},
        {"teacher": under("module.backbone."), "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    ):
        torch.save(checkpoint, file)
        assert make(name, weights=file, **settings).describe() == expected
    torch.save({"student": under("backbone."), "teacher": under("backbone.")}, file)
    with pytest.raises(ts.InputError, match=r"2 models that fit, under student\.backbone\. and teacher\.backbone\."):
        make(name, weights=file, **settings)
