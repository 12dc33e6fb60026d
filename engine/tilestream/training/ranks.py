"""The processes of a training job. Without torchrun there is only one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as distributed

from ..core.devices import Device, resolve_device
from ..core.errors import InputError
from ..core.gpu_support import survey_gpus
from ..stream.samplers import launched_rank

T = TypeVar("T")

# Ranks that plan thousands of slides can arrive minutes apart. A rank that dies is still noticed at once.
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: Device

    @classmethod
    def of_this_process(cls, device: str) -> Self:
        rank, count = launched_rank()
        if count > 1 and "MASTER_ADDR" not in os.environ:
            raise InputError(f"WORLD_SIZE is {count}, but MASTER_ADDR is not set; start the ranks with torchrun")
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if local_ranks > 1 and device.lower() != "cpu" and (gpus := survey_gpus().usable):
            if ":" in device:
                raise InputError(f"several ranks cannot share {device}; use --device cuda, which gives each its own")
            if local_ranks > len(gpus):
                raise InputError(
                    f"this machine has {local_ranks} ranks, but usable GPUs for only {len(gpus)}; "
                    "start fewer ranks, or see `tilestream doctor`"
                )
            # This comes first, because `resolve_device` loads our kernels on the current GPU.
            torch.cuda.set_device(gpus[int(os.environ["LOCAL_RANK"])])
        resolved = resolve_device(device, warn=rank == 0)
        resolved.select()
        return cls(rank, count, resolved)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        # PyTorch asks for this if NCCL runs in a CUDA graph. torchrun still ends all ranks when one of them fails.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        backend = self.device.choose(gpu="cpu:gloo,cuda:nccl", cpu="gloo")
        distributed.init_process_group(backend, timeout=_TIMEOUT, rank=self.rank, world_size=self.count)
        yield
        # This is skipped after an error, because it would wait for ranks that are waiting for this one.
        distributed.destroy_process_group()

    def mean(self, values: dict[str, float]) -> dict[str, float]:
        if self.count == 1:
            return values
        totals = torch.tensor(list(values.values()), dtype=torch.float64)
        distributed.all_reduce(totals)
        return dict(zip(values, (totals / self.count).tolist(), strict=True))

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks, on every rank."""
        gathered: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(gathered, value)
        return gathered


def reduce_over_ranks(tensor: torch.Tensor, operation: str = "SUM") -> torch.Tensor:
    """Replace a tensor by its SUM or MAX over all ranks, and return it. A model may call this inside a step."""
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
    return tensor
