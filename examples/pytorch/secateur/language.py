"""Text to calibrate a language model on, and to measure it by."""

import gzip
import zlib
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._native import Error

__all__ = ["losses_of", "read_text", "windows_of"]


def read_text(path: str | PathLike[str]) -> str:
    """A file of UTF-8, in gzip if its name ends in `.gz`. Every line then ends in `\\n`."""
    opener = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise Error(f"secateur: {path} is not UTF-8 ({error.reason}); save it as that") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Error(f"secateur: {path} is no whole gzip file: {error}") from None
    if "\0" in text:
        raise Error(f"secateur: {path} has zero bytes, as UTF-16 does; save it as UTF-8")
    return text


def windows_of(tokens: Tensor, count: int, length: int) -> Tensor:
    """[count, length]: runs of the tokens that are evenly spread, and apart from each other."""
    if count < 1 or length < 1 or len(tokens) // count < length:
        raise Error(f"secateur: {len(tokens)} tokens do not make {count} windows of {length}")
    step = len(tokens) // count
    return torch.stack([tokens[i * step : i * step + length] for i in range(count)])


@torch.no_grad()
def losses_of(model: nn.Module, windows: Tensor) -> Tensor:
    """The mean loss of a causal model of transformers on each window, whose first token is only
    context. The perplexity is `losses.mean().exp()`."""
    losses = [
        functional.cross_entropy(model(one[None, :-1], use_cache=False).logits[0].float(), one[1:])
        for one in windows
    ]
    return torch.stack(losses).double()
