"""Writes a slide's tiles as Trident, CLAM and STAMP lay them out."""

import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import h5py
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Indices
from ...tiling.grid import trident_magnification
from ..run import Record, require_level0
from .importers import OUR_ATTRIBUTE, OUR_SIZE

# STAMP refuses files that claim a version later than its own.
_STAMP_VERSION = "2.0.0"
_EXTRA_FIELDS = ("slide_mpp", "mpp_source", "tile_side", "width", "height", "bounds")


@dataclass(frozen=True)
class _ToolNames:
    """What Trident and STAMP call one encoder, by the pooling that each name stands for."""

    token_width: int
    trident: dict[str, str]
    stamp: dict[str, str]


# Trident uses one name for both outputs of Midnight and of H0-mini. Encoders that are not listed keep their name.
_TOOL_NAMES = {
    "uni": _ToolNames(1024, {"cls": "uni_v1"}, {"cls": "uni"}),
    "uni2-h": _ToolNames(1536, {"cls": "uni_v2"}, {"cls": "uni2"}),
    "conch": _ToolNames(512, {"auto": "conch_v1"}, {"auto": "conch"}),
    "conch-v1.5": _ToolNames(768, {"auto": "conch_v15"}, {"auto": "conch1_5"}),
    "chief-ctranspath": _ToolNames(768, {"auto": "ctranspath"}, {"auto": "chief-ctranspath"}),
    "ctranspath": _ToolNames(768, {"auto": "ctranspath-original"}, {"auto": "ctranspath"}),
    "virchow": _ToolNames(1280, {"cls+mean": "virchow"}, {"cls": "virchow", "cls+mean": "virchow-full"}),
    "virchow2": _ToolNames(1280, {"cls+mean": "virchow2", "cls": "virchow2-cls"}, {"cls": "virchow2"}),
    "h-optimus-0": _ToolNames(1536, {"cls": "hoptimus0"}, {"cls": "h-optimus-0"}),
    "h-optimus-1": _ToolNames(1536, {"cls": "hoptimus1"}, {"cls": "h-optimus-1"}),
    "h0-mini": _ToolNames(768, {"cls": "h0-mini", "cls+mean": "h0-mini"}, {"cls": "h0-mini"}),
    "phikon-v2": _ToolNames(1024, {"cls": "phikon_v2"}, {"cls": "phikon-v2"}),
    "midnight": _ToolNames(1536, {"cls": "midnight12k", "cls+mean": "midnight12k"}, {"cls": "midnight"}),
}
_FROM_TRIDENT = {name: ours for ours, names in _TOOL_NAMES.items() for name in names.trident.values()}
_FROM_STAMP = {name: ours for ours, names in _TOOL_NAMES.items() for name in names.stamp.values()}
_OUR_NAMES = _FROM_TRIDENT | _FROM_STAMP | {ours: ours for ours in _TOOL_NAMES}


def our_encoder_name(name: str, settings: dict[str, Any]) -> str:
    """An imported run has the name that its tool used. Trident's `ctranspath` is not the model that STAMP calls so."""
    known = _OUR_NAMES | (_FROM_TRIDENT if settings.get("imported") == "trident" else {})
    return known.get(name.casefold(), name)


@dataclass(frozen=True)
class Bag:
    """One slide's tiles and features, with what its run knows about them."""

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

    def encoder_name(self, tool: Literal["trident", "stamp"]) -> str:
        """Return the tool's name for these features. A pooling that the name does not stand for is appended."""
        if self.features is None:
            return self.encoder
        name, pooling = our_encoder_name(self.encoder, self.settings), self.pooling or "cls"
        by_pooling = {"cls": name, "auto": name}
        if known := _TOOL_NAMES.get(name):
            by_pooling = known.trident if tool == "trident" else known.stamp
            if self.pooling is None and self.features.shape[1] == 2 * known.token_width:
                pooling = "cls+mean"
            elif self.pooling is None and "auto" in by_pooling:
                pooling = "auto"
        return by_pooling.get(pooling, f"{name}-{pooling.replace('+', '-')}")

    def extra_attribute(self, names: tuple[str, ...] = _EXTRA_FIELDS) -> dict[str, str]:
        """Return a file attribute with the facts that `import` needs and the tool's own fields cannot hold."""
        known = {name: self.record[name] for name in names}
        if self.record.get("seen_by_filter"):
            known["seen_by_filter"] = True
        return {OUR_ATTRIBUTE: json.dumps(known)} if known else {}


