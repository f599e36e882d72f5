"""torch.distributed as the library's communicator, and DTensors as its shards."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._native import Error

#: The axis, the offset along it, and the extent of the whole.
Shard = tuple[int, int, int]

#: The classes that wrap nothing.
ORDINARY = (Tensor, nn.Parameter)


def world() -> object:
    """A weak reference to the default process group, or None if this process is alone.

    A group that outlived destroy_process_group would have threads left when Python exits.
    """
    started = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return weakref.ref(dist.group.WORLD) if started else None


class Group:
    """The collectives of the default process group, on memory of the native code's."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._on_host = "cpu" in dist.get_backend_config()

    @contextlib.contextmanager
    def _staged(self, memory: memoryview, dtype: torch.dtype) -> Iterator[Tensor]:
        own = torch.frombuffer(memory, dtype=dtype)
        # A copy even on the host, as the backend may hold on to it after the memory has gone.
        staged = own.clone() if self._on_host else own.cuda()
        yield staged
        own.copy_(staged)

    def sum(self, memory: memoryview, dtype: str) -> None:
        with self._staged(memory, getattr(torch, dtype)) as values:
            dist.all_reduce(values)

    def broadcast(self, memory: memoryview, root: int) -> None:
        with self._staged(memory, torch.uint8) as values:
            dist.broadcast(values, root)


@contextlib.contextmanager
def together(is_collective: bool) -> Iterator[None]:
    """What the block raises on one rank is raised on all."""
    if not is_collective:
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    causes: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(causes, failure and str(failure).removeprefix("secateur: "))
    for rank, cause in enumerate(causes):
        if cause is not None:
            raise Error(f"secateur: on rank {rank}: {cause}") from failure


def is_sharded(tensor: object) -> bool:
    return type(tensor) not in ORDINARY and hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) in ORDINARY else getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Tensor) -> Tensor:
    """Collective for a DTensor."""
    return cast(Any, tensor.detach()).full_tensor() if is_sharded(tensor) else tensor


def shard_of(name: str, tensor: Any) -> Shard | None:  # noqa: ANN401
    if not is_sharded(tensor) or all(one.is_replicate() for one in tensor.placements):
        return None
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.ndim > 1 or mesh.size() != dist.get_world_size() or type(placement).__name__ != "Shard":
        raise Error(
            f'secateur: "{name}" is placed as {tensor.placements} on a mesh of shape {mesh.shape}; '
            "only one Shard over all the ranks is supported"
        )
    extent = tensor.shape[placement.dim]
    size = -(-extent // mesh.size())  # that of torch.chunk
    return placement.dim, min(size * mesh.get_local_rank(), extent), extent


def slice_like(values: Tensor, tensor: Tensor) -> Tensor:
    """The part of a whole that this rank's `tensor` stands for."""
    if is_sharded(values) or (shard := shard_of("a tensor", tensor)) is None:
        return local(values)
    return values.narrow(shard[0], shard[1], local(tensor).shape[shard[0]])


def assign(tensor: Tensor, values: Tensor) -> Tensor:
    """Writes a whole's values into a tensor, or into this rank's slice of it."""
    with torch.no_grad():
        local(tensor).copy_(slice_like(values, tensor))
    return tensor


def reshard(model: nn.Module) -> None:
    """After a forward pass, FSDP may leave gathered copies in the parameters' place."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) and dist.is_initialized():
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def take_first(tensor: Tensor) -> None:
    """Gives every rank the values of rank 0."""
    values = tensor.detach().cpu().contiguous()
    if values.numel() > 0:
        Group().broadcast(values.view(-1).view(torch.uint8).numpy().data, 0)
        tensor.data.copy_(values)


def bytes_of_first(own: bytes) -> bytes:
    held = [own]
    dist.broadcast_object_list(held)
    return held[0]


def on_any(own: bool) -> bool:
    """Whether it holds on any rank."""
    everyones: list[bool | None] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return any(everyones)
