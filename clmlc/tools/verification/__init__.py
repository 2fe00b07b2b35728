"""`clmlc.verify`: is the answer right, and if not, which step is wrong."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from clmlc.compiler import DEFAULT_TARGET, ESSENTIAL_TEMPLATES, prepare
from clmlc.compiler.accuracy import default_tolerance, difference
from clmlc.compiler.pins import find_pins
from clmlc.compiler.trial import Task, Trial
from clmlc.errors import ClmlcWarning, DeviceError, OptionError
from clmlc.files import PathLike
from clmlc.frontends import import_model
from clmlc.graph import Function, Node
from clmlc.graph.interpreter import evaluate
from clmlc.ir import interpret
from clmlc.ops.suppression import Suppress
from clmlc.plan import Role, Tensor
from clmlc.preprocess import Pipeline
from clmlc.runtime.inputs import accepted_inputs, prepare_inputs, seeded_inputs
from clmlc.runtime.module import Module, load
from clmlc.tools.opening import check_options, is_compiled, options_of, refuse_changes
from clmlc.tools.verification.frameworks import (
    INTERPRETER,
    Arrays,
    NoReferenceError,
    framework_outputs,
    onnx_intermediates,
)
from clmlc.tools.verification.report import Verification

_NOT_IN_A_PLAN = ("tuning", "params", "example_inputs")


def verify(
    model: object,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    compiled: Module | PathLike | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Compares a model on a device with its own framework, and finds the first wrong step.

    Args:
        model: whatever `compile` takes with `options`.
        inputs: by default, seeded random ones.
        compiled: a module made from `model`, or its file, to check instead of a new one.
        tolerance: the largest relative L2 error. The default depends on the precision.
    """
    return run_verification(model, lambda *_: inputs, compiled, tolerance, options, lambda _: None)


def run_verification(
    model: object,
    get_inputs: Callable[
        [list[Tensor], Pipeline | None, Mapping[str, str]], Mapping[str, ArrayLike] | None
    ],
    compiled: Module | PathLike | None,
    tolerance: float | None,
    options: Mapping[str, Any],
    tell: Callable[[str], None],
) -> Verification:
    check_options(options)
    if is_compiled(model):
        raise OptionError(
            "A compiled module holds nothing to compare it with. Give the model that it was made "
            "from, and the module as compiled= (--compiled)."
        )
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise OptionError(f"The tolerance must be a number from 0, not {tolerance!r}.")
    shipped = compiled if compiled is None or isinstance(compiled, Module) else load(compiled)
    arguments = {"target": DEFAULT_TARGET, **options}
    if shipped:
        fixed = {name: value for name, value in options.items() if name not in _NOT_IN_A_PLAN}
        refuse_changes("The module", fixed, shipped._plan)
        arguments = {"device": shipped._device, **options, **options_of(shipped._plan)}
    tell("Reading the model")
    source, settings = prepare(model, **arguments)
    ports = [Tensor(p.name, Role.INPUT, p.shape, p.dtype, p.dtype, 0) for p in source.params]
    given = get_inputs(ports, settings.preprocess, settings.declared)
    if given is None and source.status and source.status.faults:
        given = accepted_inputs(ports, lambda inputs: interpret(source, inputs))
    arrays = prepare_inputs(ports, seeded_inputs(ports) if given is None else given)
    inputs = {port.name: array for port, array in zip(ports, arrays, strict=True)}
    tell("Running the reference")
    reference, expected, not_verified = INTERPRETER, None, ""
    feeds: Arrays = inputs
    if not isinstance(model, Function):
        feeds = _framework_feeds(model, inputs, settings.preprocess, arguments)
        try:
            example = options.get("example_inputs")
            reference, expected = framework_outputs(model, source.outputs, feeds, example)
        except NoReferenceError as error:
            not_verified = str(error)
    if expected is None:
        expected = interpret(source, inputs)
    limit = default_tolerance(source, settings) if tolerance is None else tolerance
    tell("Compiling and running")
    task = Task(source, inputs, expected, limit, arguments.get("device"))
    trial = Trial.of(task, settings, shipped._plan if shipped else None)
    passes, device = trial.passes, str(trial.module.device)
    tell("Checking each step")
    result = Verification(
        passes, device, reference, settings.precision, limit, trial.errors, tuple(trial.steps)
    )
    result = _with_cause(result, trial)
    if result.cause == "import" and reference == "onnxruntime":
        return evolve(result, misread_node=_misread_node(model, task, feeds))
    if not passes and result.first_wrong:
        try:
            result = _with_remedies(result, trial, tell)
        except DeviceError as error:
            warnings.warn(f"No remedy could be tried. {error}", ClmlcWarning, stacklevel=3)
    if not_verified:
        cause = result.cause or "reference"
        return evolve(result, ok=False, cause=cause, not_verified=not_verified)
    return result


