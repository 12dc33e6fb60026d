"""Writes a slide's tiles as Trident, CLAM and STAMP lay them out."""

import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Indices
from ...encoders.catalogue import find_named
from ...encoders.settings import EncoderSettings
from ...tiling.grid import trident_magnification
from ..run import Record, require_level0
from .importers import OUR_ATTRIBUTE, OUR_SIZE

# STAMP refuses files that claim a version later than its own.
_STAMP_VERSION = "2.0.0"
_CARRIED = ("slide_mpp", "mpp_source", "tile_side", "width", "height", "bounds")

# The tools' own names for our named encoders, by the pooling that each name stands for. Trident uses one name for
# both outputs of Midnight and of H0-mini. Other encoders keep our name.
_TOOL_NAMES: dict[str, dict[str, dict[str, str]]] = {
    "trident": {
        "uni": {"cls": "uni_v1"},
        "uni2-h": {"cls": "uni_v2"},
        "virchow2": {"cls+mean": "virchow2", "cls": "virchow2-cls"},
        "h-optimus-0": {"cls": "hoptimus0"},
        "h-optimus-1": {"cls": "hoptimus1"},
        "h0-mini": {"cls": "h0-mini", "cls+mean": "h0-mini"},
        "phikon-v2": {"cls": "phikon_v2"},
        "midnight": {"cls": "midnight12k", "cls+mean": "midnight12k"},
    },
    "stamp": {"uni2-h": {"cls": "uni2"}},
}


@dataclass(frozen=True)
class Bag:
    record: Record
    settings: dict[str, Any]
    encoder: str
    coords: Indices
    features: NDArray[np.float16] | None
    pooling: str | None = None
    """Unknown for imported features."""

    @property
    def size(self) -> int:
        return round(self.record["tile_side"] * self.record["slide_mpp"] / self.record["mpp"])

    def encoder_name(self, tool: str) -> str:
        """What `tool` calls these features. With a pooling that its name does not stand for, the pooling is added."""
        named = find_named(EncoderSettings(self.encoder))
        if named is None or named.pooling == "auto" or self.features is None:
            return self.encoder
        token_width = named.width // len(named.pooling.split("+"))
        pooling = self.pooling or ("cls+mean" if self.features.shape[1] == 2 * token_width else "cls")
        names = _TOOL_NAMES[tool].get(named.name, {"cls": named.name})
        return names.get(pooling, f"{named.name}-{pooling.replace('+', '-')}")

    def carried(self, names: tuple[str, ...] = _CARRIED) -> dict[str, str]:
        """A file attribute with what `import` needs and the tool's own fields cannot hold."""
        known = {name: self.record[name] for name in names}
        if self.record.get("seen_by_filter"):
            known["seen_by_filter"] = True
        return {OUR_ATTRIBUTE: json.dumps(known)} if known else {}


Files = dict[str, bytes]
"""By path within the output folder."""


def trident(bag: Bag) -> Files:
    record, name = require_level0(bag.record), bag.record["slide_id"]
    overlap, side = round(bag.size * bag.settings.get("overlap", 0)), round(record["tile_side"])
    magnification = trident_magnification(record["slide_mpp"]) or 10 / record["slide_mpp"]
    # Trident cuts size x level0 // target pixels: the target must give our side, whole or not.
    target = bag.size * magnification / side
    folder = f"{10 / (bag.settings.get('mpp') or record['mpp']):.3g}x_{bag.size}px_{overlap}px_overlap"
    attributes = {
        "patch_size": bag.size,
        "patch_size_level0": side,
        "level0_magnification": magnification,
        "target_magnification": int(target) if target == int(target) else target * (1 - 1e-9),
        "overlap": overlap,
        "name": name,
        "savetodir": folder,
    } | {f"level0_{side}": record[side] for side in ("width", "height") if record[side]}
    files = {f"{folder}/patches/{name}_patches.h5": _hdf5(bag.carried(), coords=(bag.coords, attributes))}
    if bag.features is not None:
        encoder = bag.encoder_name("trident")
        features = bag.features.astype(np.float32), {"name": name, "savetodir": folder, "encoder": encoder}
        files[f"{folder}/features_{_folder_name(encoder)}/{name}.h5"] = _hdf5(
            bag.carried(), coords=(bag.coords, attributes), features=features
        )
    return files


def clam(bag: Bag) -> Files:
    import torch

    record, name = require_level0(bag.record), bag.record["slide_id"]
    attributes = {"patch_size": round(record["tile_side"]), "patch_level": 0, "downsample": [1.0, 1.0], "name": name}
    attributes[OUR_SIZE] = bag.size
    if record["width"]:
        attributes |= dict.fromkeys(("level_dim", "downsampled_level_dim"), (record["width"], record["height"]))
    files = {f"patches/{name}.h5": _hdf5(bag.carried(()), coords=(bag.coords, attributes))}
    if bag.features is not None:
        features, tensor = bag.features.astype(np.float32), io.BytesIO()
        torch.save(torch.from_numpy(features), tensor)
        files[f"h5_files/{name}.h5"] = _hdf5(
            bag.carried(()), coords=(bag.coords.astype(np.int32), {}), features=(features, {})
        )
        files[f"pt_files/{name}.pt"] = tensor.getvalue()
    return files


def stamp(bag: Bag) -> Files:
    record, encoder = bag.record, bag.encoder_name("stamp")
    attributes = bag.carried() | {
        "stamp_version": _STAMP_VERSION,
        "extractor": encoder,
        "unit": "um",
        "tile_size_um": record["tile_side"] * record["slide_mpp"],
        "tile_size_px": bag.size,
        "feat_type": "tile",
    }
    microns = (bag.coords * record["slide_mpp"]).astype(np.float32)
    return {
        f"{_folder_name(encoder)}/{record['slide_id']}.h5": _hdf5(
            attributes, coords=(microns, {}), feats=(bag.features, {})
        )
    }


LAYOUTS: dict[str, Callable[[Bag], Files]] = {"trident": trident, "clam": clam, "stamp": stamp}


def _folder_name(encoder: str) -> str:
    return re.sub(r"[^\w.-]+", "_", encoder).strip(".")


def _hdf5(attributes: dict[str, Any], **datasets: tuple[NDArray[Any] | None, dict[str, Any]]) -> bytes:
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs.update(attributes)
        for name, (array, own) in datasets.items():
            file.create_dataset(name, data=array).attrs.update(own)
    return buffer.getvalue()
