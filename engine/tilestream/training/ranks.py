"""The processes of a training job. Without torchrun there is only one."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as distributed

from ..core.devices import Device, resolve_device
from ..core.errors import InputError, one_line
from ..core.gpu_support import survey_gpus
from ..stream.samplers import launched_rank

T = TypeVar("T")

# Ranks that plan thousands of slides can arrive minutes apart. `_Heartbeat` notices a lost rank much sooner.
_TIMEOUT = timedelta(hours=1)
_SILENT_SECONDS, _SECONDS_TO_END = 60, 10
_BEAT_SECONDS, _POLL_SECONDS = 1, 0.05
_LOST_CONTACT = (
    "this rank lost contact with the others, because one has ended or its node cannot be reached; "
    "check their logs, then run the same command again to continue from the last checkpoint"
)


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
        # PyTorch asks for this if NCCL runs in a CUDA graph. `_Heartbeat` ends a rank that would then wait for ever.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        backend = self.device.choose(gpu="cpu:gloo,cuda:nccl", cpu="gloo")
        try:
            distributed.init_process_group(backend, timeout=_TIMEOUT, rank=self.rank, world_size=self.count)
            with _Heartbeat():
                yield
        except RuntimeError as error:
            # gloo has no class of its own for a broken connection.
            if isinstance(error, distributed.DistNetworkError) or "gloo/transport" in str(error):
                raise InputError(f"{_LOST_CONTACT} ({one_line(error)})") from error
            raise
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


class _Heartbeat:
    """Ends this process if another rank stops answering. A rank that is only busy still answers, from this thread.

    A node that loses its power or its network closes no connection, and nothing can interrupt a rank that waits for it.
    """

    def __enter__(self) -> None:
        self._group: Any = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        self._ending, self._failed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="tilestream-heartbeat")
        self._thread.start()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._failed.set()
        self._ending.set()
        self._thread.join()

    def _run(self) -> None:
        with suppress(RuntimeError):
            while self._beat(working := torch.tensor(int(not self._ending.is_set()))):
                if not working:
                    return
                self._ending.wait(_BEAT_SECONDS)
        # The main thread may be about to report an error that all ranks share, or be finishing a checkpoint.
        if not self._failed.wait(_SECONDS_TO_END):
            print(f"error: {_LOST_CONTACT}", file=sys.stderr, flush=True)
            os._exit(2)

    def _beat(self, working: torch.Tensor) -> bool:
        """Sum `working` over the ranks, and return whether they all answered."""
        if self._failed.is_set():
            return False
        exchange = distributed.all_reduce(working, group=self._group, async_op=True)
        assert exchange
        # Counting the polls keeps a pause of the whole job from being taken for silence.
        for _ in range(round(_SILENT_SECONDS / _POLL_SECONDS)):
            if exchange.is_completed():
                return exchange.wait()
            if self._failed.wait(_POLL_SECONDS):
                break
        return False


def reduce_over_ranks(tensor: torch.Tensor, operation: str = "SUM") -> torch.Tensor:
    """Replace a tensor by its SUM or MAX over all ranks, and return it. A model may call this inside a step."""
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
    return tensor
