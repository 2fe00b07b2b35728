"""Runs a module as its function is written: with its state among the inputs and outputs."""

from collections.abc import Mapping

from clmlc.arrays import Array
from clmlc.runtime.module import Module


def run_explicitly(
    module: Module, inputs: Mapping[str, Array], updates: Mapping[str, str]
) -> dict[str, Array]:
    """`updates` has an output's name for each state to read afterwards."""
    state = {tensor.name: inputs[tensor.name] for tensor in module.state}
    module.set_state(state)
    outputs = module.run({name: array for name, array in inputs.items() if name not in state})
    after = module.get_state() if updates else {}
    return {**outputs, **{output: after[name] for name, output in updates.items()}}
