"""DINOv2 (Oquab et al. 2024): a student learns the outputs of its moving average, for crops and masked patches."""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.functional import normalize

from ..core.errors import InputError
from ..core.tensor_files import Tensors
from ..stream.views import View
from ..training.loop import StepInputs
from ..training.ranks import Ranks
from ..training.settings import LoopSettings
from ..training.stepper import Stepper
from .dinov2_losses import CentredTargets, SinkhornTargets, cross_entropy, dino_loss, kde_loss, koleo_loss
from .initial_weights import InitialModel, Normalisation
from .masked_vit import MaskedViT, draw_masks, is_plain_vit, run_block
from .method import FeatureModel, Method, Normalise, mean_cosine
from .settings import DinoSettings, PretrainConfig

_MASK_RATIOS = 0.1, 0.5
_KDE_CONCENTRATION = 5.0
_SPREAD_WEIGHTS = {"kde": 0.05, "koleo": 0.1}
_LOCAL_TO_GLOBAL = 96 / 224

_LARGEST_GRADIENT_NORM = 3.0
_PATCH_EMBEDDING_RATE = 0.2
_REFERENCE_BATCH, _FINAL_RATE = 1024, 1e-6
_FIRST_TEMPERATURE = 0.04
# These are fractions of all steps. Meta's recipe of 125,000 steps has 37,500 and 1,250.
_TEMPERATURE_WARM_UP, _FROZEN_PROTOTYPES = 0.3, 0.01


class DinoMethod(Method):
    metrics = "loss", "dino_loss", "ibot_loss", "spread_loss", "cosine", "gradient_norm"
    backbone_prefix = "teacher.vit.backbone"
    starts_collapsed = True  # Layer scales start at 1e-5, so the class token hardly depends on the image.

    model: "Dino"

    def __init__(self, config: PretrainConfig, initial: InitialModel, ranks: Ranks) -> None:
        super().__init__(config, initial, ranks)
        backbone: Any = initial.backbone
        if not is_plain_vit(backbone):
            raise InputError(
                f"DINOv2 needs a plain ViT with a class token, and {initial.architecture.name} is not one; "
                "use a model such as vit_small_patch14_reg4_dinov2, or --method moco"
            )
        patch, crop = backbone.patch_embed.patch_size[0], config.input_size
        local_crop = config.local_crop or patch * max(1, round(crop * _LOCAL_TO_GLOBAL / patch))
        for flag, side in (("--crop", crop), ("--local-crop", local_crop)):
            if side % patch:
                nearest = patch * max(1, round(side / patch))
                raise InputError(f"the model's {patch} px patches do not divide {flag} {side}; use {flag} {nearest}")
        if crop < 2 * patch:
            raise InputError(f"--crop {crop} is one patch, so nothing can be masked; use --crop {2 * patch} or more")
        self._grid_side = crop // patch
        vit = MaskedViT(backbone, local_crop)
        if initial.mask_token is not None and initial.mask_token.shape == vit.mask_token.shape:
            vit.mask_token.data.copy_(initial.mask_token)
        if config.compile:
            vit.run_block = torch.compile(run_block, dynamic=False)
        vit.checkpoints_activations = config.checkpoint_activations
        self.model = Dino(vit, config.part(DinoSettings), initial.normalisation)
        self.encoder = self.model.teacher
        self.views = _views(config, local_crop)
        self.weight_decay = torch.zeros((), device=ranks.device.memory)
        self._teacher_change = torch.zeros((), device=ranks.device.memory)
        self._trains_prototypes = torch.ones((), device=ranks.device.memory)

    def stepper(self) -> Stepper:
        settings = self.config.part(LoopSettings)
        return Stepper(self.model, self._optimiser, self.ranks, settings, self.config.accumulate, self._before_update)

    def schedule(self, steps: int) -> "WarmUpCosine":
        peak = self.config.learning_rate * math.sqrt(self.config.batch * self.ranks.count / _REFERENCE_BATCH)
        return WarmUpCosine(steps, peak, round(self.config.warm_up * steps))

    def inputs(self, views: StepInputs, batch_number: int) -> StepInputs:
        config = self.config
        rng = random.Random(f"{config.seed} {self.ranks.rank} {batch_number}")
        crops = 2 * config.batch // config.accumulate
        masks = [draw_masks(crops, self._grid_side, _MASK_RATIOS, rng) for _ in range(config.accumulate)]
        stacked = [torch.stack([torch.from_numpy(array) for array in own]) for own in zip(*masks, strict=True)]
        return [*map(self.ranks.device.pinned, stacked), *views]

    def before_step(self, step: int, steps: int) -> None:
        config, done = self.config, step / steps
        warmed = min(1, done / _TEMPERATURE_WARM_UP)
        self.model.temperature.fill_(_FIRST_TEMPERATURE + warmed * (config.teacher_temperature - _FIRST_TEMPERATURE))
        self.weight_decay.fill_(_cosine(config.weight_decay, config.final_weight_decay, done))
        self._teacher_change.fill_(_cosine(1 - config.teacher_momentum, 0, done))
        self._trains_prototypes.fill_(float(done >= _FROZEN_PROTOTYPES))

    def _optimiser(self, _: Iterable[nn.Parameter], rate: torch.Tensor) -> torch.optim.Optimizer:
        """All scheduled values are tensors, so that a CUDA graph follows them.

        AdamW takes its weight decay only as a number, so the decay is applied here.
        """
        depth = len(self.model.student.vit.backbone.blocks)
        members = defaultdict[tuple[float, bool], list[nn.Parameter]](list)
        decayed = set[nn.Parameter]()
        for name, parameter in self.model.student.named_parameters():
            members[_rate_factor(name, depth, self.config.layer_decay), "prototype" in name].append(parameter)
            if not (name.endswith("bias") or "norm" in name or "gamma" in name):
                decayed.add(parameter)
        groups = [{"params": own, "lr": torch.zeros_like(rate)} for own in members.values()]
        optimiser = torch.optim.AdamW(groups, weight_decay=0, fused=True, capturable=rate.is_cuda)

        @torch.no_grad()
        def set_rates_and_decay(*_: object) -> None:
            for (factor, is_prototypes), group in zip(members, optimiser.param_groups, strict=True):
                group["lr"].copy_(rate * (factor * self._trains_prototypes if is_prototypes else factor))
                remaining = 1 - group["lr"] * self.weight_decay
                for parameter in group["params"]:
                    if parameter in decayed:
                        parameter.mul_(remaining)

        @torch.no_grad()
        def update_teacher(*_: object) -> None:
            for average, own in zip(self.model.teacher.parameters(), self.model.student.parameters(), strict=True):
                average.lerp_(own, self._teacher_change)

        optimiser.register_step_pre_hook(set_rates_and_decay)
        optimiser.register_step_post_hook(update_teacher)
        return optimiser

    def _before_update(self) -> Tensors:
        student = self.model.student
        norms = [
            nn.utils.clip_grad_norm_(part.parameters(), _LARGEST_GRADIENT_NORM)
            for part in (student.vit, *student.heads)
        ]
        return {"gradient_norm": norms[0]}


