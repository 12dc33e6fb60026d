"""The table of slide encoders, which make one vector from a slide's tile features. It loads no model library."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NamedSlideEncoder:
    name: str
    tile_encoder: str
    """The named encoder whose features it takes, at that encoder's own tile size and pooling."""
    hub_id: str = ""
    """It is empty if the weights are not on Hugging Face. All the repositories are gated."""
    download_hint: str = ""
    has_remote_code: bool = False
    revision: str | None = None
    """The commit of the repository that is used unless the user gives another."""
    licence: str = "CC BY-NC-ND 4.0"


SLIDE_ENCODERS: dict[str, tuple[NamedSlideEncoder, ...]] = {
    "feather": tuple(
        NamedSlideEncoder(name="feather", tile_encoder=ours, hub_id=f"MahmoodLab/abmil.base.{theirs}.pc108-24k")
        for ours, theirs in (("conch-v1.5", "conch_v15"), ("uni2-h", "uni_v2"), ("uni", "uni"))
    ),
    "chief": (
        NamedSlideEncoder(
            name="chief",
            tile_encoder="chief-ctranspath",
            download_hint="get CHIEF_pretraining.pth from https://github.com/hms-dbmi/CHIEF and give it as --weights",
            licence="AGPL-3.0",
        ),
    ),
    "titan": (
        NamedSlideEncoder(
            name="titan",
            tile_encoder="conch-v1.5",
            hub_id="MahmoodLab/TITAN",
            has_remote_code=True,
            revision="dac6773d9961cfc75503440676ff157a2c6e8d2e",
        ),
    ),
    "prism": (NamedSlideEncoder(name="prism", tile_encoder="virchow", hub_id="paige-ai/Prism", has_remote_code=True),),
}
"""Each name has one variant for each tile encoder that it was trained with."""
