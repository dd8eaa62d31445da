"""Streams, events and graphs, in the shape that `torch.cuda` gives them."""

import ctypes
import sys
import threading
from contextlib import contextmanager

import torch

from support.simulated_device import native, timeline
from support.simulated_device.memory import below_autograd
from support.simulated_device.timeline import LOCK, Moment

STREAMS = []
"""All that were ever made. The first are the devices' default streams."""


class Modes:
    sync_debug = "default"
    capturing_graph = None


def device_index(device=None):
    """For any of the ways in which `torch.cuda` lets a caller name a device."""
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    return native.library().get_device() if device is None or device < 0 else device


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index, self.priority = device_index(device), priority
        self.device, self.moment = torch.device("cuda", self.device_index), Moment()
        self.cuda_stream = len(STREAMS)
        STREAMS.append(self)

    def submit(self, work):
        """Call `work` with the stream that runs it: now, or at each replay of a graph."""
        if Modes.capturing_graph is not None:
            Modes.capturing_graph.work.append(work)
        else:
            with LOCK:
                work(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        other.record_event().wait(self)

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, *args, **kwargs):
        self.device, self._moment, self._was_queried = None, Moment(), False

    def record(self, stream=None):
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError("Event device does not match recording stream's device")
        self.device, self._moment = stream.device, Moment()
        with LOCK:
            self._moment.include(stream.moment)

    def wait(self, stream=None):
        with LOCK:
            (stream or current_stream()).moment.include(self._moment)

    def synchronize(self):
        if self.device is not None:
            _wait(self._moment)

    def query(self):
        """The device is always late the first time."""
        _refuse_capture()
        is_done, self._was_queried = self._was_queried, True
        if is_done:
            timeline.wait_on_host(self._moment, is_counted=False)
        return is_done


def _refuse_capture():
    if Modes.capturing_graph is not None:
        raise RuntimeError("operation not permitted when stream is capturing")


def _wait(moment):
    _refuse_capture()
    if Modes.sync_debug == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    timeline.wait_on_host(moment)


def synchronize(device=None):
    everything, index = Moment(), device_index(device)
    for stream in STREAMS:
        if stream.device_index == index:
            everything.include(stream.moment)
    _wait(everything)


def current_stream(device=None):
    return STREAMS[native.library().get_stream(device_index(device))]


def default_stream(device=None):
    return STREAMS[device_index(device)]


def set_stream(stream):
    native.library().set_stream(stream.device_index, stream.cuda_stream)
    native.library().set_device(stream.device_index)


@contextmanager
def on_stream(stream):
    stream = stream or current_stream()
    on_its_device, on_this_device = current_stream(stream.device), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(on_its_device)
        set_stream(on_this_device)


class OnDevice:
    def __init__(self, device):
        self.idx = -1 if device == -1 else device_index(device)

    def __enter__(self):
        self._previous = native.library().get_device()
        native.library().set_device(device_index(self.idx))

    def __exit__(self, *exception):
        native.library().set_device(self._previous)


class CUDAGraph:
    def __init__(self):
        self.work = []

    def replay(self):
        with below_autograd():
            for work in self.work:
                current_stream().submit(work)


@contextmanager
def capture(graph):
    """The capture has a stream of its own, so nobody else reuses the memory that it frees."""
    synchronize()
    with on_stream(Stream()):
        Modes.capturing_graph = graph
        try:
            yield
        finally:
            Modes.capturing_graph = None


_AUTOGRADS_EVENTS = [None]  # its C++ takes 0 for no event


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
def record_for_autograd(stream):
    if sys.gettrace() is None:  # Python did not start autograd's threads, so coverage lacks them
        sys.settrace(threading.gettrace())
    with LOCK:
        _AUTOGRADS_EVENTS.append(STREAMS[stream].record_event())
        return len(_AUTOGRADS_EVENTS) - 1


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
def wait_for_autograd(event, stream):
    _AUTOGRADS_EVENTS[event].wait(STREAMS[stream])