@dataclass(frozen=True)
class WarmUpCosine:
    """The learning rate rises linearly from 0, and then falls on a cosine."""

    steps: int
    peak: float
    warm_up_steps: int

    def __call__(self, step: int) -> float:
        if step < self.warm_up_steps:
            return self.peak * step / self.warm_up_steps
        done = (step - self.warm_up_steps) / (self.steps - self.warm_up_steps)
        return _cosine(self.peak, min(self.peak, _FINAL_RATE), done)


class Dino(nn.Module):
    def __init__(self, vit: MaskedViT, settings: DinoSettings, normalisation: Normalisation | None) -> None:
        super().__init__()
        self.settings = settings
        self.student = _Network(vit, settings, normalisation)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        vit.drop_path = settings.drop_path
        self.class_targets, self.patch_targets = (
            SinkhornTargets() if settings.targets == "sinkhorn" else CentredTargets(settings.prototypes)
            for _ in range(2)
        )
        self.temperature = nn.Buffer(torch.tensor(_FIRST_TEMPERATURE), persistent=False)

    def forward(self, masked: torch.Tensor, weights: torch.Tensor, *views: torch.Tensor) -> Tensors:
        """`masked` and `weights` are [1, M], from `draw_masks`. The first two uint8 views are the global crops."""
        student, teacher, masked, weights = self.student, self.teacher, masked.flatten(), weights.flatten()
        crops, device = student.normalise(torch.cat(views[:2])), masked.device.type
        with torch.no_grad():
            taught_classes, taught_patches = teacher.vit(crops, masked).split([len(crops), len(masked)])
        classes, patches = student.vit(crops, masked, mask=True).split([len(crops), len(masked)])
        all_classes = classes
        if views[2:]:
            all_classes = torch.cat([classes, student.vit(student.normalise(torch.cat(views[2:])))])

        class_embeddings, patch_embeddings, prototypes = student.project(all_classes, patches)
        with torch.no_grad():
            taught_class_embeddings, taught_patch_embeddings, taught = teacher.project(taught_classes, taught_patches)
        with torch.autocast(device, enabled=False):
            targets = self.class_targets(taught_class_embeddings, taught[0], self.temperature)
            dino = dino_loss(class_embeddings, prototypes[0], targets)
            targets = self.patch_targets(taught_patch_embeddings, taught[-1], self.temperature)
            ibot = cross_entropy(patch_embeddings, prototypes[-1], targets, weights)
            # Two crops of one tile should be close, so each global crop is spread separately.
            spread = torch.stack([self._spread(tokens) for tokens in classes.float().chunk(2)]).sum()
            cosine = mean_cosine(taught_classes[: len(views[0])])
        weight = self.settings.spread_weight
        loss = dino + ibot + spread * (_SPREAD_WEIGHTS[self.settings.spread] if weight is None else weight)
        return {"loss": loss, "dino_loss": dino, "ibot_loss": ibot, "spread_loss": spread, "cosine": cosine}

    def _spread(self, tokens: torch.Tensor) -> torch.Tensor:
        return kde_loss(tokens, _KDE_CONCENTRATION) if self.settings.spread == "kde" else koleo_loss(tokens)