Files = dict[str, bytes]
"""The content of each file, by its path within the output folder."""


def _trident_grid(bag: Bag) -> tuple[str, dict[str, Any]]:
    """Return Trident's folder for these tiles, and the attributes of their coordinates."""
    record, name = require_level0(bag.record), bag.record["slide_id"]
    overlap, side = round(bag.size * bag.settings.get("overlap", 0)), round(record["tile_side"])
    magnification = trident_magnification(record["slide_mpp"]) or 10 / record["slide_mpp"]
    # Trident cuts size x level0 // target pixels, so the target must give our side even if it is not a whole number.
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
    return folder, attributes


def trident(bag: Bag) -> Files:
    (folder, attributes), name = _trident_grid(bag), bag.record["slide_id"]
    files = {f"{folder}/patches/{name}_patches.h5": _hdf5(bag.extra_attribute(), coords=(bag.coords, attributes))}
    if bag.features is not None:
        encoder = bag.encoder_name("trident")
        features = bag.features.astype(np.float32), {"name": name, "savetodir": folder, "encoder": encoder}
        files[f"{folder}/features_{_folder_name(encoder)}/{name}.h5"] = _hdf5(
            bag.extra_attribute(), coords=(bag.coords, attributes), features=features
        )
    return files


def clam(bag: Bag) -> Files:
    import torch

    record, name = require_level0(bag.record), bag.record["slide_id"]
    attributes = {"patch_size": round(record["tile_side"]), "patch_level": 0, "downsample": [1.0, 1.0], "name": name}
    attributes[OUR_SIZE] = bag.size
    if record["width"]:
        attributes |= dict.fromkeys(("level_dim", "downsampled_level_dim"), (record["width"], record["height"]))
    files = {f"patches/{name}.h5": _hdf5(bag.extra_attribute(()), coords=(bag.coords, attributes))}
    if bag.features is not None:
        features, tensor = bag.features.astype(np.float32), io.BytesIO()
        torch.save(torch.from_numpy(features), tensor)
        files[f"h5_files/{name}.h5"] = _hdf5(
            bag.extra_attribute(()), coords=(bag.coords.astype(np.int32), {}), features=(features, {})
        )
        files[f"pt_files/{name}.pt"] = tensor.getvalue()
    return files


def stamp(bag: Bag) -> Files:
    record, encoder = bag.record, bag.encoder_name("stamp")
    attributes = bag.extra_attribute() | {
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


def trident_vector(bag: Bag, method: str, vector: NDArray[np.float32]) -> Files:
    (folder, attributes), name, encoder = _trident_grid(bag), bag.record["slide_id"], bag.encoder_name("trident")
    if method == "mean":
        method = f"mean-{encoder}"
    elif method == "feather" and encoder != "conch_v15":
        method = f"feather_{encoder}"
    features = vector, {"name": name, "savetodir": folder, "encoder": method}
    content = _hdf5({}, coords=(bag.coords, attributes), features=features)
    return {f"{folder}/slide_features_{_folder_name(method)}/{name}.h5": content}


def stamp_vector(name: str, kind: Literal["slide", "patient"], method: str, vector: NDArray[np.float32]) -> Files:
    attributes = {"stamp_version": _STAMP_VERSION, "encoder": method, "precision": "torch.float32", "feat_type": kind}
    folder = f"{_folder_name(method)}-{'pat' if kind == 'patient' else kind}"
    return {f"{folder}/{name}.h5": _hdf5(attributes, feats=(vector, {}))}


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
