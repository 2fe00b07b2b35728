"""Exports a module, unless one call would change what a later call gives."""

import inspect
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from clmlc.errors import ModelError
from clmlc.frontends.pytorch import caches
from clmlc.frontends.pytorch.state import (
    State,
    differences,
    preserved,
    state_of,
    summary,
    version,
    weights_of,
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

KEEPS_NO_STATE = (
    "A call changes it, and a compiled model keeps nothing between runs. Take it as an input "
    "and return its new value, or call eval() if only training changes it."
)
CHANGES_INPUT = (
    "A call changes it in place, and a compiled model never changes your arrays. "
    "Work on a copy, such as x.clone(), and return that if you need the new value."
)
_MOST_NAMED = 8
_IDEMPOTENT = ("abs", "clamp", "clamp_max", "clamp_min", "hardtanh", "relu")
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
"""What these hold shows only in the results."""
_ASSERT_TYPE = torch.ops.aten._assert_tensor_metadata.default
_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__


def declared_keywords(module: Any) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def trace(module: Any, arguments: Arguments) -> Any:
    caches.refuse_any(arguments, "an input")
    watch = _Watch(module, wants_cache=arguments[1].get("use_cache") is True)
    with (
        preserved(module),
        module.register_forward_pre_hook(watch.before, prepend=True, with_kwargs=True),
        module.register_forward_hook(watch.after),
        watch,
    ):
        program = torch.export.export(module, *_copy(arguments), strict=False)
    if watch.written_inputs:
        _check_only_idempotent(program, watch.written_inputs)
    if watch.changed:
        _check_only_caches(module, arguments, watch.changed)
    return program


def ends_of(program: Any) -> list[tuple[Any, Any]]:
    """Each result and each change that the program makes: its description, and its value."""
    values = program.graph.output_node().args[0]
    return list(zip(program.graph_signature.output_specs, values, strict=True))


def is_idempotent(name: str, value: Any) -> bool:
    """Whether an input's new value is all that is read of it, and a second call would keep it.

    Then a call gives the same with the changed input, as after a leading `ReLU(inplace=True)`.
    """
    sources = [
        # Export asserts an input's type, which reads no value.
        (x.name, sum(user.target is not _ASSERT_TYPE for user in x.users))
        for x in value.all_input_nodes
    ]
    op = getattr(value.target, "__name__", "").partition(".")[0]
    return op in _IDEMPOTENT and sources == [(name, 1)]


def _check_only_idempotent(program: Any, written: list[str]) -> None:
    changes = {
        spec.target: end
        for spec, end in ends_of(program.run_decompositions({}))
        if spec.kind.name == "USER_INPUT_MUTATION"
    }
    changing = [name for name, end in changes.items() if not is_idempotent(name, end)]
    if changing or len(changes) < len(written):
        raise _input_refusal((changing or written)[0])


def _copy(arguments: Arguments) -> Any:
    """Export takes a tensor that is passed twice for one input."""
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)


def refusal(paths: Iterable[str]) -> ModelError:
    names = list(paths)
    listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    return ModelError(f"The model has state: {listed}. {KEEPS_NO_STATE}")


class _Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Looks from inside the trace, since export undoes or misses some changes without a word."""

    def __init__(self, module: Any, wants_cache: bool) -> None:
        super().__init__()
        self._wants_cache = wants_cache
        self.changed: list[str] = []
        self.written_inputs: list[str] = []
        self._names = {id(tensor): name for name, tensor in weights_of(module).items()}
        self._depth = 0

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._weights, self._state = weights_of(module), state_of(module)
        # A recurrent layer swaps the weights in its list for export's stand-ins.
        self._names |= {id(tensor): name for name, tensor in self._weights.items()}
        self._marks = self._marked(self._state) | _random_states()
        names = itertools.chain(declared_keywords(module), itertools.count())
        given = dict(zip(names, args, strict=False)) | kwargs
        states = {name: state_of(value) for name, value in given.items()}
        self._inputs = {name: (state, self._laid_out(state)) for name, state in states.items()}
        self._versions = {
            id(x): version(x)
            for state in (self._state, *states.values())
            for x in state.values()
            if isinstance(x, torch.Tensor)
        }

    def after(self, module: Any, _: object, result: object) -> object:
        """Gives the result that export is to see."""
        self._depth -= 1
        if self._depth:
            return result
        for name, (state, marks) in self._inputs.items():
            changed = differences(marks, self._laid_out(state_of(state["self"])))
            # A dict of features may gain some, and be the result.
            if isinstance(result, dict) and result is state["self"]:
                changed = [path for path in changed if path in marks]
            if changed:
                raise _input_refusal(name)
            self.written_inputs += [str(name) for _ in self._written(state)]
        self.changed = differences(self._marks, self._marked(state_of(module)) | _random_states())
        weights, written = weights_of(module), self._written(self._state)
        replaced = [name for name, x in self._weights.items() if weights.get(name) is not x]
        # If only weights are written to, the importer lists them with the other blockers.
        if replaced or set(written) - weights.keys() or (written and self.changed):
            raise refusal(dict.fromkeys(replaced + written))
        self.changed += [path for path, x in self._state.items() if isinstance(x, _OPAQUE)]
        if self._wants_cache:
            caches.refuse_any(result, "an output")
        return caches.left_out(result)

    def _written(self, state: State) -> list[str]:
        tensors = {path: x for path, x in state.items() if isinstance(x, torch.Tensor)}
        return [path for path, x in tensors.items() if version(x) != self._versions[id(x)]]

    def _marked(self, state: State) -> dict[str, object]:
        return {
            path: self._names.get(id(x), id(x)) if isinstance(x, torch.Tensor) else summary(x)
            for path, x in state.items()
        }

    def _laid_out(self, state: State) -> dict[str, object]:
        return self._marked(state) | {
            f"{path}.shape": (x.shape, x.stride())
            for path, x in state.items()
            if isinstance(x, torch.Tensor) and x.layout == torch.strided
        }

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Export does not see what happens through `.data`."""
        if function == _GET_DATA and self._depth:
            return args[0].detach()
        if function == _SET_DATA and self._depth:
            return self._refuse_new_data(*args)
        return function(*args, **kwargs or {})

    def _refuse_new_data(self, x: Any, data: Any) -> None:
        places = [(t.untyped_storage(), t.storage_offset(), t.shape, t.stride()) for t in (x, data)]
        if places[0] == places[1]:
            return
        for name, (state, _) in self._inputs.items():
            if any(value is x for value in state.values()):
                raise _input_refusal(name)
        if paths := [path for path, value in self._state.items() if value is x]:
            raise refusal(paths)
        raise ModelError("torch.export cannot trace `x.data = y`. Write `x = y` instead.")


