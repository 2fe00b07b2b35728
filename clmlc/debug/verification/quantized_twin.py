"""Tells what `weights=` costs from what kernels get wrong, and finds the layers to pin."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from attrs import evolve

from clmlc.compiler.accuracy import WEIGHT_TOLERANCES
from clmlc.compiler.inputs import Arrays, as_stream
from clmlc.compiler.kernels import before_quantizing
from clmlc.compiler.options import Options
from clmlc.compiler.trial import Case, Trial
from clmlc.debug.inspection.weights import weight_bytes
from clmlc.debug.verification.layer_costs import LayerCost, layer_costs
from clmlc.debug.verification.weight_report import WeightCosts
from clmlc.graph import Array, Function
from clmlc.graph.rewriting import merged_origins
from clmlc.ir import interpret
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Take
from clmlc.passes.quantizing import Choice, choose, with_choices

_MARGIN = 0.9
"""The effects of layers add up only roughly as independent errors do."""
_MOST_UNASKED_PINS, _WORTHWHILE = 3, 0.95


class QuantizedTwin:
    """The model in NumPy, with its float weights and with the quantised ones."""

    def __init__(self, source: Function, options: Options) -> None:
        assert options.weights
        self._storage, self._pins = options.weights, options.keep_float32
        self._floats = before_quantizing(source, options)
        layers = (node for node in source.nodes() if isinstance(node.op, Filter | MatMul | Take))
        self._layer_names = set(merged_origins(*layers))
        self._choices = functools.lru_cache(2)(self._choose)
        self._float_outputs = functools.cache(lambda case: interpret(self._floats, case.inputs))

    def _choose(self, pins: tuple[str, ...]) -> list[Choice]:
        return choose(self._floats, self._storage, pins)

    def _pin_for(self, choice: Choice) -> str:
        """Not the name of a pad, say, that has been folded into the layer."""
        names = merged_origins(*choice.layers, choice.weight) or (choice.weight.name,)
        return max(names, key=self._layer_names.__contains__)

    def expected(self, case: Case, pins: tuple[str, ...]) -> Arrays:
        """The reference's outputs, moved by as much as quantising moves NumPy's."""
        function, inputs = with_choices(self._floats, self._choices(pins)), case.inputs
        if case.history is not None:
            stream = {str(n): own for n, own in enumerate([*case.history, inputs])}
            *_, inputs = as_stream(function, stream).values()
        before, after = self._float_outputs(case), interpret(function, inputs)
        return {name: _moved(x, before[name], after[name]) for name, x in case.expected.items()}

    def against_floats(self, trial: Trial, tolerance: float | None) -> Trial:
        """The same plan, held against the reference as it is."""
        if tolerance is None:
            tolerance = max(WEIGHT_TOLERANCES[self._storage], trial.task.tolerance)
        task = evolve(trial.task, cases=[*trial.task.cases], tolerance=tolerance, expected=None)
        return trial.against(task)

    def costs(
        self, kernels: Trial, whole: Trial, made_up: Collection[str], tell: Callable[[str], None]
    ) -> WeightCosts:
        """`whole` is `kernels` against floats. No pins are sought while the kernels are wrong."""
        choices = self._choices(self._pins)
        rounded = {choice: self._pin_for(choice) for choice in choices if choice.quantized}

        @functools.cache
        def layers_on(case: Case) -> list[LayerCost]:
            def worst_error(outputs: Arrays, exact: Arrays) -> float:
                compared = {name: exact[name] for name in case.expected}
                return max(whole.task.errors(outputs, compared).values(), default=0)

            tell("Measuring what each weight costs")
            return layer_costs(self._floats, rounded, case.inputs, worst_error)

        worst = max(whole.task.cases, key=whole.worst_error)
        found = WeightCosts(
            self._storage,
            _error_of(whole),
            _error_of(kernels),
            kernels.task.tolerance,
            worst.name,
            worst.name in made_up,
            tuple(layers_on(worst)),
            {self._pin_for(choice): choice.reason for choice in choices if choice.reason},
            weight_bytes(whole.plan),
        )
        if not (kernels.passes and (pinned := _pinned(whole, layers_on, tell))):
            return found
        return evolve(
            found,
            pins=pinned.options.keep_float32,
            error_with_pins=_error_of(pinned),
            bytes_with_pins=weight_bytes(pinned.plan),
        )


def _moved(reference: Array, before: Array, after: Array) -> Array:
    if not reference.shape == before.shape == after.shape:
        return reference if np.array_equal(before, after) else after
    if reference.dtype.kind != "f":
        return np.where(before == after, reference, after)
    with np.errstate(all="ignore"):
        shift = after.astype(float) - before
        unmoved = np.where(
            (before == after) | (np.isnan(before) & np.isnan(after)), reference, after
        )
        return np.where(np.isfinite(shift), reference + shift, unmoved)


def _error_of(trial: Trial) -> float:
    return max(map(trial.worst_error, trial.task.cases))


def _pinned(
    whole: Trial, layers_on: Callable[[Case], list[LayerCost]], tell: Callable[[str], None]
) -> Trial | None:
    """A run that passes; or, if `whole` does already, one that is better for a few pins."""

    def attempt(trial: Trial, layers: Sequence[LayerCost]) -> Trial:
        pins = dict.fromkeys([*trial.options.keep_float32, *(layer.name for layer in layers)])
        tell(f"Trying with {len(pins)} pinned")
        return trial.changed(keep_float32=tuple(pins))

    def free_layers(trial: Trial) -> list[LayerCost]:
        layers = layers_on(max(trial.task.cases, key=trial.worst_error))
        return [layer for layer in layers if layer.name not in trial.options.keep_float32]

    if whole.passes:
        costliest = sorted(free_layers(whole), key=lambda layer: -layer.effect)
        few = _enough(costliest, 0.5)[:_MOST_UNASKED_PINS]
        trial = attempt(whole, few) if few else whole
        return trial if _error_of(trial) < _WORTHWHILE * _error_of(whole) else None
    trial, fewest = whole, 1
    while not trial.passes:
        if not (free := sorted(free_layers(trial), key=_gain_for_its_bytes, reverse=True)):
            return None
        chosen = _enough(free, _MARGIN * whole.task.tolerance / _error_of(trial))
        # The floor doubles, so that effects which mislead cost few compilations.
        trial, fewest = attempt(trial, max(chosen, free[:fewest], key=len)), 2 * fewest
    return trial


def _gain_for_its_bytes(layer: LayerCost) -> tuple[float, float]:
    """An output such as a class may feel no single layer."""
    return layer.effect**2 / math.prod(layer.shape), layer.error


def _enough(ranked: Sequence[LayerCost], share: float) -> list[LayerCost]:
    """The first that should leave this share of the error, less those that are then needless."""
    if stray := [layer for layer in ranked if math.isinf(layer.effect)]:
        return stray
    left = sum(layer.effect**2 for layer in ranked)
    allowed, chosen = share**2 * left, list[LayerCost]()
    for layer in ranked:
        if left <= allowed:
            break
        chosen.append(layer)
        left -= layer.effect**2
    for layer in sorted(chosen, key=lambda layer: layer.effect):
        if left + layer.effect**2 <= allowed:
            chosen.remove(layer)
            left += layer.effect**2
    return chosen
