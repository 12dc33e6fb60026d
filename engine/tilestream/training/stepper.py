"""One optimisation step: mixed precision, gradients shared between ranks, and replay as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..core.devices import has_bfloat16, side_streams_paused
from ..core.errors import InputError, one_line
from ..core.tensor_files import Tensors
from .backbones import channels_last
from .ranks import Ranks
from .settings import LoopSettings

MakeOptimiser = Callable[[Iterable[nn.Parameter], torch.Tensor], torch.optim.Optimizer]
"""Given the parameters and the learning rate: a tensor, so that a graph follows the schedule."""

# These choose cuDNN's algorithms and compile, which a capture cannot.
_STEPS_BEFORE_CAPTURE = 3


def sgd(momentum: float, weight_decay: float) -> MakeOptimiser:
    def make(parameters: Iterable[nn.Parameter], rate: torch.Tensor) -> torch.optim.Optimizer:
        optimiser = torch.optim.SGD(parameters, rate, momentum, weight_decay=weight_decay, fused=True)
        # Left to itself, a first step that float16 skips would leave these uninitialised.
        for parameter in optimiser.param_groups[0]["params"]:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimiser

    return make


def adam(weight_decay: float = 0.0, betas: tuple[float, float] = (0.9, 0.999)) -> MakeOptimiser:
    def make(parameters: Iterable[nn.Parameter], rate: torch.Tensor) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate, betas, weight_decay=weight_decay, fused=True, capturable=rate.is_cuda)

    return make


class Stepper:
    """`model(*inputs)` gives named scalars, among them the `loss` to lower. Inputs keep their shapes."""

    def __init__(self, model: nn.Module, make_optimiser: MakeOptimiser, ranks: Ranks, settings: LoopSettings) -> None:
        self.ranks, self._device, is_cuda = ranks, ranks.device.memory, ranks.device.is_cuda
        self.precision = settings.precision if settings.precision != "auto" else best_precision(self._device)
        self.model = channels_last(model.to(self._device))
        self._trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._rate = torch.zeros((), device=self._device)
        self._optimiser = make_optimiser(self._trained.values(), self._rate)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self.precision == "float16")
        self._shared: nn.Module = model
        if ranks.count > 1:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its successor is not in 2.11
                self._shared = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
        # NCCL within a graph is untried.
        self._stream = (
            torch.cuda.Stream(self._device) if is_cuda and ranks.count == 1 and not settings.no_cuda_graph else None
        )
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Sequence[torch.Tensor] = ()
        self._outputs: Tensors = {}
        self._taken = 0

    def __call__(self, inputs: Sequence[torch.Tensor], learning_rate: float) -> Tensors:
        """Queue a step. Its scalars hold until the next."""
        self._rate.fill_(learning_rate)
        self._taken += 1
        if not self._stream:
            return self._step(inputs)
        if self._taken <= _STEPS_BEFORE_CAPTURE:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                outputs = self._step(inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return outputs
        if not self._graph:
            self._graph, self._inputs = torch.cuda.CUDAGraph(), [each.clone() for each in inputs]
            self._capture(self._graph)
        for captured, fresh in zip(self._inputs, inputs, strict=True):
            captured.copy_(fresh)
        self._graph.replay()
        return self._outputs

    def autocast(self) -> torch.autocast:
        is_mixed = self.precision != "float32"
        dtype = getattr(torch, self.precision) if is_mixed else None
        return torch.autocast(self._device.type, dtype, enabled=is_mixed, cache_enabled=False)

    def state(self) -> Tensors:
        """A copy on the CPU of all that the next step depends on."""
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        for name, parameter in self._trained.items():
            state |= {f"optimiser.{name}.{key}": value for key, value in self._optimiser.state[parameter].items()}
        scaler = self._scaler.state_dict()
        state |= {f"scaler.{key}": torch.tensor(scaler[key]) for key in ("scale", "_growth_tracker") if scaler}
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in state.items()
        }

    def restore(self, state: Tensors) -> None:
        """Before the first step. Raises `RuntimeError` unless every weight is there."""
        self.model.load_state_dict(strip_prefix(state, "model."))
        for name, parameter in self._trained.items():
            for key, value in strip_prefix(state, f"optimiser.{name}.").items():
                like = torch.empty_like(parameter) if value.shape == parameter.shape else value.to(self._device)
                self._optimiser.state[parameter][key] = like.copy_(value)
        if self._scaler.is_enabled():
            stored = {key: value.item() for key, value in strip_prefix(state, "scaler.").items()}
            self._scaler.load_state_dict(self._scaler.state_dict() | stored)

    def _capture(self, graph: torch.cuda.CUDAGraph) -> None:
        # What the collector frees, such as a DALI pipeline, may wait for the device too.
        gc.collect()
        gc.disable()
        try:
            with side_streams_paused(), torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = self._step(self._inputs)
        except RuntimeError as error:
            if "capture" not in str(error):
                raise
            raise InputError(f"the step does not fit a CUDA graph ({one_line(error)}); give --no-cuda-graph") from error
        finally:
            gc.enable()

    def _step(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        self._optimiser.zero_grad()
        with self.autocast():
            outputs: Tensors = self._shared(*inputs)
        self._scaler.scale(outputs["loss"]).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return {name: value.detach() for name, value in outputs.items()}


def strip_prefix(state: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def best_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if has_bfloat16(device) else "float16"
