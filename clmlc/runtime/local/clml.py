"""Calls the shim, as `runtime/clml/clmlc_clml.h` declares it, with the workspace's own handles."""

import ctypes
import functools
import warnings
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np
import pyopencl as cl

from clmlc.errors import ClmlcWarning, DeviceError
from clmlc.plan import Artifact
from clmlc.plan.clml import ClmlStep
from clmlc.runtime import forks
from clmlc.runtime.clml_shim import choose_shim, installed_shim
from clmlc.runtime.local.libraries import open_library, opencl_library
from clmlc.runtime.local.workspace import Workspace

_ABI = 1
_MESSAGE_BYTES = 512
_Find = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)


class _Program(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class ClmlUnavailableError(DeviceError):
    """CLML cannot run this plan here."""


def _find_in_opencl(library: int | None, name: bytes) -> int | None:
    function = getattr(opencl_library(), name.decode(), None)
    return function and ctypes.cast(function, c_void_p).value


# The shim calls it until a model is released.
_FIND = _Find(_find_in_opencl)


@functools.cache
def _open(path: Path) -> ctypes.CDLL:
    try:
        shim = open_library(str(path))
        shim.clmlc_clml_load.argtypes = [c_uint32, _Find, *[c_void_p] * 5, c_uint32, c_char_p]
        shim.clmlc_clml_load.restype = c_void_p
        shim.clmlc_clml_enqueue.argtypes = [
            c_void_p, c_uint32, c_void_p, c_void_p, c_uint32, c_void_p, c_char_p,
        ]  # fmt: skip
        shim.clmlc_clml_describe.argtypes = [c_void_p]
        shim.clmlc_clml_describe.restype = c_char_p
        shim.clmlc_clml_release.argtypes = [c_void_p, c_char_p]
    except (OSError, AttributeError) as error:
        raise ClmlUnavailableError(
            f"the shim {path} cannot be loaded ({error}). Run `clmlc clml build --sdk DIR`"
        ) from error
    return shim


class ClmlModel:
    """The CLML steps of all entries, with their ops made and their weights on the device."""

    def __init__(self, steps: Sequence[ClmlStep], workspace: Workspace) -> None:
        path = choose_shim()
        if not (path and path.exists()):
            raise ClmlUnavailableError(_no_shim(path or installed_shim(), workspace))
        self._shim = _open(path)
        programs = (_Program * len(steps))(
            *(_Program(np.frombuffer(s.program, "u1").ctypes.data, len(s.program)) for s in steps)
        )
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        with workspace.lock:
            handles = (workspace.context, workspace.device.handle, workspace.queue)
            pointers = (handle.int_ptr for handle in handles)
            self._handle = self._shim.clmlc_clml_load(
                _ABI, _FIND, None, *pointers, programs, len(steps), message
            )
        text = message.value.decode(errors="replace")
        if not self._handle:
            raise ClmlUnavailableError(text)
        # At exit the driver may be gone already.
        weakref.finalize(self, _release, self._shim, self._handle, workspace).atexit = False
        forks.in_child(self, forks.abandon)
        self.description: str = self._shim.clmlc_clml_describe(self._handle).decode()
        if text:
            warnings.warn(f"{text}.", ClmlcWarning, stacklevel=2)

    def enqueue(
        self,
        program: int,
        queue: c_void_p,
        buffers: Sequence[cl.MemoryObject],
        events: "ctypes.Array[c_void_p] | None" = None,
    ) -> str:
        """Returns the cause of a failure, or nothing."""
        pointers = (c_void_p * len(buffers))(*(buffer.int_ptr for buffer in buffers))
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        failed = self._shim.clmlc_clml_enqueue(
            self._handle, program, queue, pointers, len(buffers), events, message
        )
        return message.value.decode(errors="replace") if failed else ""


def _no_shim(path: Path, workspace: Workspace) -> str:
    if "cl_qcom_ml_ops" in workspace.device.extensions:
        return f"there is no shim at {path}. Run `clmlc clml build --sdk DIR`"
    return (
        f"{workspace.device} has no cl_qcom_ml_ops extension, and there is no shim. "
        "Set CLMLC_CLML=simulator to try CLML without an Adreno"
    )


def _release(shim: ctypes.CDLL, handle: int, workspace: Workspace) -> None:
    workspace.queue.finish()
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    if shim.clmlc_clml_release(handle, message):
        warnings.warn(f"CLML: {message.value.decode()}.", ClmlcWarning, stacklevel=1)


def regions_by_entry(artifact: Artifact) -> dict[str, list[ClmlStep]]:
    """In the order in which a model numbers them."""
    entries = artifact.entries.items()
    return {name: [s for s in plan.steps if isinstance(s, ClmlStep)] for name, plan in entries}


def load_or_fall_back(
    artifact: Artifact, workspace: Workspace
) -> tuple[Artifact, ClmlModel | None]:
    """The plans to run. Nothing of the others is allocated."""
    regions = regions_by_entry(artifact)
    if not (steps := [step for own in regions.values() for step in own]):
        return artifact, None
    try:
        return artifact, ClmlModel(steps, workspace)
    except ClmlUnavailableError as error:
        fallback = artifact.fallback
        if fallback is None or any(regions_by_entry(fallback).values()):
            raise ClmlUnavailableError(f"CLML is not used: {error}.") from error
        message = f"CLML is not used, and the model runs on OpenCL kernels: {error}."
        warnings.warn(message, ClmlcWarning, stacklevel=2)
        return fallback, None


class BoundRegion:
    """One CLML step. It asks for the queue and the buffers at each use, since both can change."""

    def __init__(
        self,
        step: ClmlStep,
        program: int,
        model: ClmlModel,
        workspace: Workspace,
        memory: Sequence[cl.MemoryObject],
    ) -> None:
        self._step, self._program, self._model = step, program, model
        self._workspace, self._memory = workspace, memory

    def enqueue(self, queue: c_void_p, events: "ctypes.Array[c_void_p] | None" = None) -> None:
        buffers = [self._memory[index] for index in (*self._step.reads, *self._step.writes)]
        if fault := self._model.enqueue(self._program, queue, buffers, events):
            raise DeviceError(
                f"CLML failed in step {self._step.name!r}: {fault}. Compile without -libs=clml."
            )

    def enqueue_with_events(self) -> list[cl.Event | None]:
        """One entry for each call; None where a recording's event covers it."""
        handles = (c_void_p * len(self._step.labels))()
        try:
            self.enqueue(c_void_p(self._workspace.queue.int_ptr), handles)
        finally:
            # Wrapping takes over the references, which must be dropped after a failure too.
            events = [handle and cl.Event.from_int_ptr(handle, retain=False) for handle in handles]
        return events
