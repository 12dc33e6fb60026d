"""The table of encoders that are known by name. Importing this module loads no model library."""

import re
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal

from ..tiling.settings import TileSettings
from .settings import EncoderSettings, Pooling, Preprocessing


@dataclass(frozen=True, kw_only=True)
class NamedEncoder:
    name: str
    aliases: tuple[str, ...] = ()
    hub_id: str
    """It is empty if the weights are not on Hugging Face."""
    hub_id_is_alias: bool = True
    is_in_dataset: bool = False
    """Whether the repository is a dataset that holds the weights of several models."""
    download_hint: str = ""
    """Where to get the weights if they are not on Hugging Face."""
    weights_file: str = "pytorch_model.bin"
    """The file in the hub's repository. Its safetensors version is preferred if there is one."""
    library: Literal["timm", "transformers"] = "timm"
    architecture: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments of timm's `create_model`, with layers given by name, or of transformers' configuration."""
    custom_model: Literal["conch", "conch-v1.5", "keep", "ctranspath"] | None = None
    """The entry of `CUSTOM_MODELS` that adds layers to timm's model."""
    width: int
    """The number of features with the default `pooling`."""
    pooling: Pooling = "cls"
    tile_size: int = 224
    """The tile size in pixels, at `mpp` µm/px."""
    mpp: float = TileSettings.mpp
    preprocessing: Preprocessing
    precision: Literal["float32", "float16", "bfloat16"] = "float16"
    """The precision that it is usually run in. Only with float16 is the whole model converted to half precision."""
    licence: str
    gated: bool = False
    trained_on: tuple[str, ...]
    """The training cohorts. It is empty if they are not published."""


