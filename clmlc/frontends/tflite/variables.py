"""What a file keeps from run to run: resource variables, and tensors marked as variable."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.tflite.flow import assigned_handles, operators_under
from clmlc.frontends.tflite.model import Model, Operator, Tensor
from clmlc.frontends.tflite.quantization import to_real, to_stored
from clmlc.frontends.tracking import Tracker
from clmlc.graph import Array, Node, State, TensorType, constant
from clmlc.ops.cast_and_select import where

_Key = tuple[bytes, bytes] | Tensor
"""A resource's container and shared name, or a variable tensor."""


class Variables:
    """Their values, in the types that the file stores, as the operators run in order."""

    def __init__(self, model: Model, tracker: Tracker) -> None:
        self._tracker = tracker
        self._names = _names(model)
        operators = operators_under(model, (s.subgraph for s in model.signatures.values()))
        self._assigned = {self._names[_key(op)] for op in assigned_handles(model, operators)}
        self._handles = {key: constant(0, "int32") for key in self._names}
        self._by_handle = {handle: self._names[key] for key, handle in self._handles.items()}
        self._initial: dict[str, Node] = {}
        self._params: dict[str, Node] = {}
        self._written: dict[str, Node] = {}

    @property
    def are_changed(self) -> bool:
        return bool(self._written)

    def start(self) -> None:
        """What has been written so far becomes the initial values."""
        self._initial, self._written, self._params = self._initial | self._written, {}, {}

    def handle(self, operator: Operator) -> Node:
        """Stands for a resource on its way through subgraphs."""
        return self._handles[_key(operator)]

    def read(self, handle: Node, declared: TensorType) -> Node:
        name = self._name(handle)
        if name in self._assigned or name in self._written:
            return self._current(name, declared)
        if name not in self._initial:
            raise ModelError(f"Nothing in the model gives the variable {name!r} a value.")
        return self._initial[name]

    def assign(self, handle: Node, value: Node) -> None:
        self._write(self._name(handle), value)

    def read_tensor(self, tensor: Tensor) -> Node:
        stored = self._current(self._tensor_name(tensor), TensorType(tensor.shape, tensor.dtype))
        return to_real(stored, tensor.quantization)

    def assign_tensor(self, tensor: Tensor, real: Node, once: bool = False) -> None:
        """What is assigned only `once` is the initial value."""
        name, stored = self._tensor_name(tensor), to_stored(real, tensor.quantization)
        if once:
            self._initial[name] = stored
        else:
            self._write(name, stored)

    @contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        """The assignments inside last only if the scalar `condition` is true."""
        before = dict(self._written)
        yield
        inside, self._written = self._written, before
        for name, value in inside.items():
            if value is not before.get(name):
                self._write(name, where(condition, value, self._current(name, value.type)))

    def declared(self) -> tuple[dict[str, State], list[Node], dict[str, Node]]:
        """The state that the signature uses, with the parameters and the outputs that it adds."""
        state, outputs = {}, dict[str, Node]()
        # A variable tensor that each run fills before it reads it carries nothing over.
        scratch = {n for key, n in self._names.items() if isinstance(key, Tensor)} - {*self._params}
        for name, value in (self._params | self._written).items():
            if name in scratch:
                continue
            update = None if value is self._params.get(name) else f"{name}/next"
            state[name] = State(value.type, update, self._initial_value(name))
            outputs |= {update: value} if update else {}
        return state, list(self._params.values()), outputs

    def _name(self, handle: Node) -> str:
        self._tracker.require_unblocked(handle)
        if handle not in self._by_handle:
            raise ModelError("Its variable must come from one VAR_HANDLE, known at compile time.")
        return self._by_handle[handle]

    def _tensor_name(self, tensor: Tensor) -> str:
        """Also notes where it starts: LiteRT takes the zero point of int8, and otherwise 0."""
        name, grid = self._names[tensor], tensor.quantization
        if name not in self._initial and grid and grid.zero_points[0] and tensor.dtype == "int8":
            zero = np.array(grid.zero_points[0]).astype(np.int8)
            self._initial[name] = constant(np.broadcast_to(zero, tensor.shape))
        return name

    def _current(self, name: str, declared: TensorType) -> Node:
        if name not in self._written and name not in self._params:
            type = self._initial[name].type if name in self._initial else declared
            self._params[name] = self._tracker.input(name, type, {})
        return self._written.get(name) or self._params[name]

    def _write(self, name: str, value: Node) -> None:
        old = self._written.get(name) or self._params.get(name) or self._initial.get(name)
        if old and old.type != value.type:
            raise ModelError(
                f"It changes the variable {name!r} from {old.type} to {value.type}, but state "
                "keeps its type. Convert the model with the shapes that it is to run on."
            )
        self._written[name] = self._tracker.define(value, f"{name}/next", (name,))

    def _initial_value(self, name: str) -> Array | None:
        if name not in self._initial:
            return None
        initial = self._initial[name]
        value = initial.value if initial.is_constant else self._tracker.evaluate(initial)
        if value is None:
            raise ModelError(f"The initial value of {name!r} must be known at compile time.")
        return value if value.any() else None


def _key(handle: Operator) -> tuple[bytes, bytes]:
    return handle.options.get("Container") or b"", handle.options.get("SharedName") or b""


def _names(model: Model) -> dict[_Key, str]:
    """They are the same for all signatures, and differ from those of every input and output."""
    wanted: dict[_Key, str] = {}
    for subgraph in model.subgraphs:
        tensors: list[Tensor | None] = [*subgraph.inputs, *subgraph.outputs]
        for operator in subgraph.operators:
            tensors += operator.inputs + operator.outputs
            if operator.op_type == "VAR_HANDLE":
                path = b"/".join(filter(None, _key(operator)))
                wanted[_key(operator)] = path.decode(errors="replace") or "variable"
        wanted |= {tensor: tensor.name for tensor in tensors if tensor and tensor.is_variable}
    taken = {
        name
        for signature in model.signatures.values()
        for side in signature.aliases.values()
        for own, others in side.items()
        for name in (own, *others)
    }
    names = {}
    for number, (key, name) in enumerate(wanted.items()):
        while name in taken or f"{name}/next" in taken:
            name = f"{name}_{number}"
        names[key] = name
        taken |= {name, f"{name}/next"}
    return names