class _Network(FeatureModel):
    """The student or the teacher. The first head takes class tokens, and the last takes patches."""

    def __init__(self, vit: MaskedViT, settings: DinoSettings, normalisation: Normalisation | None) -> None:
        super().__init__()
        self.vit, self.normalise = vit, Normalise(normalisation)
        count = 1 if settings.shared_head else 2
        self.heads: Any = nn.ModuleList(_Head(vit.backbone.embed_dim, settings) for _ in range(count))

    def features(self, images: torch.Tensor) -> torch.Tensor:
        side = self.vit.backbone.patch_embed.img_size[0]
        start = (images.shape[2] - side) // 2
        return self.vit.backbone(self.normalise(images[:, :, start : start + side, start : start + side]))

    def project(
        self, classes: torch.Tensor, patches: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """Return the embeddings of both kinds of token, and the prototypes of each head."""
        return self.heads[0](classes), self.heads[-1](patches), [head.prototypes() for head in self.heads]


class _Head(nn.Module):
    """Maps tokens to unit embeddings. Their logits are their products with the prototypes."""

    def __init__(self, width: int, settings: DinoSettings) -> None:
        super().__init__()
        hidden = settings.head_width
        linears = [nn.Linear(width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, settings.bottleneck)]
        for linear in linears:
            nn.init.normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        self.mlp = nn.Sequential(linears[0], nn.GELU(), linears[1], nn.GELU(), linears[2])
        # Only the directions count, but their initial length sets how fast they turn.
        self.prototype_directions = nn.Linear(settings.bottleneck, settings.prototypes, bias=False).weight
        self.prototype_gains = nn.Parameter(torch.ones(settings.prototypes, 1))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return normalize(self.mlp(tokens).float())

    def prototypes(self) -> torch.Tensor:
        """Under float16 they stay in float32, because small differences between probabilities would underflow."""
        directions, device = self.prototype_directions, self.prototype_gains.device.type
        prototypes = directions * (self.prototype_gains / directions.norm(dim=1, keepdim=True))
        is_bfloat16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        return prototypes.bfloat16() if is_bfloat16 else prototypes


def _views(config: PretrainConfig, local_crop: int) -> list[View]:
    colours = View(brightness=0.2, contrast=0.2, saturation=0.1, hue=0.05, hed=config.hed, rotate90=True)

    def crop(side: int, area: tuple[float, float], blur_chance: float) -> View:
        view = replace(colours, size=side, area=area, blur_chance=blur_chance)
        if config.extended_context:
            unscaled = (side / config.size) ** 2
            return replace(view, area=(0.9 * unscaled, 1.1 * unscaled), aspect=(0.95, 1.05))
        return view

    global_crops = [crop(config.input_size, (0.32, 1.0), blur_chance) for blur_chance in (1.0, 0.1)]
    return global_crops + [crop(local_crop, (0.05, 0.32), 0.5)] * config.local_crops


def _rate_factor(name: str, depth: int, layer_decay: float) -> float:
    """The tokens and embeddings are layer 0. The final norm and the heads come after the last block."""
    if name.startswith(("heads.", "vit.backbone.norm.")):
        return 1.0
    if name.startswith("vit.backbone.blocks."):
        return layer_decay ** (depth - int(name.split(".")[3]))
    return layer_decay ** (depth + 1) * (_PATCH_EMBEDDING_RATE if "patch_embed" in name else 1)


def _cosine(first: float, last: float, done: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2
