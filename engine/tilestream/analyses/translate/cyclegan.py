"""CycleGAN (Zhu et al. 2017) as Adachi et al. 2024 trained it, with the whole step as one loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ...core.arrays import Indices, Pixels

POOL_SIZE = 50
"""The number of earlier fakes of each class that are kept to show to its discriminator."""
LOSSES = ("adversarial", "cycle", "identity", "discriminators")


@dataclass(frozen=True)
class CycleGANSpec:
    """The architectures and the loss weights. The defaults are the paper's."""

    width: int = 64
    blocks: int = 9
    downsamplings: int = 2
    outer_kernel: int = 7
    adds_to_input: bool = False
    """Whether the generator learns only the change, so that it need not spend its first epochs learning to copy."""
    discriminator_width: int = 64
    discriminator_downsamplings: int = 3
    patch_loss: bool = False
    """Whether each patch of a discriminator's output has its own loss. The paper averages the patches first."""
    cycle_weight: float = 10.0
    identity_weight: float = 5.0


class Generator(nn.Module):
    """Takes and returns images [N, 3, H, W] from -1 to 1. Layers before a norm have no bias, since it would cancel."""

    def __init__(self, spec: CycleGANSpec) -> None:
        super().__init__()
        widths = [spec.width << level for level in range(spec.downsamplings + 1)]
        layers = [_reflect_conv(3, widths[0], spec.outer_kernel)]
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1, bias=False) for narrow, wide in pairwise(widths)]
        self.down = nn.Sequential(*map(_with_norm_and_relu, layers))
        self.blocks = nn.Sequential(*(_ResidualBlock(widths[-1]) for _ in range(spec.blocks)))
        ups = [nn.ConvTranspose2d(wide, narrow, 3, 2, 1, 1, bias=False) for wide, narrow in pairwise(widths[::-1])]
        self.up = nn.Sequential(
            *map(_with_norm_and_relu, ups), _reflect_conv(widths[0], 3, spec.outer_kernel, bias=True)
        )
        self._adds_to_input = spec.adds_to_input

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # The output is too large if the total stride does not divide the input's size.
        output = self.up(self.blocks(self.down(images)))[..., : images.shape[2], : images.shape[3]]
        return (output + images.clamp(-0.99, 0.99).atanh() if self._adds_to_input else output).tanh()


