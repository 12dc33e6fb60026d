"""The usual way to embed a slide: OpenSlide in DataLoader workers on all cores, feeding timm under autocast.

The peers' reading loops are in `tilestream.diagnostics.bench.peers`, which `tilestream bench` runs too.
"""

from functools import cache

import numpy as np
import openslide
import timm
import torch

from tilestream.core.threads import core_count


class Tiles(torch.utils.data.Dataset):
    def __init__(self, path, coords):
        self.path, self.coords = path, coords.tolist()

    def __len__(self):
        return len(self.coords)

    def __getitem__(self, index):
        return np.array(_open(self.path).read_region(self.coords[index], 0, (256, 256)).convert("RGB"))


@cache
def _open(path):
    return openslide.OpenSlide(path)


class PeerEmbedder:
    def __init__(self, path, coords, device):
        on_gpu, self.device = device == "cuda", device
        model = timm.create_model("resnet50", features_only=True, out_indices=[3]).eval()
        self.model = model.to(device, memory_format=torch.channels_last)
        self.mean, self.std = (torch.tensor(model.pretrained_cfg[name], device=device) for name in ("mean", "std"))
        self.loader = torch.utils.data.DataLoader(
            Tiles(path, coords),
            256 if on_gpu else 4,
            num_workers=core_count(),
            pin_memory=on_gpu,
            persistent_workers=True,
        )
        torch.backends.cudnn.benchmark = True

    @torch.inference_mode()
    def __call__(self):
        features = []
        with torch.autocast(self.device, enabled=self.device == "cuda"):
            for images in self.loader:
                x = (images.to(self.device, non_blocking=True) / 255 - self.mean) / self.std
                features.append(self.model(x.permute(0, 3, 1, 2))[0].mean((2, 3)))
        return len(torch.cat(features).cpu())