def _framework_feeds(
    model: object, inputs: Arrays, pipeline: Pipeline | None, options: Mapping[str, Any]
) -> Arrays:
    """The model's own framework knows nothing of frozen inputs, or of a pipeline."""
    feeds = {**{k: np.asarray(v) for k, v in (options.get("params") or {}).items()}, **inputs}
    if pipeline is None:
        return feeds
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ClmlcWarning)
        bare = import_model(model, *map(options.get, ("shapes", "params", "example_inputs")))
    (fed,) = (param for param in bare.params if param.name == pipeline.input)
    alone = pipeline.function(fed.shape[0], fed.dtype)
    added = {param.name: feeds.pop(param.name) for param in alone.params[1:]}
    return {**feeds, fed.name: interpret(alone, {"frame": feeds[fed.name], **added})["image"]}


def _with_cause(result: Verification, trial: Trial) -> Verification:
    task = trial.task
    if wrong := next((step for step in result.steps if step.error > task.tolerance), None):
        return evolve(result, first_wrong=wrong, cause="overflow" if wrong.overflows else "step")
    if result.ok:
        return result
    for cause, function in (("import", task.source), ("passes", trial.stages.lowered[0][0])):
        pairs = zip(interpret(function, task.inputs).values(), task.expected.values(), strict=True)
        if any(difference(*pair) > task.tolerance for pair in pairs):
            return evolve(result, cause=cause)
    drifted = (step for step in result.steps if step.accumulated_error > task.tolerance)
    last = result.steps[-1] if result.steps else None
    return evolve(result, first_wrong=next(drifted, last), cause="rounding")


def _misread_node(model: object, task: Task, feeds: Arrays) -> str:
    nodes = [node for node in task.source.nodes() if node.origins and not node.is_constant]
    theirs = onnx_intermediates(model, [node.name for node in nodes], feeds)
    named = [node for node in nodes if node.name in theirs]
    ours = evaluate(named, {param: task.inputs[param.name] for param in task.source.params})
    padded: set[Node] = set()
    for node in nodes:
        if isinstance(node.op, Suppress) or not padded.isdisjoint(node.args):
            padded.add(node)
    for node, value in zip(named, ours, strict=True):
        if node in padded and value.ndim == theirs[node.name].ndim:
            value = value[tuple(map(slice, theirs[node.name].shape))]
        if difference(value, theirs[node.name]) > task.tolerance:
            return node.origins[-1]
    return ""


def _with_remedies(result: Verification, trial: Trial, tell: Callable[[str], None]) -> Verification:
    """Only what a run has shown to help is suggested."""
    options, step = trial.options, result.first_wrong
    assert step
    if result.cause == "step" and step.template not in ("", *ESSENTIAL_TEMPLATES):
        tell(f"Trying without the template {step.template}")
        disabled = (*options.disabled_templates, step.template)
        if trial.changed(disabled_templates=disabled).passes:
            result = evolve(result, disabled_templates=disabled)
    if options.precision == "float32":
        return result
    tell("Trying float32")
    if trial.changed(precision="float32").passes and (pins := find_pins(trial, tell)):
        result = evolve(result, keep_float32=(*options.keep_float32, *pins))
        if result.cause == "step" and math.isinf(step.error):
            # The result would fit a half, but a weight or a partial sum does not.
            result = evolve(result, cause="overflow", disabled_templates=())
    return result
