"""Runs one plan in a runner, and sends only what the runner does not have."""

import hashlib
import itertools
import math
import struct
import warnings
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NoReturn, Self, TypeVar

import numpy as np

from clmlc.arrays import Array
from clmlc.errors import ClmlcWarning, DeviceError
from clmlc.plan import Plan, artifact
from clmlc.plan.clml import ClmlStep
from clmlc.plan.wire import Reader, Writer
from clmlc.progress import BuildBar
from clmlc.runtime.profile import Profile
from clmlc.runtime.remote.channel import Piece
from clmlc.runtime.remote.session import Command, Session, read_text, session
from clmlc.runtime.timeline import Timeline
from clmlc.runtime.timing import Timing

T = TypeVar("T")
_SMALLEST_STORED_BYTES = 1 << 15
_identifiers = itertools.count()


class RemoteExecutor:
    """After a crash or a lost connection, the next call connects and loads again."""

    def __init__(self, plan: Plan, address: str) -> None:
        self._whole_plan, self._address = plan, address
        self._identifier, self._kernels = next(_identifiers), _count_kernels(plan)
        self._load(session(address))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._outputs(self._request(Command.RUN, 0, inputs))

    def run_profiled(self, inputs: Sequence[Array]) -> tuple[list[Array], Profile]:
        reply = self._request(Command.PROFILE, True, inputs)
        profile = self._profile(reply)
        return self._outputs(reply), profile

    def profile(self, inputs: Sequence[Array]) -> Profile:
        """Leaves the outputs on the device."""
        return self._profile(self._request(Command.PROFILE, False, inputs))

    def benchmark(self, inputs: Sequence[Array], runs: int | None) -> Timing:
        reply = self._request(Command.BENCHMARK, runs or 0, inputs)
        return Timing(reply.u32(), reply.u64() / 1e6, reply.u64() / 1e6, reply.u64() / 1e6)

    def timelines(self, inputs: Sequence[Array], runs: int, with_events: bool) -> list[Timeline]:
        command = Command.TIMELINES if with_events else Command.PLAIN_TIMELINES
        reply = self._request(command, runs, inputs)
        return [self._timeline(reply) for _ in range(runs)]

    def exclusively(self, work: Callable[[], T]) -> T:
        """No buffer can be bound here."""
        return work()

    def beside(self, plan: Plan) -> "RemoteExecutor":
        return RemoteExecutor(plan, self._address)

    def in_forked_child(self) -> Self:
        return self

    def in_process(self) -> NoReturn:
        raise DeviceError(
            f"This module runs in another process, on {self.device}. For its workspace or "
            "its buffers, choose a local device such as 'gpu'."
        )

    @property
    def description(self) -> str:
        return f"{self.device}, with {self.clml}" if self.clml else str(self.device)

    def _load(self, runner: Session) -> None:
        pieces = artifact.encode(self._whole_plan)
        is_far = runner.link.environment is None
        names = {
            index: (hashlib.sha256(piece).hexdigest(), zlib.crc32(piece))
            for index, piece in enumerate(pieces)
            if is_far and memoryview(piece).nbytes >= _SMALLEST_STORED_BYTES
        }
        withheld = set(names)
        while True:
            listing = self._listing(pieces, names, withheld)
            with runner.lock, BuildBar() as show:
                reply = runner.request(Command.LOAD, *listing, kernels=self._kernels, on_build=show)
            missing = {index for index in range(len(pieces)) if reply.u32()}
            if not missing:
                break
            withheld -= missing
        weakref.finalize(self, runner.dropped.append, self._identifier)
        self.clml, warning = read_text(reply), read_text(reply)
        self.uses_arena = bool(reply.u32())
        self.plan = self._whole_plan
        if not self.clml and any(isinstance(step, ClmlStep) for step in self.plan.steps):
            self.plan = self.plan.fallback or self.plan
        self._session, self.device = runner, runner.device
        if warning:
            warnings.warn(warning, ClmlcWarning, stacklevel=1)

    def _listing(
        self, pieces: Sequence[Piece], names: dict[int, tuple[str, int]], withheld: Collection[int]
    ) -> Iterator[Piece]:
        sizes = [memoryview(piece).nbytes for piece in pieces]
        yield struct.pack("<IQI", self._identifier, sum(sizes), len(pieces))
        for index, piece in enumerate(pieces):
            name, checksum = names.get(index, ("", 0))
            head = Writer()
            head.u64(sizes[index])
            head.text(name)
            head.u32(checksum)
            head.u32(index not in withheld)
            yield head.content
            if index not in withheld:
                yield piece

    def _request(self, command: Command, argument: int, inputs: Sequence[Array]) -> Reader:
        while True:
            runner = self._session
            with runner.lock:
                if runner.is_open:
                    head = struct.pack("<II", self._identifier, argument)
                    return _exchange(runner, command, head, inputs, self._kernels)
                if runner is self._session:
                    self._load(session(self._address))

    def _outputs(self, reply: Reader) -> list[Array]:
        arrays = []
        for index in self.plan.outputs:
            shape, dtype = reply.each(reply.u32), np.dtype(self.plan.tensors[index].dtype)
            content = reply.take(math.prod(shape) * dtype.itemsize)
            arrays.append(np.frombuffer(content, dtype).reshape(shape).copy())
        return arrays

    def _profile(self, reply: Reader) -> Profile:
        times = [nanoseconds / 1e6 for nanoseconds in reply.each(reply.u64)]
        return Profile.of(self.plan, self.description, times)

    def _timeline(self, reply: Reader) -> Timeline:
        times = reply.u64() / 1e6, reply.u64() / 1e6
        spans = [s if any(s) else None for s in reply.each(lambda: (reply.u64(), reply.u64()))]
        first, end = len(self.plan.inputs), len(spans) - len(self.plan.outputs)
        return Timeline.of(*times, spans[:first], spans[first:end], spans[end:])


def _count_kernels(plan: Plan) -> int:
    own = sum(len(step.labels) if isinstance(step, ClmlStep) else 1 for step in plan.steps)
    return own + (_count_kernels(plan.fallback) if plan.fallback else 0)


def _exchange(
    runner: Session, command: Command, head: bytes, inputs: Sequence[Array], kernels: int
) -> Reader:
    # After any failure, nothing is known about the inputs that the runner holds.
    held, runner.inputs = runner.inputs, {}
    parts = [head]
    for position, array in enumerate(inputs):
        content = array.tobytes()
        if held.get(position) == content:
            parts.append(struct.pack("<I", False))
        else:
            held[position] = content
            parts += (struct.pack("<IQ", True, len(content)), content)
    reply = runner.request(command, *parts, kernels=kernels)
    runner.inputs = held
    return reply
