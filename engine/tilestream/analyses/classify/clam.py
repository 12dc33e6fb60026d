"""CLAM (Lu et al. 2021): attention over a slide's tiles, and clustering of the most and least attended."""

import math

import torch
from torch import nn
from torch.nn import functional

from ..common.attention import GatedAttention, StackedLinear, dropout
from .settings import ClamSettings

_TILES_AT_ONCE_ON_CPU, _TILES_AT_ONCE_ON_GPU = 1024, 32_768
_HARD_HINGE_FROM = math.log(1000)


class Clam(nn.Module):
    """One model, or several `members` side by side that take a bag each. Every weight's first axis is the member."""

    def __init__(self, width: int, classes: int, settings: ClamSettings, members: int = 1) -> None:
        super().__init__()
        self.width, self.classes, self.settings, hidden = width, classes, settings, settings.hidden
        self.branches = classes if settings.clam == "mb" else 1
        self.project = StackedLinear(width, hidden, members)
        self.attention = GatedAttention(hidden, settings.attention_hidden, self.branches, settings.dropout, members)
        self.classifier = StackedLinear(hidden, classes, members, parts=self.branches)
        self.instance_heads = StackedLinear(hidden, 2 * classes, members, parts=classes)
        self.centre = nn.Buffer(torch.zeros(members, 1, width))
        self.scale = nn.Buffer(torch.ones(members, 1, width))

    def forward(self, bags: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        """The loss of bags [B, N, width] with `mask` [B, N]: a sum, so that each member's gradient is its own."""
        tiles = self._projected(bags)
        pooled, scores = self.attention(tiles, mask)
        loss = functional.cross_entropy(self._logits(pooled), labels, reduction="sum")
        if (weight := self.settings.bag_weight) < 1:
            loss = weight * loss + (1 - weight) * self._instance_loss(tiles, scores.detach(), mask, labels)
        return {"loss": loss}

    @torch.no_grad()
    def attend(self, bags: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits [B, classes] and raw attention [B, branches, N], a bounded number of tiles at a time."""
        parts, step = [], _TILES_AT_ONCE_ON_GPU if bags.is_cuda else _TILES_AT_ONCE_ON_CPU
        for start in range(0, bags.shape[1], step):
            span = slice(start, start + step)
            parts.append(self.attention(self._projected(bags[:, span]), None if mask is None else mask[:, span]))
        pooled, scores = zip(*parts, strict=True)
        shares = torch.stack([each.logsumexp(dim=-1, keepdim=True) for each in scores]).softmax(dim=0)
        # A part that is all padding has no share, and no mean.
        return self._logits((shares * torch.stack(pooled)).where(shares != 0, 0).sum(dim=0)), torch.cat(scores, dim=-1)

    def _projected(self, bags: torch.Tensor) -> torch.Tensor:
        kind = bags.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        # One pass over the bags, which rounds only what is already standardised.
        standard = torch.addcmul(-self.centre * self.scale, bags, self.scale, out=torch.empty_like(bags, dtype=dtype))
        return dropout(self.project(standard).relu(), self.settings.dropout, self.training)

    def _logits(self, pooled: torch.Tensor) -> torch.Tensor:
        """Each class reads its own branch, or the only one."""
        return self.classifier(pooled).float().expand(-1, self.classes, -1).diagonal(dim1=1, dim2=2)

    def _instance_loss(
        self, tiles: torch.Tensor, scores: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        most, device = min(self.settings.instances, mask.shape[1]), tiles.device
        lowest_first = (-scores).masked_fill(~mask[:, None], -math.inf)
        picks = torch.stack([scores, lowest_first], dim=2).topk(most).indices
        picked = tiles.gather(1, picks.flatten(1)[..., None].expand(-1, -1, tiles.shape[2]))
        logits = self.instance_heads(picked).float().view(*picks.shape, self.classes, 2)
        # [B, top or bottom, most, class]: how far each class's head says yes to the tiles of its branch.
        yes = (logits[..., 1] - logits[..., 0]).expand(-1, self.classes, -1, -1, -1).diagonal(dim1=1, dim2=4)

        # In a small bag the two sets shrink, so that no tile is in both.
        counts = (mask.sum(dim=1) // 2).clamp(max=most)[:, None, None]
        weights = (torch.arange(most, device=device)[:, None] < counts) / counts.clamp(min=1)
        is_own = (torch.arange(self.classes, device=device) == labels[:, None])[:, None]
        as_no = self._penalty(yes)
        own = (self._penalty(-yes[:, 0]) + as_no[:, 1]) / 2
        if self.settings.subtyping or self.classes > 2:
            return (weights * own.where(is_own, as_no[:, 0])).sum() / self.classes
        return (weights * own * is_own).sum()

    def _penalty(self, lead: torch.Tensor) -> torch.Tensor:
        """For the wrong logit's `lead` over the right one."""
        if self.settings.instance_loss == "ce":
            return functional.softplus(lead)
        return torch.where(lead.abs() < _HARD_HINGE_FROM, functional.softplus(1 + lead), (1 + lead).relu())
