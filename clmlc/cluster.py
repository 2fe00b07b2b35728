"""Runs tasks on the workers of a Dask cluster, each of which owns a device."""

import importlib.util
import logging
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from clmlc.errors import DeviceError, Error
from clmlc.version import VERSION

Future = Any
"""Dask is optional and only half typed, so its objects are untyped here."""
_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 60


class Cluster:
    """Dask runs a task again, and remakes what it needs, if its worker is lost."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._assigned: list[tuple[str, Future]] = []
        self._assigning = threading.Lock()

    def workers(self) -> list[str]:
        """Their addresses. Waits a while if there is none."""
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (addresses := list(self._client.nthreads())):
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"The scheduler at {self._address} has no workers. On each machine with a "
                    f"device, run: dask worker {self._address} --nthreads 1"
                )
            time.sleep(0.2)
        return addresses

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """A task's future may be an argument of another, which gets its result."""
        # Left to itself, Dask would queue tasks at the one worker that has their shared bytes.
        with self._assigning:
            self._assigned = [entry for entry in self._assigned if not entry[1].done()]
            loads = Counter(worker for worker, _ in self._assigned)
            idlest = min(self.workers(), key=loads.__getitem__)
            future = self._client.submit(
                function, *arguments, pure=False, workers=[idlest], allow_other_workers=True
            )
            self._assigned.append((idlest, future))
        return future

    def share(self, content: bytes) -> Future:
        """Sends bytes once, for many tasks. Unlike scattered data, they outlive any worker."""
        return self._client.submit(bytes, content, pure=False)

    def result(self, future: Future, stop: threading.Event | None = None) -> Any:
        """None, with the task withdrawn, once `stop` is set."""
        while not (stop and stop.is_set()):
            try:
                return future.result(timeout=1)
            except TimeoutError:
                if future.status == "error":
                    raise
                self.workers()
        future.cancel()
        return None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.result(self.submit(function, *arguments))

    def on_every_worker(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The results from those workers that stay to answer."""
        answers = self._client.run(function, *arguments, on_error="return").values()
        for answer in answers:
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return [answer for answer in answers if not isinstance(answer, OSError)]


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    if importlib.util.find_spec("distributed") is None:
        raise Error('A scheduler needs Dask. In the checkout, run: pip install ".[cluster]"')
    dask = importlib.import_module("distributed")
    # Dask would log a traceback for what is reported below in a line.
    with dask.utils.silence_logging_cmgr(logging.CRITICAL), warnings.catch_warnings():
        # Models and photos travel inside tasks on purpose.
        warnings.filterwarnings("ignore", "Sending large graph")
        with _open(dask, address) as client:
            try:
                cluster = Cluster(client, address)
                cluster.workers()
                _check_versions(client, VERSION)
                yield cluster
            except dask.KilledWorker as error:
                raise DeviceError(
                    "One task crashed several workers in turn. Their logs may say why; try the "
                    "model on one of them without --scheduler."
                ) from error
            # Without its scheduler, a client raises errors of many types.
            except Exception as error:
                if client.status == "running" and not isinstance(error, CancelledError | OSError):
                    raise
                raise DeviceError(
                    f"Lost the cluster at {address} ({type(error).__name__}). Check that its "
                    "scheduler is up, and run again."
                ) from error


def _open(dask: Any, address: str) -> Any:
    try:
        return dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"Cannot reach a Dask scheduler at {address!r}: {error}. Start one with "
            "`dask scheduler`, and give its address as tcp://HOST:PORT."
        ) from error


def _check_versions(client: Any, version: str) -> None:
    # A lambda travels whole, so this also runs where clmlc is missing.
    ask = lambda: __import__("clmlc").__version__  # noqa: E731
    answers = client.run(ask, on_error="return")
    try:
        answers["the scheduler"] = client.run_on_scheduler(ask)
    except ImportError as error:
        answers["the scheduler"] = error
    for name, answer in answers.items():
        if answer != version and not isinstance(answer, OSError):
            raise DeviceError(f"Install clmlc {version} for {name}, which has: {answer}.")
