"""Runs a module as its function is written: with its state among the inputs and outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from clmlc.arrays import Array
from clmlc.compiler.inputs import initial_state
from clmlc.errors import RunError
from clmlc.graph import Function
from clmlc.runtime.module import Module
from clmlc.runtime.state import IS_LOST


def run_explicitly(
    module: Module, inputs: Mapping[str, Array], updates: Mapping[str, str]
) -> dict[str, Array]:
    """`updates` has an output's name for each state to read afterwards."""
    state = {tensor.name: inputs[tensor.name] for tensor in module.state if tensor.name in inputs}
    module.set_state(state)
    try:
        outputs = module.run({name: array for name, array in inputs.items() if name not in state})
    except RunError as error:
        # No stream of the user's is lost here.
        raise RunError(str(error).removesuffix(IS_LOST)) from error
    after = module.get_state() if updates else {}
    return {**outputs, **{output: after[name] for name, output in updates.items()}}


def run_stream(
    module: Module, stream: Sequence[Mapping[str, Array]], source: Function
) -> dict[str, Array]:
    """The last run's outputs. Of the given state, only what another entry has written is set."""
    initial, updates, outputs = initial_state(source), source.updates, dict[str, Array]()
    module.reset()
    for inputs in stream:
        own = {
            name
            for name in initial
            if name in updates or np.array_equal(inputs[name], initial[name])
        }
        outputs = run_explicitly(module, {n: x for n, x in inputs.items() if n not in own}, updates)
    return outputs
