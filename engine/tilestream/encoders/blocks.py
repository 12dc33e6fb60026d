"""A transformer's repeated blocks: finding them, and compiling one for all."""

import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.errors import one_line

_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Encoders of one class share a cache of compiled code, with an entry for each width, precision and batch size.
_COMPILED_VARIANTS = 64


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The longest row of blocks that have attention and one shape. Empty for a convolutional network."""

    def is_row(blocks: list[nn.Module]) -> bool:
        kinds = {(type(block), *(weight.shape for weight in block.parameters())) for block in blocks}
        return len(kinds) == 1 and any("attn" in name or "attention" in name for name, _ in blocks[0].named_children())

    rows = (list(part.children()) for part in model.modules() if isinstance(part, nn.Sequential | nn.ModuleList))
    return max(filter(is_row, rows), key=len, default=[])


class CompiledBlocks:
    """The blocks run the same code on other weights, so the compiler works once for each batch shape."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.can_compile = True
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=False)

    def run(self, forward: Callable[[], torch.Tensor], is_fixed_shape: bool) -> torch.Tensor:
        with sdpa_kernel(_ATTENTION, set_priority=True):
            if self.can_compile and is_fixed_shape:
                try:
                    with torch._dynamo.config.patch(recompile_limit=_COMPILED_VARIANTS):
                        return forward()
                except torch._dynamo.exc.TorchDynamoException as error:
                    self._give_up(getattr(error, "inner_exception", error))
            with torch.compiler.set_stance("force_eager"):
                return forward()

    def _give_up(self, cause: Exception) -> None:
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause
        self.can_compile = False
        remedy = "install a C compiler, Python's headers and Triton, or give --no-compile"
        warnings.warn(f"the encoder runs uncompiled, which is slower ({one_line(cause)}); {remedy}", stacklevel=1)
