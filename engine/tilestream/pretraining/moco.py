"""Momentum contrast (He et al. 2020), with a queue or with the in-batch negatives of Zhu et al. 2022."""

import copy

import torch
import torch.distributed as distributed
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..core.devices import Device
from ..core.errors import InputError
from ..stream.views import moco_views
from ..training.backbones import compile_blocks
from ..training.loop import CosineSchedule
from ..training.ranks import Ranks
from ..training.settings import LoopSettings
from ..training.stepper import Stepper, sgd
from .initial_weights import InitialModel, Normalisation
from .method import FeatureModel, Method, Normalise, mean_cosine
from .settings import PretrainConfig

DIMENSIONS = 128

_SGD_MOMENTUM = 0.9
# The numbers of batch norm groups for the queries and for the keys.
_GROUPS_IN_BATCH, _GROUPS_WITH_QUEUE = (1, 2), (4, 4)


class MocoMethod(Method):
    metrics = "loss", "accuracy"
    backbone_prefix = "query.backbone"

    def __init__(self, config: PretrainConfig, initial: InitialModel, ranks: Ranks) -> None:
        super().__init__(config, initial, ranks)
        queue, keys = 0 if config.slide_count else config.queue, config.batch * ranks.count
        if 0 < queue < keys:
            raise InputError(f"--queue {queue} is less than the {keys} keys of one step; raise it")
        model = MoCo(
            initial.backbone, initial.width, config.temperature, config.key_momentum, queue, initial.normalisation
        )
        if config.compile:
            compile_blocks(model.query.backbone)
            compile_blocks(model.key.backbone)
        self.model, self.encoder, self.views = model, model.query, moco_views(config.size)

    def stepper(self) -> Stepper:
        optimiser = sgd(_SGD_MOMENTUM, self.config.weight_decay)
        return Stepper(self.model, optimiser, self.ranks, self.config.part(LoopSettings))

    def schedule(self, steps: int) -> CosineSchedule:
        return CosineSchedule(steps, self.config.learning_rate, self.ranks.count)


class MoCo(nn.Module):
    """Takes two uint8 views [N, 3, H, W] of the same tiles. With a `queue` of 0 the batch holds the negatives.

    With batch norm, the model could match a query to its key by the batch statistics that they have in common.
    So on every rank, the keys are normalised in different groups from the queries.
    """

    queue: torch.Tensor
    queued: torch.Tensor

    def __init__(
        self,
        backbone: nn.Module,
        width: int,
        temperature: float,
        momentum: float,
        queue: int = 0,
        normalisation: Normalisation | None = None,
    ) -> None:
        super().__init__()
        self.query = _ProjectionEncoder(backbone, width, normalisation)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.temperature, self._update_average = temperature, get_ema_multi_avg_fn(momentum)
        self.register_buffer("queue", normalize(torch.randn(queue, DIMENSIONS)))
        self.register_buffer("queued", torch.zeros((), dtype=torch.int64))
        has_batch_norm = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in backbone.modules())
        # A queue's negatives all have other statistics, so common statistics would reveal the key more clearly.
        self._groups = (_GROUPS_WITH_QUEUE if queue else _GROUPS_IN_BATCH) if has_batch_norm else (1, 1)

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> dict[str, torch.Tensor]:
        query_groups, key_groups = (min(groups, len(first) // 2) for groups in self._groups)
        # The keys are computed on a second stream, which fills the gaps between the queries' small kernels.
        with Device.of(first.device).forked_stream() as join, torch.no_grad():
            self._update_average(list(self.key.parameters()), list(self.query.parameters()), None)
            keys = torch.empty(len(second), DIMENSIONS, device=second.device)
            for group in range(key_groups):
                keys[group::key_groups] = self.key(second[group::key_groups])
        queries = torch.cat([self.query(group) for group in first.tensor_split(query_groups)])
        join()

        with torch.autocast(first.device.type, enabled=False):
            if len(self.queue):
                # The queue is copied, because it changes before the backward pass.
                logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ self.queue.T.clone()], dim=1)
                targets = torch.zeros(len(keys), dtype=torch.int64, device=keys.device)
                self._enqueue(keys)
            else:
                logits, targets = queries @ keys.T, torch.arange(len(keys), device=keys.device)
            loss = cross_entropy(logits / self.temperature, targets)
            cosine = mean_cosine(queries.detach())
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == targets).float().mean(), "cosine": cosine}

    def _enqueue(self, keys: torch.Tensor) -> None:
        if distributed.is_available() and distributed.is_initialized():
            gathered = [torch.empty_like(keys) for _ in range(distributed.get_world_size())]
            distributed.all_gather(gathered, keys)
            keys = torch.cat(gathered)
        self.queue.index_copy_(0, (self.queued + torch.arange(len(keys), device=keys.device)) % len(self.queue), keys)
        self.queued += len(keys)


class _ProjectionEncoder(FeatureModel):
    def __init__(self, backbone: nn.Module, width: int, normalisation: Normalisation | None) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(width, DIMENSIONS)
        self.normalise = Normalise(normalisation)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.backbone(self.normalise(images))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return normalize(self.head(self.features(images)).float())
