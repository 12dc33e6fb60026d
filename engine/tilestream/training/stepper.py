"""Takes optimisation steps in mixed precision, averages gradients over ranks, and uses a CUDA graph if it can."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..core.devices import GraphedFunction
from ..core.idle_threads import limit_spinning_in_loaded_pytorch
from ..core.tensor_files import Tensors
from .backbones import channels_last
from .ranks import Ranks
from .settings import LoopSettings

MakeOptimiser = Callable[[Iterable[nn.Parameter], torch.Tensor], torch.optim.Optimizer]
"""Takes the parameters and the learning rate. The rate is a tensor, so that a CUDA graph follows the schedule."""

# DDP times its first ten steps by waiting for the GPU, which is not possible during the capture of a graph.
_DDP_STEPS_BEFORE_GRAPH = 10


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
    """`model(*inputs)` must return named scalars, including `loss`. The inputs must keep their shapes.

    With `accumulate`, the model is called that many times in a step, each time on every `accumulate`-th row of each
    input. `before_update` is called when the gradients are complete and unscaled, and may return more scalars.
    """

    def __init__(
        self,
        model: nn.Module,
        make_optimiser: MakeOptimiser,
        ranks: Ranks,
        settings: LoopSettings,
        accumulate: int = 1,
        before_update: Callable[[], Tensors] | None = None,
    ) -> None:
        self._accumulate, self._before_update = accumulate, before_update
        self.ranks, self._device = ranks, ranks.device.memory
        self.precision = settings.precision if settings.precision != "auto" else ranks.device.automatic_precision()
        self.model = channels_last(model.to(self._device))
        self._trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if not ranks.device.is_cuda:
            limit_spinning_in_loaded_pytorch()
        self._rate = torch.zeros((), device=self._device)
        self._optimiser = make_optimiser(self._trained.values(), self._rate)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self.precision == "float16")
        self._distributed = _with_ddp(model, ranks) if ranks.count > 1 else None
        self._steps_before_graph = _DDP_STEPS_BEFORE_GRAPH if self._distributed else 0
        self._graphed_step = GraphedFunction(self._step, ranks.device, enabled=not settings.no_cuda_graph)

    def __call__(self, inputs: Sequence[torch.Tensor], learning_rate: float) -> Tensors:
        """Queue one step. The returned scalars are valid until the next call."""
        self._rate.fill_(learning_rate)
        inputs = [self.ranks.device.upload(each) for each in inputs]
        if not self._steps_before_graph:
            return self._graphed_step(inputs)
        self._steps_before_graph -= 1
        with self.ranks.device.forked_stream() as join:
            outputs = self._step(inputs)
        join()
        if not self._steps_before_graph:
            self.ranks.device.release_cached_memory()  # Later steps run on another stream, which could not use it.
        return outputs

    def close(self) -> None:
        """Free the CUDA graph. NCCL cannot shut down while a graph holds its operations."""
        del self._graphed_step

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
        if (count := self._accumulate) == 1:
            outputs = self._backward(inputs)
        else:
            # The ranks exchange their gradients only in the last pass.
            with self._distributed.no_sync() if self._distributed else nullcontext():
                parts = [self._backward([each[part::count] for each in inputs]) for part in range(count - 1)]
            parts.append(self._backward([each[count - 1 :: count] for each in inputs]))
            outputs = {name: torch.stack([part[name] for part in parts]).mean() for name in parts[0]}
        if self._before_update:
            self._scaler.unscale_(self._optimiser)
            outputs |= self._before_update()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return outputs

    def _backward(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        with self.autocast():
            outputs: Tensors = (self._distributed or self.model)(*inputs)
        loss = outputs["loss"] if self._accumulate == 1 else outputs["loss"] / self._accumulate
        self._scaler.scale(loss).backward()
        return {name: value.detach() for name, value in outputs.items()}


def _with_ddp(model: nn.Module, ranks: Ranks) -> DistributedDataParallel:
    """DDP keeps using the stream that it was made on, and a CUDA graph cannot include the default stream."""
    # The argument that replaces `broadcast_buffers` is not in PyTorch 2.11.
    with ranks.device.forked_stream() as join, warnings.catch_warnings(action="ignore", category=FutureWarning):
        distributed = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    join()
    return distributed


def strip_prefix(state: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
