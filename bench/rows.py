"""The rows of rows.cpp, and their races."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

ROWS, COLUMNS = 4096, 11008
SETS = {"avx512": 3, "avx2": 2, "neon": 1, "portable": 0}

Work = Callable[[], object]
SPREAD = ctypes.POINTER(ctypes.c_double * 3)
OUTCOME = ctypes.CFUNCTYPE(None, ctypes.c_char_p, SPREAD, SPREAD, SPREAD, ctypes.c_bool)
WORK = ctypes.CFUNCTYPE(None)


class Spread(NamedTuple):
    """A median between its quartiles."""

    low: float
    median: float
    high: float


@dataclass
class Outcome:
    name: str
    ms: Spread
    ratio: Spread  #: To the limit.
    over_ours: Spread
    beats_limit: bool


@dataclass
class Standings:
    """One row in one dtype. Our instruction sets are in order, the best first."""

    table: str
    work: str
    dtype: str
    scratch_bytes: int
    form: str
    limit: Outcome
    ours: list[Outcome]
    peers: list[Outcome]

    def too_fast(self) -> list[Outcome]:
        return [one for one in self.ours + self.peers if one.beats_limit]


@dataclass
class Peer:
    """Other code for a row's work. It writes to memory that is there already."""

    name: str
    run: Work
    #: Runs it, and says whether its result is ours.
    agrees: Callable[[Work], bool]
    #: Wakes its threads, unless it borrows ours.
    wake: Work | None = None


@dataclass
class Row:
    library: ctypes.CDLL
    index: int
    table: str
    work: str
    dtype: str

    def open(self) -> None:
        """Makes the inputs, and runs our work once. One row is open at a time."""
        self.library.open_row(ctypes.c_size_t(self.index))

    def array(self, name: str) -> memoryview:
        size = ctypes.c_int64()
        address = self.library.row_array(name.encode(), ctypes.byref(size))
        return memoryview((ctypes.c_uint8 * size.value).from_address(address))

    def race(self, sets: list[str], peers: list[Peer]) -> Standings:
        scratch = self.library.scratch_bytes()
        for name in sets:
            self.library.enter_ours(SETS[name])
        callbacks = [(WORK(one.run), one.wake and WORK(one.wake)) for one in peers]
        for one, (run, wake) in zip(peers, callbacks, strict=True):
            self.library.enter_peer(one.name.encode(), run, wake)
        outcomes: list[Outcome] = []

        def note(name: bytes, *found: "ctypes._Pointer[ctypes.Array[ctypes.c_double]]") -> None:
            ms, ratio, over_ours = (Spread(*one.contents) for one in found[:3])
            outcomes.append(Outcome(name.decode(), ms, ratio, over_ours, bool(found[3])))

        # Noise may have chosen a limit's form, so one that is beaten gets a second try.
        for afresh in (False, True):
            outcomes.clear()
            form = self.library.race_row(ctypes.c_bool(afresh), OUTCOME(note)).decode()
            if not any(one.beats_limit for one in outcomes):
                break
        limit, *others = outcomes
        ours, theirs = others[: len(sets)], others[len(sets) :]
        return Standings(self.table, self.work, self.dtype, scratch, form, limit, ours, theirs)


def load_rows(path: str) -> list[Row]:
    library = ctypes.CDLL(path)
    library.row_label.restype = library.race_row.restype = ctypes.c_char_p
    library.row_array.restype = ctypes.c_void_p
    library.scratch_bytes.restype = ctypes.c_int64
    library.has_instructions.restype = ctypes.c_bool
    labels = takewhile(bool, (library.row_label(ctypes.c_size_t(i)) for i in count()))
    return [Row(library, i, *label.decode().split("/")) for i, label in enumerate(labels)]
