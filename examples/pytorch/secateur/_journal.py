"""The finished work of `compress`, in a folder, from which another call can go on."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ._masks import Mask
from ._native import Error
from ._quantized import QuantParams
from ._reports import LayerReport
from ._solving import Outcome
from ._streams import Stream

_JOB, _STREAMS, _PART = "job.txt", "streams.pt", "unfinished.part"
#: Streams are saved so seldom that it takes no more than one part in this many of the time.
_STREAMS_COST = 20


def fingerprint(settings: str, weights: Iterable[Tensor], batches: object) -> str:
    digest = hashlib.sha256(settings.encode())
    for leaf in (*weights, *tree_leaves(batches)):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            values = leaf.detach().to_dense().cpu().flatten()
            digest.update(
                values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
            )
        elif isinstance(leaf, int | float | str):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def _stored(outcome: Outcome) -> dict[str, Any]:
    own: dict[str, Any] = {"values": outcome.values, "report": dataclasses.astuple(outcome.report)}
    if outcome.mask is not None:
        own["mask"] = torch.frombuffer(
            bytearray(outcome.mask.to_bytes() + b"\0"), dtype=torch.uint8
        )
    if (params := outcome.params) is not None:
        columns = torch.from_numpy(params.scales), torch.from_numpy(params.zero_points)
        own["params"] = params.grid, params.block, *columns, params.tensor_scale
    return own


def _outcome_from(own: Mapping[str, Any]) -> Outcome:
    mask = params = None
    if "mask" in own:
        mask = Mask.from_bytes(own["mask"][:-1].numpy().tobytes(), own["values"].shape)
    if "params" in own:
        grid, block, scales, zero_points, tensor_scale = own["params"]
        params = QuantParams(grid, block, scales.numpy(), zero_points.numpy(), tensor_scale)
    return Outcome(own["values"], mask, params, LayerReport(*own["report"]))


class Journal:
    """Each file is whole or absent. Without a folder it makes a temporary one."""

    def __init__(self, folder: str | PathLike[str] | None, job: str, size: int) -> None:
        """`job` tells this work from any other, and `size` is about that of its results."""
        self.is_temporary = folder is None
        self.folder = Path(tempfile.mkdtemp(prefix="secateur-") if folder is None else folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._streams_due = 0.0
        if (self.folder / _JOB).exists():
            if (self.folder / _JOB).read_text() != job:
                raise Error(
                    f"secateur: {self.folder} has the work for another model, recipe or batches; "
                    "delete it, or name another work_folder"
                )
        elif any(one.name != _PART for one in self.folder.iterdir()):
            raise Error(f"secateur: the work_folder {self.folder} has other files; name a new one")
        else:
            (self.folder / _PART).write_text(job)
            self._publish(_JOB)
        size -= sum(one.stat().st_size for one in self.folder.glob("stage-*.pt"))
        if (free := shutil.disk_usage(self.folder).free) < size:
            self.close(is_finished=False)
            raise Error(
                f"secateur: the new weights need {size >> 20} MB in {self.folder}, which has "
                f"{free >> 20} MB free; name a work_folder on another disk"
            )

    def _publish(self, name: str) -> None:
        with open(self.folder / _PART, "rb") as file:
            os.fsync(file.fileno())
        os.replace(self.folder / _PART, self.folder / name)

    def _write(self, name: str, content: object) -> None:
        torch.save(content, self.folder / _PART)
        self._publish(name)

    def _read(self, name: str, mapped: bool) -> Any:  # noqa: ANN401
        try:
            return torch.load(self.folder / name, weights_only=True, mmap=mapped)
        except Exception as error:
            raise Error(f"secateur: {self.folder / name} is damaged; delete it") from error

    def has(self, stage: int) -> bool:
        return (self.folder / f"stage-{stage}.pt").exists()

    def add(self, stage: int, outcomes: Mapping[str, Outcome]) -> None:
        self._write(f"stage-{stage}.pt", {name: _stored(one) for name, one in outcomes.items()})

    def outcomes(self, stage: int) -> dict[str, Outcome]:
        """Their values are mapped, so they take no memory until they are read."""
        stored = self._read(f"stage-{stage}.pt", mapped=True)
        return {name: _outcome_from(one) for name, one in stored.items()}

    def add_streams(self, stages: int, streams: list[Stream]) -> None:
        """Those after that many stages. They only spare a later call some passes."""
        if self.is_temporary or (start := time.monotonic()) < self._streams_due:
            return
        try:
            self._write(_STREAMS, (stages, streams))
        except (OSError, RuntimeError):  # the disk is full
            (self.folder / _PART).unlink(missing_ok=True)
        self._streams_due = start + _STREAMS_COST * (time.monotonic() - start)

    def streams(self, stages: int) -> list[Stream] | None:
        """Those after no more than that many stages."""
        if not (self.folder / _STREAMS).exists():
            return None
        after, streams = self._read(_STREAMS, mapped=False)
        return list(streams) if after <= stages else None

    def close(self, is_finished: bool) -> None:
        """It keeps a folder that the user named, and one with work that would be lost."""
        if self.is_temporary and (is_finished or not self.has(0)):
            shutil.rmtree(self.folder, ignore_errors=True)
        elif not self.has(0):
            (self.folder / _JOB).unlink()  # so that mended batches can use the folder
        elif is_finished:
            with contextlib.suppress(FileNotFoundError):
                (self.folder / _STREAMS).unlink()