class Discriminator(nn.Module):
    """Returns scores [N, patches], which should be near 1 for real images and near 0 for fakes."""

    def __init__(self, spec: CycleGANSpec) -> None:
        super().__init__()
        widths = [spec.discriminator_width << level for level in range(spec.discriminator_downsamplings + 1)]
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(0.2)]
        for narrow, wide in pairwise(widths):
            stride = 1 if wide == widths[-1] else 2
            layers += [nn.Conv2d(narrow, wide, 4, stride, 1, bias=False), _InstanceNorm(), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        self._patch_loss = spec.patch_loss

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores = self.layers(images).flatten(1).float()
        return scores if self._patch_loss else scores.mean(1, keepdim=True)


class CycleGAN(nn.Module):
    """`generators[n]` translates from class n, and `discriminators[n]` scores images of class n.

    The paper updates the generators and then each discriminator, which sees fakes from before that update. No update
    reads another's result, so one backward pass of the summed losses gives all three.
    """

    pools: torch.Tensor

    def __init__(self, spec: CycleGANSpec, side: int, batch: int) -> None:
        super().__init__()
        self.generators = nn.ModuleList(Generator(spec) for _ in range(2))
        self.discriminators = nn.ModuleList(Discriminator(spec) for _ in range(2))
        for weight in self.parameters():
            if weight.ndim == 4:
                nn.init.normal_(weight, std=0.02)
        self.register_buffer("pools", torch.zeros(2, POOL_SIZE + batch, side, side, 3))
        self._spec = spec

    def forward(self, real: torch.Tensor, slots: torch.Tensor, swaps: torch.Tensor) -> dict[str, torch.Tensor]:
        """`real` is [2, N, 3, H, W]. Each fake is stored in the pool at its entry of `slots` [2, N].

        Where `swaps` [2, N] is true, the discriminator sees the fake that was in the slot before. The slots from
        `POOL_SIZE` on are never read.
        """
        (a, b), (from_a, from_b), count = real, self.generators, real.shape[1]
        has_identity = bool(self._spec.identity_weight)
        # The norms are per image, so several passes through one network can be one batch.
        fake_b, *same_b = from_a(torch.cat([a, b]) if has_identity else a).split(count)
        fake_a, back_a, *same_a = from_b(torch.cat([b, fake_b, a] if has_identity else [b, fake_b])).split(count)
        cycle = _l1(back_a, a) + _l1(from_a(fake_a), b)
        identity = _l1(same_a[0], a) + _l1(same_b[0], b) if has_identity else torch.zeros_like(cycle)

        generator_losses, discriminator_losses = [], []
        for index, (discriminator, fake) in enumerate(zip(self.discriminators, (fake_a, fake_b), strict=True)):
            generator_losses.append((_frozen(discriminator, fake) - 1).square().mean())
            shown = _through_pool(self.pools[index], fake.detach().float(), slots[index], swaps[index])
            of_real, of_fake = discriminator(torch.cat([real[index], shown])).split(count)
            discriminator_losses.append(((of_real - 1).square() + of_fake.square()).mean() / 2)
        adversarial = generator_losses[0] + generator_losses[1]
        discriminators = discriminator_losses[0] + discriminator_losses[1]
        loss = adversarial + self._spec.cycle_weight * cycle + self._spec.identity_weight * identity
        parts = dict(zip(LOSSES, (adversarial, cycle, identity, discriminators), strict=True))
        return {"loss": loss + discriminators} | parts


def _frozen(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """Applies the network so that gradients reach the images but not the weights."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    return torch.func.functional_call(network, weights, images)


def _through_pool(pool: torch.Tensor, fakes: torch.Tensor, slots: torch.Tensor, swaps: torch.Tensor) -> torch.Tensor:
    earlier = pool.index_select(0, slots).permute(0, 3, 1, 2)
    pool.index_copy_(0, slots, fakes.permute(0, 2, 3, 1))
    return torch.where(swaps[:, None, None, None], earlier, fakes)


def _l1(output: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    return functional.l1_loss(output.float(), real)


class _InstanceNorm(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Both give the same values. instance_norm keeps half precision on a GPU, and group_norm keeps the
        # channels-last layout on a CPU.
        return functional.instance_norm(images) if images.is_cuda else functional.group_norm(images, images.shape[1])


class _ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            _with_norm_and_relu(_reflect_conv(width, width, 3)), _reflect_conv(width, width, 3), _InstanceNorm()
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _reflect_conv(inputs: int, outputs: int, kernel: int, bias: bool = False) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect", bias=bias)


def _with_norm_and_relu(layer: nn.Module) -> nn.Module:
    return nn.Sequential(layer, _InstanceNorm(), nn.ReLU())


def draw_steps(counts: Sequence[int], steps: int, batch: int, max_offset: int, seed: int) -> Indices:
    """Makes every random choice of the training in advance, so that a step fits a CUDA graph and can be resumed.

    Returns [steps, 6, 2, batch]: the tile, the crop's top and left, the flip, the pool slot and the swap, for each
    class. The tiles are reshuffled in each epoch. Those of the second class are numbered after those of the first.
    """
    rng, total, shape = np.random.default_rng(seed), steps * batch, (steps, 2, batch)
    orders = [rng.permuted(np.tile(np.arange(count), (math.ceil(total / count), 1)), axis=1) for count in counts]
    tiles = np.stack([order.ravel()[:total].reshape(steps, batch) for order in orders], axis=1)
    tiles[:, 1] += counts[0]
    top, left = rng.integers(max_offset + 1, size=(2, *shape))
    flips, coins = rng.integers(2, size=(2, *shape))
    in_batch, fake_number = np.arange(batch), np.arange(total).reshape(steps, 1, batch)
    swaps = np.where(fake_number - in_batch >= POOL_SIZE, coins, 0)
    # The slots of a batch are consecutive, so that no two fakes take the same slot.
    stored = (rng.integers(POOL_SIZE, size=(steps, 2, 1)) + in_batch) % POOL_SIZE
    slots = np.where(fake_number < POOL_SIZE, fake_number, np.where(swaps, stored, POOL_SIZE + in_batch))
    return np.stack([tiles, top, left, flips, slots, swaps], axis=1)


def to_network_input(tiles: torch.Tensor) -> torch.Tensor:
    """Converts uint8 [..., H, W, 3] to floats [..., 3, H, W] from -1 to 1."""
    return tiles.movedim(-1, -3) / 127.5 - 1


class CroppingCycleGAN(nn.Module):
    """Holds the tiles on the device, and crops each step's inputs from them as one row of `draw_steps` says."""

    tiles: torch.Tensor

    def __init__(self, gan: CycleGAN, tiles: Pixels, side: int) -> None:
        super().__init__()
        self.gan, self._side = gan, side
        self.register_buffer("tiles", torch.from_numpy(tiles), persistent=False)

    def forward(self, draws: torch.Tensor) -> dict[str, torch.Tensor]:
        tile, top, left, flip = draws[:4, ..., None, None]
        along = torch.arange(self._side, device=draws.device)
        crops = self.tiles[tile, top + along[:, None], left + torch.where(flip > 0, self._side - 1 - along, along)]
        return self.gan(to_network_input(crops), draws[4], draws[5] > 0)
