"""Builds OpenCL programs, and caches their binaries on disk."""

import contextlib
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyopencl as cl
from pyopencl._cl import _Program as Program

from clmlc.errors import DeviceError
from clmlc.progress import BuildBar
from clmlc.runtime import cache
from clmlc.runtime.device import Device
from clmlc.runtime.local.devices import INSTALL_ADVICE
from clmlc.runtime.quirks import build_threads

BUILD_OPTIONS = b"-cl-mad-enable"
_PROGRAMS_IN_MEMORY = 512
_DIGEST_BYTES = hashlib.sha256().digest_size
# Workspaces share the driver's compiler, so the process builds one batch or program at a time.
_building = threading.Lock()


class ProgramCache:
    """Uses pyopencl's bare program class, whose wrapper has a second cache and prints logs."""

    def __init__(self, context: cl.Context, device: Device) -> None:
        self._context = context
        self._device = device
        self._recent: OrderedDict[str, Program] = OrderedDict()
        self._lock = threading.Lock()
        self.source_builds = 0
        """How many programs the driver had to compile from source."""

    def prebuild(self, sources: Iterable[str]) -> None:
        """Warms the cache, on as many threads as the driver bears. Failures are left to `get`."""
        threads, distinct = build_threads(self._device), dict.fromkeys(sources)
        with _building, BuildBar() as show, ThreadPoolExecutor(threads) as pool:
            each: Callable[..., Iterable[Program | None]] = pool.map if threads > 1 else map
            found = zip(distinct, each(self._find, distinct), strict=True)
            missing = [source for source, program in found if not program]
            show(0, len(missing))
            for built, _ in enumerate(each(self._attempt, missing), 1):
                show(built, len(missing))

    def get(self, source: str) -> Program:
        with _building:
            # A compiler that ran out of memory may find enough the next time.
            return self._attempt(source) or self._obtain(source)

    def _attempt(self, source: str) -> Program | None:
        try:
            return self._obtain(source)
        except (DeviceError, cl.Error):
            return None

    def _obtain(self, source: str) -> Program:
        return self._find(source) or self._remember(source, self._compile(source))

    def _find(self, source: str) -> Program | None:
        program = self._recent.get(source) or self._load(source)
        return program and self._remember(source, program)

    def _remember(self, source: str, program: Program) -> Program:
        with self._lock:
            self._recent[source] = program
            self._recent.move_to_end(source)
            if len(self._recent) > _PROGRAMS_IN_MEMORY:
                self._recent.popitem(last=False)
        return program

    def _path(self, source: str) -> Path | None:
        device = self._device
        key = "\0".join((device.name, device.driver, BUILD_OPTIONS.decode(), source))
        folder = cache.usable_folder("programs")
        return folder and folder / hashlib.sha256(key.encode()).hexdigest()

    def _load(self, source: str) -> Program | None:
        path = self._path(source)
        if not (path and (entry := cache.read(path))):
            return None
        try:
            binary = entry[_DIGEST_BYTES:]
            # Drivers crash on damaged binaries, so they must never see one.
            if entry[:_DIGEST_BYTES] != _digest(path, binary):
                return None
            program = Program(self._context, [self._device.handle], [binary])
            program._build(BUILD_OPTIONS, [self._device.handle])
        except cl.Error:
            return None
        return program

    def _compile(self, source: str) -> Program:
        program = Program(self._context, source)
        try:
            program._build(BUILD_OPTIONS, [self._device.handle])
        except cl.Error as error:
            log = program.get_build_info(self._device.handle, cl.program_build_info.LOG)
            raise DeviceError(
                f"{self._device} could not build a kernel:\n{str(log).strip() or error}\n"
                f"Choose another device with CLMLC_DEVICE. {INSTALL_ADVICE}"
            ) from error
        with self._lock:
            self.source_builds += 1
        if os.environ.get("CLMLC_PROGRAM_CACHE") != "0" and (path := self._path(source)):
            self._store(path, program)
        return program

    def _store(self, path: Path, program: Program) -> None:
        # A cache that cannot be written costs time, and nothing else.
        with contextlib.suppress(OSError, cl.Error):
            # An adopted context may have several devices.
            position = program.get_info(cl.program_info.DEVICES).index(self._device.handle)
            binary = program.get_info(cl.program_info.BINARIES)[position]
            cache.write(path, _digest(path, binary) + binary)


def _digest(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()
