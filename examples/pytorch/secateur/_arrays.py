"""How arrays reach the native code, and the threads and streams that it runs on."""

import os
import sys
from typing import Any, Protocol, TypeVar, cast

from . import _native


class Array(Protocol):
    """Any array that supports DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


ArrayT = TypeVar("ArrayT", bound=Array)

_threads = 0


def set_num_threads(threads: int) -> None:
    """How many threads share a call on the CPU. The default, 0, follows the process's cores, a
    container's quota and OMP_NUM_THREADS."""
    global _threads
    if threads < 0:
        raise _native.Error(f"secateur: the number of threads cannot be {threads}")
    _threads = threads
    _native.start_executors(threads, False)


os.register_at_fork(after_in_child=lambda: _native.start_executors(_threads, True))


def _is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def export(array: object) -> object:
    """A tensor's own `__dlpack__` refuses parameters, and may wait for a stream."""
    if not _is_tensor(array):
        return array
    torch, tensor = sys.modules["torch"], cast(Any, array)
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_neg():
        raise _native.Error(
            f"secateur: a {tensor.layout} tensor on {tensor.device} has no plain values to use"
        )
    return torch.utils.dlpack.to_dlpack(tensor)


def mark_written(array: object) -> None:
    """Lets autograd see a change that was made behind its back."""
    if _is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def empty_like(array: ArrayT) -> ArrayT:
    library = sys.modules["torch"] if _is_tensor(array) else cast(Any, array).__array_namespace__()
    return cast(ArrayT, library.empty_like(array))


def current_stream(ordinal: int) -> int:
    """The native code asks this before each call on a GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch.cuda.current_stream(ordinal).cuda_stream)
