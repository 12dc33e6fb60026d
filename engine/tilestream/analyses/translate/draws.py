"""Every random choice of a job, made before it starts. A step then fits a CUDA graph, and resuming is an offset."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ...core.arrays import Indices, Pixels
from .cyclegan import POOL, CycleGAN


def draw(counts: Sequence[int], steps: int, batch: int, slack: int, seed: int) -> Indices:
    """[steps, 6, 2, batch]: for each class's images, the tile, the crop's top and left, a flip, a slot and a swap.

    Each class's tiles come in one shuffle after another, and are numbered after those of the class before.
    """
    rng, total, shape = np.random.default_rng(seed), steps * batch, (steps, 2, batch)
    orders = [rng.permuted(np.tile(np.arange(count), (-(-total // count), 1)), axis=1) for count in counts]
    tiles = np.stack([order.ravel()[:total].reshape(steps, batch) for order in orders], axis=1)
    tiles[:, 1] += counts[0]
    top, left = rng.integers(slack + 1, size=(2, *shape))
    flips, coins = rng.integers(2, size=(2, *shape))
    within, made = np.arange(batch), np.arange(total).reshape(steps, 1, batch)
    swaps = coins * (made - within >= POOL)
    # Neighbours, so that no two fakes of a batch take one slot.
    stored = (rng.integers(POOL, size=(steps, 2, 1)) + within) % POOL
    slots = np.where(made < POOL, made, np.where(swaps, stored, POOL + within))
    return np.stack([tiles, top, left, flips, slots, swaps], axis=1)


def to_network(tiles: torch.Tensor) -> torch.Tensor:
    """Bytes [..., H, W, 3] as [..., 3, H, W] from -1 to 1."""
    return tiles.movedim(-1, -3) / 127.5 - 1


class Cropping(nn.Module):
    """A CycleGAN that cuts its own inputs, as one step's draws say, from tiles that stay on the device."""

    tiles: torch.Tensor

    def __init__(self, gan: CycleGAN, tiles: Pixels, side: int) -> None:
        super().__init__()
        self.gan, self._side = gan, side
        self.register_buffer("tiles", torch.from_numpy(tiles), persistent=False)

    def forward(self, draws: torch.Tensor) -> dict[str, torch.Tensor]:
        tile, top, left, flip = draws[:4, ..., None, None]
        along = torch.arange(self._side, device=draws.device)
        crops = self.tiles[tile, top + along[:, None], left + torch.where(flip > 0, self._side - 1 - along, along)]
        return self.gan(to_network(crops), draws[4], draws[5] > 0)
