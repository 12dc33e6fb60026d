"""The encoders with layers of their own, loaded from files with the published keys and compared with plain formulas."""

import re
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import tilestream as ts
from tests.encoders.test_encoders import make, normalised, tiles  # noqa: F401
from tilestream.core.devices import CPU
from tilestream.demo.slides import write_slide
from tilestream.encoders.catalogue import NAMED_ENCODERS
from tilestream.encoders.settings import EncoderSettings
from tilestream.encoders.sources import load_model

TOKEN = 48
SMALL_VIT = {"embed_dim": TOKEN, "depth": 2, "num_heads": 3}
SMALL_SWIN = {"depths": (2, 1, 2, 1), "embed_dim": 32, "num_heads": (1, 2, 4, 8)}


def random(**shapes):
    return {key.replace("__", "."): torch.randn(shape) * shape[-1] ** -0.5 for key, shape in shapes.items()}


def norms(**widths):
    parts = ("weight", 1), ("bias", 0)
    return {
        f"{name.replace('__', '.')}.{part}": centre + 0.1 * torch.randn(width)
        for name, width in widths.items()
        for part, centre in parts
    }


def prefixed(prefix, tensors):
    return {prefix + key: value for key, value in tensors.items()}


def norm(x, weights, name):
    return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-5)


def attend(query, keys, values):
    """One query [width] over tokens [N, T, width], head by head."""
    heads = zip(query.chunk(8, -1), keys.chunk(8, -1), values.chunk(8, -1), strict=True)
    return torch.cat([((k @ q / len(q) ** 0.5).softmax(1)[..., None] * v).sum(1) for q, k, v in heads], 1)


def vit(size, **arguments):
    return timm.create_model("vit_base_patch16_224", img_size=size, num_classes=0, **SMALL_VIT, **arguments).eval()


def conch_v15():
    trunk = vit(224, init_values=0.5)
    trunk.pos_embed.normal_()
    pool = random(query=(1, 768), to_q__weight=(768, 768), to_kv__weight=(1536, TOKEN), to_out__weight=(768, 768))
    pool |= norms(ln_q=768, ln_k=TOKEN)
    last = norms(ln_contrast=768)

    def features(x):
        table = trunk.pos_embed[0, 1:].reshape(1, 14, 14, TOKEN).permute(0, 3, 1, 2)
        table = functional.interpolate(table, scale_factor=(28.1 / 14, 28.1 / 14), mode="bicubic")
        patches = (trunk.patch_embed.proj(x) + table).flatten(2).transpose(1, 2)
        first = (trunk.cls_token + trunk.pos_embed[:, :1]).expand(len(x), 1, TOKEN)
        tokens = norm(trunk.norm(trunk.blocks(torch.cat([first, patches], 1))), pool, "ln_k")
        both, query = tokens @ pool["to_kv.weight"].T, norm(pool["query"][0], pool, "ln_q") @ pool["to_q.weight"].T
        return norm(attend(query, both[..., :768], both[..., 768:]) @ pool["to_out.weight"].T, last, "ln_contrast")

    return prefixed("trunk.", trunk.state_dict()) | prefixed("attn_pool_contrast.", pool) | last, features


def conch():
    trunk, last = vit(448), norms(ln_contrast=512)
    attn = random(q_proj_weight=(512, 512), k_proj_weight=(512, TOKEN), v_proj_weight=(512, TOKEN))
    attn |= random(in_proj_bias=(1536,), out_proj__weight=(512, 512), out_proj__bias=(512,))
    pool = random(query=(1, 512)) | norms(ln_q=512, ln_k=TOKEN) | prefixed("attn.", attn)

    def features(x):
        tokens, query = norm(trunk.forward_features(x), pool, "ln_k"), norm(pool["query"][0], pool, "ln_q")
        inputs = zip((query, tokens, tokens), "qkv", attn["in_proj_bias"].chunk(3), strict=True)
        pooled = attend(*(part @ attn[f"{name}_proj_weight"].T + bias for part, name, bias in inputs))
        return norm(pooled @ attn["out_proj.weight"].T + attn["out_proj.bias"], last, "ln_contrast")

    visual = prefixed("trunk.", trunk.state_dict()) | prefixed("attn_pool_contrast.", pool) | last
    visual |= random(proj_contrast=(512, 512), attn_pool_caption__query=(256, 8), ln_caption__weight=(8,))
    whole = prefixed("visual.", visual) | random(logit_scale=(1,), text__cls_emb=(8,), text_decoder__norm=(8,))
    return {"state_dict": prefixed("module.", whole)}, features