def _random_states() -> dict[str, object]:
    return {"random": random.getstate(), "numpy.random": repr(np.random.get_state())}


def _input_refusal(name: object) -> ModelError:
    return ModelError(f"The module has state in its input {name!r}. {CHANGES_INPUT}")


class _Twice(torch.nn.Module):  # type: ignore[misc]
    """Returns the tensors among the results and the state after each of two calls."""

    def __init__(self, module: Any, records: list[dict[str, Any]]) -> None:
        super().__init__()
        self.module, self.note = module, records.append

    def forward(self, *calls: Arguments) -> list[Any]:
        tensors: list[Any] = []
        # A call that writes to one of these is already refused.
        first = state_of(self.module)
        held = {id(x): path for path, x in first.items() if isinstance(x, torch.Tensor)}
        for args, kwargs in calls:
            results = pytree.tree_leaves(self.module(*args, **kwargs))
            record: dict[str, Any] = {}
            named = {f"result {position}": x for position, x in enumerate(results)}
            for path, x in (state_of(self.module) | named).items():
                if isinstance(x, torch.Tensor) and id(x) not in held:
                    record[path] = len(tensors)
                    tensors.append(x.clone())
                else:
                    record[path] = held.get(id(x)) or summary(x)
            self.note(record)
        return tensors


def _check_only_caches(module: Any, arguments: Arguments, changed: list[str]) -> None:
    """A second call must compute its results and its state from its inputs just as the first did.

    Then every later call does so too, and the changes are only a cache.
    """
    records: list[dict[str, Any]] = []
    with preserved(module):
        calls = _copy(arguments), _copy(arguments)
        program = torch.export.export(_Twice(module, records), calls, strict=False)
    program = program.run_decompositions({})
    inputs = [
        s.arg.name for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"
    ]
    tensors = [end for spec, end in ends_of(program) if spec.kind.name == "USER_OUTPUT"]
    formulas: dict[str, int] = {}
    half, outcomes = len(inputs) // 2, []
    for record, own in zip(records, (inputs[:half], inputs[half:]), strict=True):
        numbers = _numbered(program, own, formulas)
        outcomes.append(
            {p: numbers[tensors[x]] if isinstance(x, int) else x for p, x in record.items()}
        )
    if changing := differences(*outcomes):
        raise refusal([path for path in changed if path in changing] or changed)


def _numbered(program: Any, inputs: list[str], formulas: dict[str, int]) -> dict[Any, int]:
    """Nodes get one number if they are the same formula of `inputs` and the weights."""
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    numbers: dict[Any, int] = {}
    for node in program.graph.nodes:
        formula: object
        if node.name in inputs:
            formula = inputs.index(node.name)
        elif node.op == "get_attr":
            formula = _branch(getattr(program.graph_module, node.target))
        elif (value := program.constants.get(targets.get(node.name))) is not None:
            # Each call makes its own `torch.tensor(...)`.
            content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            formula = value.shape, value.dtype, hash(content.tobytes())
        else:
            formula = node.target, map_arg((node.args, node.kwargs), lambda x: {numbers[x]})
        numbers[node] = formulas.setdefault(str(formula), len(formulas))
    return numbers


def _branch(module: Any) -> object:
    places = {node: {position} for position, node in enumerate(module.graph.nodes)}
    return [
        _branch(getattr(module, node.target))
        if node.op == "get_attr"
        else (
            node.op == "placeholder" or node.target,
            map_arg((node.args, node.kwargs), places.__getitem__),
        )
        for node in places
    ]
