"""Takes optimisation steps in mixed precision, averages gradients over ranks, and uses a CUDA graph if it can."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..core.devices import GraphedFunction
from ..core.tensor_files import Tensors
from .backbones import channels_last
from .ranks import Ranks
from .settings import LoopSettings

MakeOptimiser = Callable[[Iterable[nn.Parameter], torch.Tensor], torch.optim.Optimizer]
"""Takes the parameters and the learning rate. The rate is a tensor, so that a CUDA graph follows the schedule."""


def sgd(momentum: float, weight_decay: float) -> MakeOptimiser:
    def make(parameters: Iterable[nn.Parameter], rate: torch.Tensor) -> torch.optim.Optimizer:
        optimiser = torch.optim.SGD(parameters, rate, momentum, weight_decay=weight_decay, fused=True)
        # If loss scaling skipped the first step, the optimiser would leave these uninitialised.
        for parameter in optimiser.param_groups[0]["params"]:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimiser

    return make


def adam(weight_decay: float = 0.0, betas: tuple[float, float] = (0.9, 0.999)) -> MakeOptimiser:
    def make(parameters: Iterable[nn.Parameter], rate: torch.Tensor) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate, betas, weight_decay=weight_decay, fused=True, capturable=rate.is_cuda)

    return make


class Stepper:
    """`model(*inputs)` must return named scalars, including `loss`. The inputs must keep their shapes."""

    def __init__(self, model: nn.Module, make_optimiser: MakeOptimiser, ranks: Ranks, settings: LoopSettings) -> None:
        self.ranks, self._device = ranks, ranks.device.memory
        self.precision = settings.precision if settings.precision != "auto" else ranks.device.automatic_precision()
        self.model = channels_last(model.to(self._device))
        self._trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._rate = torch.zeros((), device=self._device)
        self._optimiser = make_optimiser(self._trained.values(), self._rate)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self.precision == "float16")
        self._distributed: nn.Module = model
        if ranks.count > 1:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # The new argument is not in 2.11.
                self._distributed = DistributedDataParallel(
                    model, broadcast_buffers=False, gradient_as_bucket_view=True
                )
        # NCCL has not been tested inside a CUDA graph.
        uses_graph = ranks.count == 1 and not settings.no_cuda_graph
        self._graphed_step = GraphedFunction(self._step, ranks.device, enabled=uses_graph)

    def __call__(self, inputs: Sequence[torch.Tensor], learning_rate: float) -> Tensors:
        """Queue one step. The returned scalars are valid until the next call."""
        self._rate.fill_(learning_rate)
        return self._graphed_step(inputs)

    def autocast(self) -> torch.autocast:
        return self.ranks.device.autocast(self.precision, cache_enabled=False)

    def state(self) -> Tensors:
        """Return a copy, on the CPU, of everything that the next step depends on."""
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        for name, parameter in self._trained.items():
            state |= {f"optimiser.{name}.{key}": value for key, value in self._optimiser.state[parameter].items()}
        scaler = self._scaler.state_dict()
        state |= {f"scaler.{key}": torch.tensor(scaler[key]) for key in ("scale", "_growth_tracker") if scaler}
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in state.items()
        }

    def restore(self, state: Tensors) -> None:
        """Load a state before the first step. This raises `RuntimeError` if a weight is missing."""
        self.model.load_state_dict(strip_prefix(state, "model."))
        for name, parameter in self._trained.items():
            for key, value in strip_prefix(state, f"optimiser.{name}.").items():
                like = torch.empty_like(parameter) if value.shape == parameter.shape else value.to(self._device)
                self._optimiser.state[parameter][key] = like.copy_(value)
        if self._scaler.is_enabled():
            stored = {key: value.item() for key, value in strip_prefix(state, "scaler.").items()}
            self._scaler.load_state_dict(self._scaler.state_dict() | stored)

    def _step(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        self._optimiser.zero_grad()
        with self.autocast():
            outputs: Tensors = self._distributed(*inputs)
        self._scaler.scale(outputs["loss"]).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return {name: value.detach() for name, value in outputs.items()}


def strip_prefix(state: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
