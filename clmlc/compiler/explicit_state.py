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
    initial, updates = initial_state(source), source.updates

    def given(inputs: Mapping[str, Array]) -> dict[str, Array]:
        own = {n for n in initial if n in updates or np.array_equal(inputs[n], initial[n])}
        return {name: array for name, array in inputs.items() if name not in own}

    *earlier, last = stream
    module.reset()
    for inputs in earlier:
        run_explicitly(module, given(inputs), {})
    return run_explicitly(module, given(last), updates)
