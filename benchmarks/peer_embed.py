"""The usual way to embed a slide: OpenSlide in DataLoader workers on all cores, feeding timm under autocast.

The peers' reading loops are in `tilestream.diagnostics.bench.peers`, which `tilestream bench` runs too.
"""

from functools import cache

import numpy as np
import openslide
import timm
import torch
from PIL import Image

from tilestream.core.devices import cudnn_benchmark
from tilestream.core.threads import core_count


class Tiles(torch.utils.data.Dataset):
    def __init__(self, path, coords, size):
        self.path, self.coords, self.size = path, coords.tolist(), size

    def __len__(self):
        return len(self.coords)

    def __getitem__(self, index):
        tile = _open(self.path).read_region(self.coords[index], 0, (256, 256)).convert("RGB")
        return np.array(tile.resize((self.size, self.size), Image.Resampling.BILINEAR))


@cache
def _open(path):
    return openslide.OpenSlide(path)


class PeerEmbedder:
    """`arch` is resnet50, which ends at its third stage as ours does, or a timm transformer."""

    def __init__(self, path, coords, device, arch="resnet50"):
        on_gpu, self.device, self.is_resnet = device == "cuda", device, arch == "resnet50"
        options = {"features_only": True, "out_indices": [3]} if self.is_resnet else {"num_classes": 0}
        with torch.device(device):
            self.model = timm.create_model(arch, **options).eval().to(memory_format=torch.channels_last)
        inputs = self.model.pretrained_cfg
        self.mean, self.std = (torch.tensor(inputs[name], device=device) for name in ("mean", "std"))
        self.loader = torch.utils.data.DataLoader(
            Tiles(path, coords, 256 if self.is_resnet else inputs["input_size"][-1]),
            256 if on_gpu else 4,
            num_workers=core_count(),
            pin_memory=on_gpu,
            persistent_workers=True,
        )

    @torch.inference_mode()
    def __call__(self):
        features = []
        with torch.autocast(self.device, enabled=self.device == "cuda"), cudnn_benchmark():
            for images in self.loader:
                x = (images.to(self.device, non_blocking=True) / 255 - self.mean) / self.std
                output = self.model(x.permute(0, 3, 1, 2))
                features.append(output[0].mean((2, 3)) if self.is_resnet else output)
        return len(torch.cat(features).cpu())