_IMAGENET = Preprocessing(224, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_BIOPTIMUS = Preprocessing(224, "bilinear", (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
_CLIP = Preprocessing(448, "bicubic", (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_KAIKO = Preprocessing(224, "bilinear", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_LUNIT = Preprocessing(224, "bicubic", (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464))

_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu", "init_values": 1e-5}
_NO_DERIVATIVES = "CC BY-NC-ND 4.0"

RESNET50 = NamedEncoder(
    name="resnet50",
    hub_id="timm/resnet50.tv_in1k",
    hub_id_is_alias=False,
    architecture="resnet50.tv_in1k",
    width=1024,
    pooling="auto",
    tile_size=256,
    preprocessing=replace(_IMAGENET, size=None),
    licence="BSD-3-Clause",
    trained_on=("ImageNet",),
)

_CTRANSPATH = NamedEncoder(
    name="ctranspath",
    hub_id="",
    hub_id_is_alias=False,
    download_hint="get ctranspath.pth from https://github.com/Xiyue-Wang/TransPath and give it as --weights, "
    "or use chief-ctranspath, which is the model that Trident calls ctranspath",
    architecture="swin_tiny_patch4_window7_224",
    custom_model="ctranspath",
    width=768,
    pooling="auto",
    tile_size=256,
    mpp=1.0,
    preprocessing=_IMAGENET,
    precision="float32",
    licence="GPL-3.0",
    trained_on=("TCGA", "PAIP"),
)

_FOUNDATION_MODELS = (
    NamedEncoder(
        name="uni",
        aliases=("uni_v1",),
        hub_id="MahmoodLab/UNI",
        architecture="vit_large_patch16_224",
        arguments={"init_values": 1e-5},
        width=1024,
        tile_size=256,
        preprocessing=_IMAGENET,
        licence=_NO_DERIVATIVES,
        gated=True,
        trained_on=("Mass General Brigham", "GTEx"),
    ),
    NamedEncoder(
        name="uni2-h",
        aliases=("uni2", "uni_v2"),
        hub_id="MahmoodLab/UNI2-h",
        architecture="vit_giant_patch14_224",
        arguments=_SWIGLU
        | {"embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 5.33334}
        | {"reg_tokens": 8, "no_embed_class": True},
        width=1536,
        tile_size=256,
        preprocessing=_IMAGENET,
        precision="bfloat16",
        licence=_NO_DERIVATIVES,
        gated=True,
        trained_on=("Mass General Brigham",),
    ),
    NamedEncoder(
        name="conch",
        aliases=("conch_v1",),
        hub_id="MahmoodLab/conch",
        architecture="vit_base_patch16_224",
        custom_model="conch",
        width=512,
        pooling="auto",
        tile_size=512,
        preprocessing=_CLIP,
        precision="float32",
        licence=_NO_DERIVATIVES,
        gated=True,
        trained_on=("Mass General Brigham", "PubMed Central", "others"),
    ),
    NamedEncoder(
        name="conch-v1.5",
        aliases=("conch_v15", "conch1_5", "conch1.5"),
        hub_id="MahmoodLab/conchv1_5",
        weights_file="pytorch_model_vision.bin",
        architecture="vit_large_patch16_224",
        arguments={"init_values": 1.0},
        custom_model="conch-v1.5",
        width=768,
        pooling="auto",
        tile_size=512,
        preprocessing=replace(_IMAGENET, size=448),
        licence=_NO_DERIVATIVES,
        gated=True,
        trained_on=("UNI's", "others"),
    ),
    NamedEncoder(
        name="virchow",
        aliases=("virchow-full",),
        hub_id="paige-ai/Virchow",
        architecture="vit_huge_patch14_224",
        arguments=_SWIGLU | {"mlp_ratio": 5.3375},
        width=2560,
        pooling="cls+mean",
        preprocessing=replace(_IMAGENET, filter="bicubic"),
        licence="Apache-2.0",
        gated=True,
        trained_on=("Memorial Sloan Kettering",),
    ),
    NamedEncoder(
        name="virchow2",
        hub_id="paige-ai/Virchow2",
        architecture="vit_huge_patch14_224",
        arguments=_SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4},
        width=2560,
        pooling="cls+mean",
        preprocessing=replace(_IMAGENET, filter="bicubic"),
        licence=_NO_DERIVATIVES,
        gated=True,
        trained_on=("Memorial Sloan Kettering", "others"),
    ),
    NamedEncoder(
        name="gigapath",
        aliases=("prov-gigapath",),
        hub_id="prov-gigapath/prov-gigapath",
        architecture="vit_giant_patch14_dinov2",
        arguments={"patch_size": 16},
        width=1536,
        tile_size=256,
        preprocessing=replace(_IMAGENET, size=256, filter="bicubic", crop=224),
        licence="Apache-2.0, with conditions",
        gated=True,
        trained_on=("Providence",),
    ),
    NamedEncoder(
        name="gigapath-flash",
        aliases=("prov-gigapath-flash",),
        hub_id="prov-gigapath/prov-gigapath-flash",
        architecture="vit_small_patch16_224",
        arguments=_SWIGLU | {"mlp_ratio": 2048 / 384},
        width=384,
        tile_size=256,
        preprocessing=replace(_IMAGENET, size=256, filter="bicubic", crop=224),
        licence="Apache-2.0",
        gated=True,
        trained_on=("GigaPath's, by distillation",),
    ),
    *(
        NamedEncoder(
            name=f"h-optimus-{version}",
            hub_id=f"bioptimus/H-optimus-{version}",
            architecture="vit_giant_patch14_reg4_dinov2",
            width=1536,
            preprocessing=_BIOPTIMUS,
            licence=licence,
            gated=True,
            trained_on=(),
        )
        for version, licence in enumerate(("Apache-2.0", _NO_DERIVATIVES))
    ),
    NamedEncoder(
        name="h0-mini",
        hub_id="bioptimus/H0-mini",
        architecture="vit_base_patch14_reg4_dinov2",
        arguments=_SWIGLU | {"mlp_ratio": 5.33334},
        width=768,
        preprocessing=replace(_BIOPTIMUS, filter="bicubic"),
        licence=_NO_DERIVATIVES,
        gated=True,
        trained_on=("TCGA", "H-optimus-0's, by distillation"),
    ),
    NamedEncoder(
        name="phikon",
        hub_id="owkin/phikon",
        hub_id_is_alias=False,  # Runs that loaded this id as a plain transformers model must still resume.
        library="transformers",
        architecture="vit",
        arguments={"layer_norm_eps": 1e-6},
        width=768,
        preprocessing=_IMAGENET,
        precision="float32",
        licence="Owkin non-commercial",
        trained_on=("TCGA",),
    ),
    NamedEncoder(
        name="phikon-v2",
        hub_id="owkin/phikon-v2",
        library="transformers",
        architecture="dinov2",
        arguments={"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
        | {"patch_size": 16, "image_size": 224},
        width=1024,
        preprocessing=_IMAGENET,
        precision="float32",
        licence="Owkin non-commercial",
        trained_on=("TCGA", "CPTAC", "GTEx", "others"),
    ),
    NamedEncoder(
        name="midnight",
        aliases=("midnight-12k",),
        hub_id="kaiko-ai/midnight",
        library="transformers",
        architecture="dinov2",
        arguments={"hidden_size": 1536, "num_hidden_layers": 40, "num_attention_heads": 24}
        | {"patch_size": 14, "image_size": 518, "use_swiglu_ffn": True},
        width=3072,
        pooling="cls+mean",
        preprocessing=_KAIKO,
        licence="MIT",
        trained_on=("TCGA",),
    ),
    NamedEncoder(
        name="openmidnight",
        hub_id="SophontAI/OpenMidnight",
        weights_file="teacher_checkpoint_load.pt",
        architecture="vit_giant_patch14_reg4_dinov2",
        width=1536,
        preprocessing=_IMAGENET,
        licence="Apache-2.0",
        gated=True,
        trained_on=("TCGA",),
    ),
    NamedEncoder(
        name="gpfm",
        hub_id="majiabo/GPFM",
        weights_file="GPFM.pth",
        architecture="vit_large_patch14_dinov2",
        width=1024,
        preprocessing=replace(_IMAGENET, filter="bicubic"),
        licence=_NO_DERIVATIVES,
        trained_on=("TCGA", "CPTAC", "GTEx", "others"),
    ),
    NamedEncoder(
        name="keep",
        hub_id="Astaxanthin/KEEP",
        weights_file="model.safetensors",
        architecture="vit_large_patch16_224",
        arguments={"init_values": 1e-5},
        custom_model="keep",
        width=768,
        pooling="auto",
        tile_size=256,
        preprocessing=replace(_IMAGENET, filter="bicubic"),
        licence="MIT",
        trained_on=("UNI's", "OpenPath", "Quilt-1M"),
    ),
    _CTRANSPATH,
    replace(
        _CTRANSPATH,
        name="chief-ctranspath",
        hub_id="MahmoodLab/hest-bench",
        is_in_dataset=True,
        download_hint="",
        weights_file="fm_v1/ctranspath/CHIEF_CTransPath.pth",
        licence="AGPL-3.0",
    ),
    *(
        NamedEncoder(
            name=f"lunit-vits{patch}",
            hub_id=f"1aurent/vit_small_patch{patch}_224.lunit_dino",
            architecture=f"vit_small_patch{patch}_224",
            width=384,
            preprocessing=_LUNIT,
            precision="float32",
            licence="Lunit non-commercial",
            trained_on=("TCGA",),
        )
        for patch in (8, 16)
    ),
    *(
        NamedEncoder(
            name=f"kaiko-{variant}",
            hub_id=f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms",
            architecture=architecture,
            width=width,
            tile_size=256,
            preprocessing=_KAIKO,
            precision="float32",
            licence="kaiko non-commercial",
            trained_on=("TCGA",),
        )
        for variant, architecture, width in (
            ("vits8", "vit_small_patch8_224", 384),
            ("vits16", "vit_small_patch16_224", 384),
            ("vitb8", "vit_base_patch8_224", 768),
            ("vitb16", "vit_base_patch16_224", 768),
            ("vitl14", "vit_large_patch14_reg4_dinov2", 1024),
        )
    ),
)

NAMED_ENCODERS = {named.name: named for named in (RESNET50, *_FOUNDATION_MODELS)}


def find_named(settings: EncoderSettings) -> NamedEncoder | None:
    """Find an encoder by its name, an alias or a foundation model's hub id. Case and hyphens are ignored."""
    if settings.module is not None:
        return None
    return _by_spelling().get(_normalised(settings.encoder))


def similar_names(name: str) -> list[str]:
    """Return the names of up to three named encoders that `name` may have been meant for, with the nearest first."""
    wanted, known = _normalised(name), _by_spelling()
    spellings = get_close_matches(wanted, known, len(known), cutoff=0.7)
    spellings += [_normalised(each) for each in NAMED_ENCODERS if len(wanted) >= 3 and wanted in _normalised(each)]
    return list(dict.fromkeys(known[spelling].name for spelling in spellings))[:3]


def _by_spelling() -> dict[str, NamedEncoder]:
    known = {}
    for named in NAMED_ENCODERS.values():
        for spelling in (named.name, *named.aliases, *([named.hub_id] if named.hub_id_is_alias else [])):
            known[_normalised(spelling)] = named
    return known


def default_tiles(settings: EncoderSettings) -> dict[str, Any]:
    """Return the `TileSettings` fields that a foundation model is used with. Other encoders set none."""
    named = find_named(settings)
    return {} if named is None or named is RESNET50 else {"size": named.tile_size, "mpp": named.mpp}


def listing() -> list[dict[str, str | float]]:
    """Return one row for each named encoder, for printing."""
    return [
        {
            "name": named.name,
            "width": named.width,
            "tile": named.tile_size,
            "mpp": named.mpp,
            "pooling": "mean" if named is RESNET50 else "own" if named.pooling == "auto" else named.pooling,
            "gated": "yes" if named.gated else "no",
            "licence": named.licence,
            "trained on": ", ".join(named.trained_on) or "not published",
            "source": named.hub_id or "--weights",
        }
        for named in NAMED_ENCODERS.values()
    ]


def _normalised(name: str) -> str:
    return re.sub("[-_]", "", name.casefold())
