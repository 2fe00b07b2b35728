"""One compilation of a model, held against the outputs that it should give."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from attrs import define, evolve, field, frozen

from clmlc.backends.stages import Stages
from clmlc.compiler.accuracy import difference, floors
from clmlc.compiler.explicit_state import run_explicitly, run_stream
from clmlc.compiler.inputs import Arrays
from clmlc.compiler.options import Options
from clmlc.compiler.pipeline import build_plan
from clmlc.compiler.step_checks import StepCheck, check_steps
from clmlc.errors import ClmlcWarning, OptionError, RunError
from clmlc.graph import Function
from clmlc.plan import Plan
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.module import Module, internals


@frozen(eq=False)
class Case:
    name: str
    inputs: Arrays
    expected: Arrays
    """The outputs that are compared."""
    history: Sequence[Arrays] | None = None
    """The earlier inputs, if the device is to carry the state itself from the start."""


def with_whole_stream(source: Function, cases: list[Case]) -> list[Case]:
    """Each case is given its state. One more shows what adds up, and the module's initial state."""
    if not (source.state and cases):
        return cases
    *earlier, last = cases
    history = [case.inputs for case in earlier]
    return [*cases, evolve(last, name=f"{last.name}, streamed", history=history)]


def run_case(module: Module, source: Function, case: Case) -> Arrays:
    if case.history is None:
        return run_explicitly(module, case.inputs, source.updates)
    return run_stream(module, [*case.history, case.inputs], source)


@frozen
class Task:
    source: Function
    cases: list[Case]
    """The one that failed last moves to the front, so that a bad trial usually takes one run."""
    tolerance: float
    device: DeviceRequest
    expected: Callable[[Case, tuple[str, ...]], Arrays] | None = None
    """With `weights=`, pins change the weights. This then gives a case's outputs under the pins."""
    _floors: dict[str, float] = field(init=False)

    @_floors.default
    def _floors_of_cases(self) -> dict[str, float]:
        return floors(self.source, [case.expected for case in self.cases])

    def errors(self, outputs: Arrays, expected: Arrays) -> dict[str, float]:
        return {n: difference(outputs[n], array, self._floors[n]) for n, array in expected.items()}


@contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ClmlcWarning)
        yield


@define
class Trial:
    task: Task
    options: Options
    plan: Plan
    stages: Stages
    module: Module = field(init=False)
    run_errors: dict[Case, str] = field(init=False, factory=dict)
    """The message of each run that has failed."""
    _errors: dict[Case, dict[str, float]] = field(init=False, factory=dict)
    _steps: dict[Case, list[StepCheck]] = field(init=False, factory=dict)

    def __attrs_post_init__(self) -> None:
        self.module = Module(self.plan, self.task.device)

    @classmethod
    def of(cls, task: Task, options: Options, shipped: Plan | None = None) -> "Trial":
        """With `shipped`, that plan runs. Compiling again only tells what its steps compute."""
        stages = Stages()
        plan = build_plan(task.source, options, stages)
        if shipped and _outline(shipped) != _outline(plan):
            raise OptionError(
                "The compiled module was not made from this model with these options. Use the "
                "release of clmlc, the tuning records and the params that it was compiled with."
            )
        return cls(task, options, shipped or plan, stages)

    def changed(self, **options: Any) -> "Trial":
        """The first trial has already given every warning."""
        with quietly():
            trial = Trial.of(self.task, evolve(self.options, **options))
            _ = trial.failed
        return trial

    def against(self, task: Task) -> "Trial":
        """The same module, on the same cases, with other expectations."""
        trial = Trial(task, self.options, self.plan, self.stages)
        trial.module, trial._steps = self.module, self._steps
        return trial

    def expected(self, case: Case) -> Arrays:
        restate = self.task.expected
        return restate(case, self.options.keep_float32) if restate else case.expected

    def errors(self, case: Case) -> dict[str, float]:
        """By output."""
        if case not in self._errors:
            self._errors[case] = self._run(case)
        return self._errors[case]

    def _run(self, case: Case) -> dict[str, float]:
        try:
            outputs, expected = run_case(self.module, self.task.source, case), self.expected(case)
        except RunError as error:
            # The reference took these inputs, so the build is at fault: a half has overflowed, say.
            self.run_errors[case] = str(error)
            return dict.fromkeys(case.expected, math.inf)
        return self.task.errors(outputs, expected)

    def passes_on(self, case: Case) -> bool:
        return self.worst_error(case) <= self.task.tolerance

    def worst_error(self, case: Case) -> float:
        worst = max(self.errors(case).values(), default=0.0)
        return math.inf if case in self.run_errors else worst

    @property
    def failed(self) -> Case | None:
        """A case that misses the tolerance. Those after it are not run."""
        cases = self.task.cases
        if failed := next((case for case in cases if not self.passes_on(case)), None):
            cases.insert(0, cases.pop(cases.index(failed)))
        return failed

    @property
    def passes(self) -> bool:
        return self.failed is None

    def steps(self, case: Case) -> list[StepCheck]:
        if case not in self._steps:
            plan = internals(self.module).executor.plan
            function, lowered = self.stages.lowered[-1 if plan is self.plan else 0]
            self._steps[case] = check_steps(plan, function, lowered, case.inputs, self.task.device)
        return self._steps[case]


def _outline(plan: Plan) -> list[object]:
    tensors = [(t.shape, t.storage, t.elements, t.scope, t.layout) for t in plan.tensors]
    steps = [(step.name, step.nodes, step.reads, step.writes) for step in plan.steps]
    return [tensors, steps, plan.fallback and _outline(plan.fallback)]
