"""The peers of a row, each checked against our result before it is timed."""

import ctypes
import sys
from functools import cache

import torch
from pruning_peers import pruning_peers
from quantization_peers import quantization_peers
from rows import Peer, Row


@cache
def with_our_threads(path: str, ours: ctypes.CDLL) -> ctypes.CDLL:
    torch.set_num_threads(ours.thread_count())
    library = ctypes.CDLL(path)
    lent = ctypes.c_void_p.in_dll(library, "lent_threads")
    lent.value = ctypes.cast(ours.share_work, ctypes.c_void_p).value
    return library


def checked_peers(row: Row, path: str) -> list[Peer]:
    library = with_our_threads(path, row.library)
    peers = [*pruning_peers(row, library), *quantization_peers(row, library)]
    for one in peers:
        if not one.agrees(one.run):
            sys.exit(f"{row.work}/{row.dtype}: our result is not that of {one.name}")
    return peers
