"""CycleGAN as the paper's methods describe it: a pass for each image, and three optimisers in turn."""

import torch
from torch import nn
from torch.nn.functional import l1_loss, mse_loss


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        first, second = ([nn.ReflectionPad2d(1), nn.Conv2d(width, width, 3), nn.InstanceNorm2d(width)] for _ in "12")
        self.layers = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, images):
        return images + self.layers(images)


def generator(width, blocks):
    def normed(convolution):
        return convolution, nn.InstanceNorm2d(convolution.out_channels), nn.ReLU()

    return nn.Sequential(
        nn.ReflectionPad2d(3),
        *normed(nn.Conv2d(3, width, 7)),
        *normed(nn.Conv2d(width, 2 * width, 3, 2, 1)),
        *normed(nn.Conv2d(2 * width, 4 * width, 3, 2, 1)),
        *(Block(4 * width) for _ in range(blocks)),
        *normed(nn.ConvTranspose2d(4 * width, 2 * width, 3, 2, 1, 1)),
        *normed(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1)),
        nn.ReflectionPad2d(3),
        nn.Conv2d(width, 3, 7),
        nn.Tanh(),
    )


def discriminator(width):
    layers = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for times, stride in ((2, 2), (4, 2), (8, 1)):
        wide = times * width
        layers += [nn.Conv2d(wide // 2, wide, 4, stride, 1), nn.InstanceNorm2d(wide), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, 1, 1), nn.AdaptiveAvgPool2d(1))


def convolutions(model):
    return [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.ConvTranspose2d)]


class PlainCycleGAN(nn.Module):
    def __init__(self, device, width=64, blocks=9):
        super().__init__()
        self.to_b, self.to_a = generator(width, blocks), generator(width, blocks)
        self.discriminators = nn.ModuleList([discriminator(width), discriminator(width)])
        self.to(device)
        groups = (
            [*self.to_b.parameters(), *self.to_a.parameters()],
            *(each.parameters() for each in self.discriminators),
        )
        self.optimisers = [torch.optim.Adam(group, 2e-4, (0.5, 0.999)) for group in groups]

    def step(self, a, b, through_pool=lambda side, fakes: fakes):
        """The sum of the three losses."""
        fakes = self.to_a(b), self.to_b(a)
        total = 5 * (l1_loss(self.to_a(a), a) + l1_loss(self.to_b(b), b))
        total = total + 10 * (l1_loss(self.to_a(fakes[1]), a) + l1_loss(self.to_b(fakes[0]), b))
        total = total + sum(
            self._squared_error(critic(fake), 1) for critic, fake in zip(self.discriminators, fakes, strict=True)
        )
        total = self._update(0, total)
        for side, (critic, real) in enumerate(zip(self.discriminators, (a, b), strict=True)):
            fake = through_pool(side, fakes[side].detach())
            total += self._update(
                1 + side, (self._squared_error(critic(real), 1) + self._squared_error(critic(fake), 0)) / 2
            )
        return total.item()

    def _update(self, which, loss):
        self.optimisers[which].zero_grad()
        loss.backward()
        self.optimisers[which].step()
        return loss.detach()

    @staticmethod
    def _squared_error(scores, target):
        return mse_loss(scores, torch.full_like(scores, target))