def keep():
    trunk, head = vit(224, init_values=0.5), nn.Sequential(nn.Linear(TOKEN, 768), nn.GELU(), nn.Linear(768, 768))
    visual = {f"visual.{key.replace('.gamma', '.weight')}": value for key, value in trunk.state_dict().items()}
    weights = visual | prefixed("visual_head.", head.state_dict()) | random(logit_scale=(1,), text__pooler=(8,))
    return weights, lambda x: (y := head(trunk(x))) / y.norm(dim=1, keepdim=True)


def ctranspath():
    swin = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0, **SMALL_SWIN)
    swin.patch_embed.proj = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 8, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        nn.Conv2d(8, 32, 1),
    )
    swin.patch_embed.proj[1].running_mean.normal_()
    # Old versions of timm downsample at the end of a stage, and store their buffers.
    old = {
        re.sub(r"layers\.(\d)\.downsample", lambda found: f"layers.{int(found[1]) - 1}.downsample", key): value
        for key, value in swin.state_dict().items()
    }
    old["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
    old["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49, dtype=torch.int64)
    return {"model": old}, swin.eval()


def gpfm():
    model = timm.create_model("vit_large_patch14_dinov2", img_size=224, init_values=0.5, **SMALL_VIT).eval()
    return {"state_dict": model.state_dict()}, model


def swiglu(architecture, ratio):
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU, "init_values": 0.5}
    return timm.create_model(architecture, num_classes=0, mlp_ratio=ratio, **layers, **SMALL_VIT).eval()


def virchow():
    model = swiglu("vit_huge_patch14_224", 5.3375)
    return model.state_dict(), lambda x: torch.cat([(t := model.forward_features(x))[:, 0], t[:, 1:].mean(1)], 1)


def gigapath_flash():
    model = swiglu("vit_small_patch16_224", 2048 / 384)
    return model.state_dict(), lambda x: model(x[..., 16:240, 16:240])


IMAGENET = (0.485, 0.456, 0.406)
# The reference, the input size, the mean, and the side of a tile in micrometres.
PUBLISHED = {
    "conch-v1.5": (conch_v15, 448, IMAGENET, 256),
    "conch": (conch, 448, (0.48145466, 0.4578275, 0.40821073), 256),
    "keep": (keep, 224, IMAGENET, 128),
    "ctranspath": (ctranspath, 224, IMAGENET, 256),
    "chief-ctranspath": (ctranspath, 224, IMAGENET, 256),
    "gpfm": (gpfm, 224, IMAGENET, 112),
    "virchow": (virchow, 224, IMAGENET, 112),
    "gigapath-flash": (gigapath_flash, 256, IMAGENET, 128),
}


@pytest.fixture
def published(monkeypatch, tmp_path):
    """Makes a named model small, and returns a file with the published keys and the features that it must give."""

    def write(name):
        named = NAMED_ENCODERS[name]
        small = SMALL_SWIN if "ctranspath" in name else SMALL_VIT
        monkeypatch.setitem(NAMED_ENCODERS, name, replace(named, arguments=named.arguments | small))
        torch.manual_seed(0)
        weights, features = PUBLISHED[name][0]()
        file = tmp_path / ("model.safetensors" if name == "keep" else "weights.bin")
        (save_file if name == "keep" else torch.save)(weights, file)
        return file, features

    with torch.no_grad():
        yield write


@pytest.mark.parametrize(
    ("name", "part", "count"),
    [
        ("conch-v1.5", "", 306_109_184 + (28**2 - 14**2) * 1024),
        ("conch", "trunk", 86_250_240),
        ("ctranspath", "", 27_520_038),
    ],
)
def test_exact_parameter_counts(name, part, count):
    with torch.device("meta"):
        model = load_model(EncoderSettings(name), None, pretrained=False).model
    assert sum(weight.numel() for weight in model.get_submodule(part).parameters()) == count


@pytest.mark.parametrize("name", PUBLISHED)
def test_embed_gives_the_published_models_features_at_its_own_tile_size(published, tissue, tmp_path, name):
    (file, features), (_, size, mean, microns) = published(name), PUBLISHED[name]
    slide = write_slide(tmp_path / "small.svs", tissue[:512, :512], mpp=0.5)
    run = ts.embed(slide, tmp_path / "run", name, weights=file, device="cpu", workers=0, max_background=1)
    record, preprocessing = run.record("small"), NAMED_ENCODERS[name].preprocessing
    assert (record["tile_side"] * 0.5, run.encoder["size"], run.encoder["mean"]) == (microns, size, list(mean))
    options = {"size": run.info["settings"]["size"], "mpp": run.info["settings"]["mpp"], "max_background": 1}
    (batch,) = ts.TileStream(slide, resize_to=size, filter=preprocessing.filter, device="cpu", **options)
    expected = features(normalised(batch.images, preprocessing))
    assert (torch.from_numpy(run.features("small")) - expected).norm() < 0.001 * expected.norm()


@pytest.mark.parametrize("name", ["conch-v1.5", "conch", "keep", "ctranspath"])
def test_a_missing_or_unknown_tensor_is_refused(published, tmp_path, name):
    published(name)
    whole = PUBLISHED[name][0]()[0]
    whole = whole.get("state_dict") or whole.get("model") or whole
    key = next(key for key in whole if key.endswith("norm1.bias"))
    for damaged, message in [
        ({other: value for other, value in whole.items() if other != key}, "1 missing"),
        (whole | {f"{key}2": torch.ones(1)}, "1 unexpected"),
    ]:
        torch.save(damaged, tmp_path / "damaged.pt")
        with pytest.raises(ts.InputError, match=message):
            make(name, weights=tmp_path / "damaged.pt")


@pytest.mark.filterwarnings("ignore::UserWarning:timm")
@pytest.mark.parametrize("name", ["conch-v1.5", "conch", "keep", "ctranspath"])
def test_half_precision_and_other_input_sizes(published, tiles, torch_device, name):  # noqa: F811
    file, images = published(name)[0], tiles(2, 128)
    expected = make(name, weights=file, input_size=128)(images).float()
    half = make(name, torch_device, weights=file, input_size=128, precision="float16", no_compile=True)
    assert torch.cosine_similarity(half(images.to(torch_device)).float().cpu(), expected).min() > 0.999
    assert make(name, weights=file, input_size=0)(tiles(2, 256)).shape == expected.shape


def test_where_the_weights_come_from(published, monkeypatch):
    file, asked = published("chief-ctranspath")[0], []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a, **k: asked.append((*a, k)) or str(file))
    ts.load_encoder("chief-ctranspath", device=CPU.memory)
    assert asked == [("MahmoodLab/hest-bench", "fm_v1/ctranspath/CHIEF_CTransPath.pth", {"repo_type": "dataset"})]
    with pytest.raises(ts.InputError, match=r"not on Hugging Face.*--weights, or use chief-ctranspath"):
        make("ctranspath")
    with pytest.raises(ts.InputError, match="layers of its own; leave out --pooling"):
        make("keep", weights=published("keep")[0], pooling="mean")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("conch15x", "use conch-v1.5 or conch,"),
        ("Virchow3", "use virchow or virchow2,"),
        ("chief", "slide encoder; embed with --encoder chief-ctranspath"),
        ("TITAN", "--encoder conch-v1.5, and then run `tilestream pool RUN --method titan`"),
        ("kaiko", "use kaiko-vit"),
        ("convnext_tinny", "use convnext_tiny"),
        ("musk", "'musk'; give a name from `tilestream encoders`"),
    ],
)
def test_an_unknown_name_gets_the_nearest_ones(name, message):
    with pytest.raises(ts.InputError, match=message):
        make(name)
