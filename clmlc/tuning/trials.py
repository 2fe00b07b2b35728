"""Has workers time the schedules that a search proposes."""

import itertools
import numbers
import pickle
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from attrs import frozen

from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.pricing import Schedule
from clmlc.backends.opencl.scheduling import INPUT_SCOPE, knobs_of
from clmlc.errors import OptionError
from clmlc.tuning.cluster import ClusterWorker
from clmlc.tuning.layer import Layer
from clmlc.tuning.worker import Worker

_CANDIDATE_SECONDS = 60


@frozen(eq=False)
class Trial:
    spec: KernelSpec
    schedule: Schedule
    is_last: bool = False
    """No further trial of this layer will come."""


def check_budget(seconds: float) -> None:
    if not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise OptionError(f"The time budget must be more than 0 seconds, not {seconds!r}.")


class _CutLayer:
    """A layer in a file, for the workers. The first to need it cuts it."""

    def __init__(self, path: Path) -> None:
        self.path, self.under_way, self.is_ending = path, 0, False
        self._cutting = threading.Lock()

    def file_for(self, trial: Trial) -> Path:
        with self._cutting:
            if not self.path.exists():
                scopes = knobs_of(trial.spec, trial.schedule.template).get(INPUT_SCOPE, [])
                self.path.write_bytes(pickle.dumps(Layer.cut_from(trial.spec, list(scopes))))
        return self.path


class Trials:
    """Workers generate and build candidates side by side, and take turns to time them.

    The functions that it is given are called one at a time. `report` gets what `Worker.trial` does.
    """

    def __init__(
        self,
        workers: Sequence[Worker | ClusterWorker],
        propose: Callable[[], Trial | None],
        report: Callable[[Trial, float | None], None],
    ) -> None:
        self._workers, self._propose, self._report = workers, propose, report
        self._choosing, self._measuring = threading.Lock(), threading.Lock()
        self._layers: dict[KernelSpec, _CutLayer] = {}
        self._numbers = itertools.count()
        self._stop = threading.Event()
        self._error: BaseException | None = None

    def run(self, goes_on: Callable[[], bool]) -> None:
        with tempfile.TemporaryDirectory(prefix="clmlc-") as folder:
            jobs = [(worker, Path(folder)) for worker in self._workers]
            threads = [threading.Thread(target=self._work, args=job) for job in jobs]
            try:
                is_wanted = goes_on()
                for thread in threads if is_wanted else ():
                    thread.start()
                while is_wanted and any(t.is_alive() for t in threads) and not self._stop.wait(0.1):
                    with self._choosing:
                        is_wanted = goes_on()
            finally:
                self._stop.set()
                for worker in self._workers:
                    worker.close()
                for thread in filter(threading.Thread.is_alive, threads):
                    thread.join()
        if self._error is not None:
            raise self._error

    def _work(self, worker: Worker | ClusterWorker, folder: Path) -> None:
        try:
            while not self._stop.is_set() and (job := self._next(folder)) is not None:
                trial, layer = job
                file = layer.file_for(trial)
                outcome = worker.trial(file, trial.schedule, _CANDIDATE_SECONDS, self._measuring)
                with self._choosing:
                    if not self._stop.is_set():
                        self._report(trial, outcome)
                    layer.under_way -= 1
                    if layer.is_ending and not layer.under_way:
                        self._layers.pop(trial.spec).path.unlink()
        except BaseException as error:
            if not self._stop.is_set():
                self._error = error
                self._stop.set()
        finally:
            worker.close()

    def _next(self, folder: Path) -> tuple[Trial, _CutLayer] | None:
        with self._choosing:
            if (trial := self._propose()) is None:
                return None
            fresh = _CutLayer(folder / str(next(self._numbers)))
            layer = self._layers.setdefault(trial.spec, fresh)
            layer.under_way, layer.is_ending = layer.under_way + 1, trial.is_last
            return trial, layer
