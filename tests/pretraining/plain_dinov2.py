"""DINOv2's step written directly from the recipe, on timm's own forward pass. Tests and benchmarks compare with it."""

import copy
import math

import torch
from torch import nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrizations import weight_norm


def sinkhorn(logits, temperature):
    q = (logits / temperature).exp().T
    q /= q.sum()
    for _ in range(3):
        q /= q.sum(dim=1, keepdim=True) * q.shape[0]
        q /= q.sum(dim=0, keepdim=True) * q.shape[1]
    return (q * q.shape[1]).T


def koleo(tokens):
    unit = normalize(tokens)
    distances = (unit[:, None] - unit[None]).norm(dim=2) + 9 * torch.eye(len(unit), device=unit.device)
    return -(distances.min(dim=1).values + 1e-8).log().mean()


def kde(tokens):
    return (5 * torch.cosine_similarity(tokens[:, None], tokens[None], dim=2)).exp().sum(dim=1).log().mean()


def cosine(first, last, done):
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2


class Head(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.mlp = copy.deepcopy(ours.mlp)
        self.last = nn.Linear(*ours.prototype_directions.shape[::-1], bias=False)
        self.last.weight.data.copy_(ours.prototype_directions)
        weight_norm(self.last).parametrizations.weight.original0.data.fill_(1)

    def forward(self, tokens):
        logits = self.last(normalize(self.mlp(tokens)))
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


class Network(nn.Module):
    def __init__(self, vit, ours):
        super().__init__()
        self.vit, self.heads = vit, nn.ModuleList(map(Head, ours.heads))
        self.mask_token = nn.Parameter(ours.vit.mask_token.detach().clone())
        vit.load_state_dict(ours.vit.backbone.state_dict())

    def forward(self, images, mask=None):
        def hide(_, __, patches):
            return torch.where(mask.view(*patches.shape[:-1], 1), self.mask_token, patches)

        hook = self.vit.patch_embed.register_forward_hook(hide if mask is not None else lambda *_: None)
        tokens = self.vit.forward_features(images)
        hook.remove()
        return tokens[:, 0], tokens[:, self.vit.num_prefix_tokens :]


class PlainDinov2:
    """`vit` is a timm model with `dynamic_img_size`. It gets the weights of `ours`, the student of `DinoMethod`."""

    def __init__(self, vit, ours, config, dtype, device="cpu"):
        self.config, self.dtype, self.centres = config, dtype, [0, 0]
        self.student = Network(vit, ours).to(device, dtype)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        # A group for each parameter would keep AdamW from updating many tensors in one GPU kernel.
        depth, groups = len(vit.blocks), {}
        for name, parameter in self.student.named_parameters():
            layer = depth + 1
            if "blocks" in name:
                layer = int(name.split(".")[2]) + 1
            elif "token" in name or "embed" in name or "norm_pre" in name:
                layer = 0
            factor = config.layer_decay ** (depth + 1 - layer) * (0.2 if "patch_embed" in name else 1)
            decays = parameter.ndim > 1 or name == "mask_token"
            group = {"factor": factor, "decays": decays, "is_last": ".last." in name}
            groups.setdefault(tuple(group.values()), group | {"params": []})["params"].append(parameter)
        self.optimiser = torch.optim.AdamW(groups.values())

    def losses(self, views, mask, temperature):
        """`views` are uint8, and `mask` is [2 x tiles, patches]."""
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=mask.device)[:, :, None, None]
        views = [(view.to(self.dtype) / 255 - mean) / std for view in views]
        with torch.no_grad():
            classes, patches = self.teacher(torch.cat(views[:2]))
            class_targets = self._targets(self.teacher.heads[0](classes), temperature, 0).chunk(2)
            patch_targets = self._targets(self.teacher.heads[-1](patches[mask]), temperature, 1)
        classes, patches = self.student(torch.cat(views[:2]), mask)
        every_class = torch.cat([classes, self.student(torch.cat(views[2:]))[0]])
        logs = (self.student.heads[0](every_class) / 0.1).log_softmax(dim=1).chunk(len(views))
        pairs = [
            -(target * log).sum(dim=1).mean()
            for teacher, target in enumerate(class_targets)
            for student, log in enumerate(logs)
            if teacher != student
        ]
        of_patches = -(patch_targets * (self.student.heads[-1](patches[mask]) / 0.1).log_softmax(dim=1)).sum(dim=1)
        ibot = (of_patches / mask.sum(dim=1, keepdim=True).expand_as(mask)[mask]).sum() / len(mask)
        spread = sum(map(kde if self.config.spread == "kde" else koleo, classes.chunk(2)))
        return {"dino_loss": sum(pairs) / len(pairs), "ibot_loss": ibot, "spread_loss": spread}

    def step(self, passes, step, steps, autocast=False):
        """`passes` holds the views and the mask of each pass of gradient accumulation."""
        config, means = self.config, {}
        self.optimiser.zero_grad()
        for views, mask in passes:
            with torch.autocast(mask.device.type, torch.bfloat16, enabled=autocast):
                losses = self.losses(views, mask, 0.04 + 0.03 * min(1, step / (0.3 * steps)))
            weight = 0.05 if config.spread == "kde" else 0.1
            losses["loss"] = losses["dino_loss"] + losses["ibot_loss"] + weight * losses["spread_loss"]
            (losses["loss"] / len(passes)).backward()
            means = {name: means.get(name, 0) + value.item() / len(passes) for name, value in losses.items()}
        nn.utils.clip_grad_norm_([*self.student.vit.parameters(), self.student.mask_token], 3)
        for head in self.student.heads:
            nn.utils.clip_grad_norm_(head.parameters(), 3)
        peak, warm_up = config.learning_rate * math.sqrt(config.batch / 1024), round(config.warm_up * steps)
        rate = peak * step / warm_up if step < warm_up else cosine(peak, 1e-6, (step - warm_up) / (steps - warm_up))
        for group in self.optimiser.param_groups:
            group["lr"] = 0 if group["is_last"] and step < 0.01 * steps else rate * group["factor"]
            group["weight_decay"] = cosine(0.04, 0.2, step / steps) if group["decays"] else 0
        self.optimiser.step()
        momentum = cosine(config.teacher_momentum, 1, step / steps)
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.mul_(momentum).add_(fast.detach(), alpha=1 - momentum)
        return means

    def _targets(self, logits, temperature, kind):
        if self.config.targets == "sinkhorn":
            return sinkhorn(logits, temperature)
        targets = ((logits - self.centres[kind]) / temperature).softmax(dim=1)
        self.centres[kind] = 0.9 * self.centres[kind] + 0.1 * logits.mean(dim=0)
        return targets


def as_passes(inputs, patches):
    """Convert the inputs of our step to those of `PlainDinov2.step`."""
    masked, _, *views = inputs
    passes = []
    for number, own in enumerate(masked):
        own_views = [view[number :: len(masked)] for view in views]
        mask = torch.zeros(2 * len(own_views[0]), patches, dtype=torch.bool, device=views[0].device)
        mask.view(-1)[own] = True
        passes.append((own_views, mask))
    return passes
