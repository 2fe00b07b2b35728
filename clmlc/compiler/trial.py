"""One compilation of a model, held against the outputs that it should give."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from attrs import define, evolve, field, frozen

from clmlc.backends.stages import Stages
from clmlc.compiler.accuracy import difference
from clmlc.compiler.options import Options
from clmlc.compiler.pipeline import build_plan
from clmlc.compiler.steps import StepCheck, check_steps
from clmlc.errors import ClmlcWarning, OptionError
from clmlc.graph import Array, Function
from clmlc.plan import Plan
from clmlc.runtime.module import Module
from clmlc.runtime.remote import DeviceRequest


@frozen
class Task:
    source: Function
    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]
    tolerance: float
    device: DeviceRequest


@define(slots=False)
class Trial:
    task: Task
    options: Options
    plan: Plan
    stages: Stages
    module: Module = field(init=False)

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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ClmlcWarning)
            trial = Trial.of(self.task, evolve(self.options, **options))
            _ = trial.errors
        return trial

    @functools.cached_property
    def errors(self) -> dict[str, float]:
        """By output."""
        outputs = self.module.run(self.task.inputs)
        return {n: difference(outputs[n], wanted) for n, wanted in self.task.expected.items()}

    @property
    def passes(self) -> bool:
        return all(error <= self.task.tolerance for error in self.errors.values())

    @functools.cached_property
    def steps(self) -> list[StepCheck]:
        plan = (self.module._runner or self.module._executor).plan
        function, lowered = self.stages.lowered[-1 if plan is self.plan else 0]
        return check_steps(plan, function, lowered, self.task.inputs, self.task.device)


def _outline(plan: Plan) -> list[object]:
    tensors = [(t.shape, t.storage, t.elements, t.scope, t.layout) for t in plan.tensors]
    steps = [(step.name, step.nodes, step.reads, step.writes) for step in plan.steps]
    return [tensors, steps, plan.fallback and _outline(plan.fallback)]
