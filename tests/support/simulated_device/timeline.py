"""The order of all work, and what goes wrong where there is none.

Work runs at once. Each stream has a vector clock: for every stream, how much of its work must have
ended before this one goes on. So two accesses that no event orders are reported as a race, whatever
a real schedule would have been. A copy to the host lands only once somebody has waited for it.
"""

import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from support.simulated_device.memory import below_autograd
from support.simulated_device.planned_waits import is_planned

LOCK = threading.RLock()  # autograd has a thread for each device

FAULTS = Counter()
"""Each race, by where both accesses were queued, and each wait that is not planned."""
FAULT_PREFIX = "the simulated device has found"
"""Faults are also printed, for those who watch a process from outside."""
WAITS = Counter()
"""How often each function of leanstep has made the host wait for a device."""
COUNTS = Counter()
"""How much work of each kind was queued, and under "KIND bytes" its size."""


class Entry(NamedTuple):
    """One piece of work in a trace."""

    stream: int
    kind: str
    size: int
    after: frozenset[int]
    """The entries that must end before it begins."""


class Moment:
    """All the work that lies before some point."""

    def __init__(self):
        self.clock = Counter()
        self.entries = frozenset()
        """The last entries of the trace among that work."""

    def include(self, other):
        self.clock = self.clock | other.clock
        self.entries = self.entries | other.entries


class _Access(NamedTuple):
    stream: int
    start: int
    stop: int
    writes: bool


class _LateCopy(NamedTuple):
    stream: int
    time: int
    target: object
    values: object


class _State:
    def __init__(self):
        self.host = Moment()
        """What the host has waited for."""
        self.accesses = defaultdict(dict)
        """For each allocation, the time and the description of each access that may matter."""
        self.late_copies = defaultdict(list)
        self.trace = None


_STATE = _State()


def start_trace():
    """Gives a list that gets an `Entry` for all further work. All earlier work must have ended."""
    _STATE.trace, _STATE.host.entries = [], frozenset()
    return _STATE.trace


def stop_trace():
    _STATE.trace = None


def record(stream, kind, name, reads, writes, size=None):
    """Note the next work of a stream, which reads and writes these `Region`s."""
    with LOCK:
        moment, number = stream.moment, stream.cuda_stream
        moment.include(_STATE.host)
        moment.clock[number] += 1
        description, touched = f"{name} in {' < '.join(_callers()[:2])}", 0
        for is_write, regions in ((False, reads), (True, writes)):
            for block, start, stop in filter(None, regions):
                _check(block, _Access(number, start, stop, is_write), moment.clock, description)
                touched += stop - start
        size = touched if size is None else size
        COUNTS.update({kind: 1, f"{kind} bytes": size})
        if _STATE.trace is not None:
            _STATE.trace.append(Entry(number, kind, size, moment.entries))
            moment.entries = frozenset([len(_STATE.trace) - 1])


def _check(block, new, clock, description):
    known = _STATE.accesses[block]
    for old, (time, old_description) in list(known.items()):
        if _STATE.host.clock[old.stream] >= time:  # it lies before all that is yet to be queued
            del known[old]
        elif old.start < new.stop and new.start < old.stop and (old.writes or new.writes):
            if clock[old.stream] < time:
                _report(f"a race of {old_description} with {description}")
            elif new.writes and new.start <= old.start and old.stop <= new.stop:
                del known[old]  # whatever races with it also races with the new one
    known[new] = clock[new.stream], description


def _report(fault):
    if fault not in FAULTS:
        print(FAULT_PREFIX, fault, file=sys.stderr)
    FAULTS[fault] += 1


def wait_on_host(moment, is_counted=True):
    with LOCK:
        inner = next((name for name in _callers() if name.startswith("leanstep.")), None)
        if is_counted and inner:
            WAITS[inner] += 1
            if not is_planned(_callers()):
                _report(f"an unplanned wait in {' < '.join(_callers()[:3])}")
        _STATE.host.include(moment)
        for block in list(_STATE.late_copies):
            land_copies(block, _STATE.host)


def copy_late(stream, block, target, values):
    """Hold back the copy to the host that `stream` has just recorded."""
    time = stream.moment.clock[stream.cuda_stream]
    _STATE.late_copies[block].append(_LateCopy(stream.cuda_stream, time, target, values))


def land_copies(block, moment):
    """Carry out the copies into an allocation that have ended by `moment`."""
    with LOCK, below_autograd():
        for copy in _STATE.late_copies.pop(block, ()):
            if moment.clock[copy.stream] >= copy.time:
                copy.target.copy_(copy.values)
            else:
                _STATE.late_copies[block].append(copy)


_OWN_FOLDER = str(Path(__file__).parent)


def _callers():
    """The running functions of leanstep and of the tests, from the innermost outwards."""
    frame, names = sys._getframe(1), []
    while frame:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        is_library = code.co_filename.startswith((sys.prefix, sys.base_prefix, _OWN_FOLDER))
        if not code.co_name.startswith("<") and (module.startswith("leanstep.") or not is_library):
            names.append(f"{module}.{code.co_name}")
        frame = frame.f_back
    return names
