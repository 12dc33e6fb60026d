"""CycleGAN (Zhu et al. 2017) as Adachi et al. 2024 trained it, with the whole step as one loss."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

POOL = 50
LOSSES = ("adversarial", "cycle", "identity", "discriminators")


@dataclass(frozen=True)
class Design:
    """The defaults are the paper's."""

    width: int = 64
    blocks: int = 9
    halvings: int = 2
    outer_kernel: int = 7
    adds_to_input: bool = False
    """The generator learns only the change, and so need not spend its first epochs learning to copy."""
    judge_width: int = 64
    judge_halvings: int = 3
    judges_cells: bool = False
    """A loss for each cell of a discriminator's map. The paper averages the map first."""
    cycle_weight: float = 10.0
    identity_weight: float = 5.0


class Generator(nn.Module):
    """Images [N, 3, H, W] from -1 to 1, in and out. A bias before a norm cancels, so there is none."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        widths = [design.width << level for level in range(design.halvings + 1)]
        layers = [_mirrored(3, widths[0], design.outer_kernel)]
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1, bias=False) for narrow, wide in pairwise(widths)]
        self.down = nn.Sequential(*map(_activated, layers))
        self.blocks = nn.Sequential(*(_Residual(widths[-1]) for _ in range(design.blocks)))
        ups = [nn.ConvTranspose2d(wide, narrow, 3, 2, 1, 1, bias=False) for wide, narrow in pairwise(widths[::-1])]
        self.up = nn.Sequential(*map(_activated, ups), _mirrored(widths[0], 3, design.outer_kernel, bias=True))
        self._adds_to_input = design.adds_to_input

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # A side that the halvings do not divide comes back longer.
        made = self.up(self.blocks(self.down(images)))[..., : images.shape[2], : images.shape[3]]
        return (made + images.clamp(-0.99, 0.99).atanh() if self._adds_to_input else made).tanh()


class Discriminator(nn.Module):
    """Scores [N, cells], near 1 for real images."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        widths = [design.judge_width << level for level in range(design.judge_halvings + 1)]
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(0.2)]
        for narrow, wide in pairwise(widths):
            stride = 1 if wide == widths[-1] else 2
            layers += [nn.Conv2d(narrow, wide, 4, stride, 1, bias=False), _InstanceNorm(), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        self._judges_cells = design.judges_cells

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores = self.layers(images).flatten(1).float()
        return scores if self._judges_cells else scores.mean(1, keepdim=True)


class CycleGAN(nn.Module):
    """`generators[n]` translates from class n, and `discriminators[n]` judges class n.

    The paper updates the generators and then each discriminator, which sees fakes from before that update. No update
    reads another's result, so one backward pass of the summed losses gives all three.
    """

    pools: torch.Tensor

    def __init__(self, design: Design, side: int, batch: int) -> None:
        super().__init__()
        self.generators = nn.ModuleList(Generator(design) for _ in range(2))
        self.discriminators = nn.ModuleList(Discriminator(design) for _ in range(2))
        for weight in self.parameters():
            if weight.ndim == 4:
                nn.init.normal_(weight, std=0.02)
        self.register_buffer("pools", torch.zeros(2, POOL + batch, side, side, 3))
        self._design = design

    def forward(self, real: torch.Tensor, slots: torch.Tensor, swaps: torch.Tensor) -> dict[str, torch.Tensor]:
        """`real` is [2, N, 3, H, W]. Each fake is stored at its one of `slots` [2, N], where those from `POOL` on are
        never read. Where `swaps` [2, N] holds, the discriminator sees the fake that was there.
        """
        (a, b), (from_a, from_b), count = real, self.generators, real.shape[1]
        keeps = bool(self._design.identity_weight)
        # Norms are per image, so passes through one network can share a batch.
        fake_b, *same_b = from_a(torch.cat([a, b]) if keeps else a).split(count)
        fake_a, back_a, *same_a = from_b(torch.cat([b, fake_b, a] if keeps else [b, fake_b])).split(count)
        cycle = _distance(back_a, a) + _distance(from_a(fake_a), b)
        identity = _distance(same_a[0], a) + _distance(same_b[0], b) if keeps else torch.zeros_like(cycle)

        fooling, judging = [], []
        for side, (judge, fake) in enumerate(zip(self.discriminators, (fake_a, fake_b), strict=True)):
            fooling.append((_frozen(judge, fake) - 1).square().mean())
            shown = _through_pool(self.pools[side], fake.detach().float(), slots[side], swaps[side])
            of_real, of_fake = judge(torch.cat([real[side], shown])).split(count)
            judging.append(((of_real - 1).square() + of_fake.square()).mean() / 2)
        adversarial, discriminators = fooling[0] + fooling[1], judging[0] + judging[1]
        loss = adversarial + self._design.cycle_weight * cycle + self._design.identity_weight * identity
        parts = dict(zip(LOSSES, (adversarial, cycle, identity, discriminators), strict=True))
        return {"loss": loss + discriminators} | parts


def _frozen(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """Gradients reach the images and not the weights."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    return torch.func.functional_call(network, weights, images)


def _through_pool(pool: torch.Tensor, fakes: torch.Tensor, slots: torch.Tensor, swaps: torch.Tensor) -> torch.Tensor:
    earlier = pool.index_select(0, slots).permute(0, 3, 1, 2)
    pool.index_copy_(0, slots, fakes.permute(0, 2, 3, 1))
    return torch.where(swaps[:, None, None, None], earlier, fakes)


def _distance(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    return functional.l1_loss(made.float(), real)


class _InstanceNorm(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # The same numbers. Only the second keeps channels last on a CPU, and only the first half precision on a GPU.
        return functional.instance_norm(images) if images.is_cuda else functional.group_norm(images, images.shape[1])


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(_activated(_mirrored(width, width, 3)), _mirrored(width, width, 3), _InstanceNorm())

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _mirrored(inputs: int, outputs: int, kernel: int, bias: bool = False) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect", bias=bias)


def _activated(layer: nn.Module) -> nn.Module:
    return nn.Sequential(layer, _InstanceNorm(), nn.ReLU())
