"""The right outputs for the inputs that `verify` tries."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from attrs import frozen

from clmlc.compiler.inputs import Arrays, naming
from clmlc.compiler.trial import Case, quietly
from clmlc.debug.verification.frameworks import NoReferenceError, open_framework
from clmlc.errors import RunError
from clmlc.frontends import import_model
from clmlc.graph import Function
from clmlc.ir import interpret
from clmlc.preprocess import Pipeline

INTERPRETER = "clmlc's NumPy interpreter"


@frozen
class Reference:
    name: str
    cases: list[Case]
    not_verified: str = ""
    """Why the interpreter stands in for the model's own framework."""


def run_reference(
    model: object,
    source: Function,
    sets: Mapping[str, Arrays],
    optional: Collection[str],
    to_feeds: Callable[[Arrays], Arrays],
    example_inputs: object,
) -> Reference:
    """A set among `optional` that the reference rejects gets no case."""

    def cases(run: Callable[[Arrays], Arrays]) -> list[Case]:
        found = []
        for name, inputs in sets.items():
            try:
                with naming(name):
                    found.append(Case(name, inputs, run(inputs)))
            except (NoReferenceError, RunError) as error:
                if name in optional:
                    continue
                if isinstance(error, NoReferenceError):
                    raise NoReferenceError(f"{name}: {error}") from error
                raise
        return found

    not_verified = ""
    if not isinstance(model, Function):
        try:
            framework, run = open_framework(model, source.outputs, example_inputs)
            return Reference(framework, cases(lambda inputs: run(to_feeds(inputs))))
        except NoReferenceError as error:
            not_verified = str(error)
    return Reference(INTERPRETER, cases(functools.partial(interpret, source)), not_verified)


def feeds_maker(
    model: object, pipeline: Pipeline | None, options: Mapping[str, Any]
) -> Callable[[Arrays], Arrays]:
    """The model's own framework knows nothing of frozen inputs, or of a pipeline."""
    frozen_inputs = {k: np.asarray(v) for k, v in (options.get("params") or {}).items()}
    if pipeline is None:
        return lambda inputs: {**frozen_inputs, **inputs}
    with quietly():
        bare = import_model(
            model, options.get("shapes"), options.get("params"), options.get("example_inputs")
        )
    (fed,) = (param for param in bare.params if param.name == pipeline.input)
    graph = pipeline.function(fed.shape[0], fed.dtype)

    def to_feeds(inputs: Arrays) -> Arrays:
        feeds = {**frozen_inputs, **inputs}
        added = {param.name: feeds.pop(param.name) for param in graph.params[1:]}
        return {**feeds, fed.name: interpret(graph, {"frame": feeds[fed.name], **added})["image"]}

    return to_feeds
