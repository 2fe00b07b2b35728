"""Types, ops, nodes and functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
from attrs import define, evolve, field, frozen
from numpy.typing import ArrayLike, NDArray

from clmlc.errors import ModelError
from clmlc.expr import Expr

Shape = tuple[int, ...]
Index = tuple[Expr, ...]
Array = NDArray[Any]


@frozen
class TensorType:
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def __str__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


@frozen
class Operand(TensorType):
    """An argument of an op that is being lowered: `operand[index]` is one element.

    Any index is safe to read. One outside the shape gives an arbitrary value.
    """

    read: Callable[[Index], Expr]

    def __getitem__(self, index: Iterable[Expr]) -> Expr:
        return self.read(tuple(index))


class Kind(Enum):
    """How an op fuses."""

    LEAF = auto()
    ELEMENTWISE = auto()
    """Reads each operand at its own index, after broadcasting."""
    INJECTIVE = auto()
    """Reads a few elements, and has no loop."""
    ANCHOR = auto()
    """Has a loop, around which a kernel is built."""
    OPAQUE = auto()
    """Fuses with nothing."""


class Prologue(Enum):
    """Which producers an anchor computes as it reads them."""

    NONE = auto()
    VIEWS = auto()
    ANY = auto()


class Op:
    """An op together with its attributes. Subclasses are frozen records; calling one makes a node.

    A subclass has `infer`, `reference`, and either `lower` or `decompose`.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        return Kind.INJECTIVE

    def infer(self, *types: TensorType) -> TensorType:
        """The result's type. Raises ModelError if the operands do not fit."""
        raise NotImplementedError

    def reference(self, *arrays: Array) -> ArrayLike:
        """The result, in NumPy."""
        raise NotImplementedError

    def lower(self, index: Index, *operands: Operand) -> Expr:
        """One element of the result. Floats of every width are float32 expressions."""
        raise NotImplementedError

    def decompose(self, *args: Node) -> Node | None:
        """The same result from other ops, for an op with no `lower`."""
        return None

    @property
    def is_view(self) -> bool:
        """Only picks elements of its one operand."""
        return False

    @property
    def reads_per_element(self) -> int:
        """How many elements of one operand go into one element of an injective op."""
        return 1

    @property
    def prologue(self) -> Prologue:
        return Prologue.NONE

    def forward(self, index: Index, source: TensorType) -> Index | None:
        """Where an element of the operand lands, for ops that only rearrange their operand."""
        return None

    def blocks_axis(self, *types: TensorType) -> int | None:
        """The axis that the op wants in blocks of four, in its first operand and in its result."""
        return None

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        """The result's blocked axis when `axis` of an operand is blocked; None makes it flat."""
        return None

    def row_axes(self, *types: TensorType) -> tuple[int, ...] | None:
        """For an op whose loops a work-group can share: the result axes that they do not use."""
        return None

    def __call__(self, *args: Node) -> Node:
        return Node(self, args, self.infer(*(arg.type for arg in args)))


@frozen(eq=False)
class Input(Op):
    name = "var"
    kind = Kind.LEAF


@frozen(eq=False)
class Constant(Op):
    name = "const"
    kind = Kind.LEAF
    value: Array = field(repr=False)


@define(eq=False, repr=False)
class Node:
    """One typed value. Only its names ever change, and only by the code that made it."""

    op: Op
    args: tuple[Node, ...]
    type: TensorType
    name: str = ""
    """The model's name for the tensor."""
    origins: tuple[str, ...] = ()
    """The model's names for the nodes that this one computes."""

    # Makes `array + node` come to __radd__.
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def is_literal(self) -> bool:
        """A constant of one element, which kernels hold in their source."""
        return self.is_constant and self.type.size == 1

    @property
    def value(self) -> Array:
        assert isinstance(self.op, Constant)
        return self.op.value

    def with_args(self, *args: Node) -> Node:
        """The same op under the same names, on other operands of the same types."""
        return (
            self if args == self.args else Node(self.op, args, self.type, self.name, self.origins)
        )

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.name!r}: {self.type}>"

    def __add__(self, other: Node | ArrayLike) -> Node:
        return _arithmetic("add", self, other)

    def __radd__(self, other: ArrayLike) -> Node:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Node | ArrayLike) -> Node:
        return _arithmetic("subtract", self, other)

    def __rsub__(self, other: ArrayLike) -> Node:
        return _arithmetic("subtract", other, self)

    def __mul__(self, other: Node | ArrayLike) -> Node:
        return _arithmetic("multiply", self, other)

    def __rmul__(self, other: ArrayLike) -> Node:
        return _arithmetic("multiply", other, self)

    def __truediv__(self, other: Node | ArrayLike) -> Node:
        return _arithmetic("divide", self, other)

    def __rtruediv__(self, other: ArrayLike) -> Node:
        return _arithmetic("divide", other, self)

    def __neg__(self) -> Node:
        return _arithmetic("negative", self)


ELEMENTWISE_BUILDERS: dict[str, Callable[..., Node]] = {}
"""What the arithmetic operators of a node call. `clmlc.ops.elementwise` fills it."""


def _arithmetic(name: str, *operands: Node | ArrayLike) -> Node:
    return ELEMENTWISE_BUILDERS[name](*operands)


def constant(value: ArrayLike, dtype: str | None = None) -> Node:
    array = np.asarray(value, dtype)
    return Node(Constant(array), (), TensorType(array.shape, array.dtype.name))


def post_order(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] | None = None,
    operands: Callable[[Node], Sequence[Node]] = lambda node: node.args,
) -> list[Node]:
    """Operands before users, left to right. Nodes for which `stop` holds are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not (stop and stop(node)):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(operands(node)))
    return order


@frozen(eq=False)
class Status:
    """What a run reports beside its outputs."""

    words: Node | None = None
    """int32: the number of the fault, or 0, then each length. None if there is nothing to say."""
    faults: tuple[str, ...] = ()
    """The message of fault 1, 2 and so on."""
    varying_axes: Mapping[str, tuple[int, ...]] = field(factory=dict)
    """By output: the axes of which only the start is real."""


class Function:
    """Parameters and named outputs. `body` is a value, a sequence of values or a dict of them."""

    def __init__(
        self, params: Iterable[Node], body: Node | Sequence[Node] | Mapping[str, Node]
    ) -> None:
        self.params = tuple(params)
        self.status: Status | None = None
        """None until the function's checks have been worked out."""
        self.aliases: Mapping[str, Mapping[str, tuple[str, ...]]] = {"input": {}, "output": {}}
        """For each side, the other names of its tensors, by their own. A tensor can be on both."""
        if isinstance(body, Mapping):
            self.outputs = dict(body)
        elif isinstance(body, list | tuple):
            self.outputs = {f"output_{position}": node for position, node in enumerate(body)}
        elif isinstance(body, Node):
            self.outputs = {"output": body}
        else:
            raise ModelError(f"A function's body must be built with clmlc.ir, not {body!r}.")

    @property
    def input_aliases(self) -> dict[str, tuple[str, ...]]:
        """Of each parameter, even one that has none."""
        return {param.name: self.aliases["input"].get(param.name, ()) for param in self.params}

    @property
    def roots(self) -> list[Node]:
        """All that a run must compute: the outputs, then the status."""
        words = self.status and self.status.words
        return [*self.outputs.values(), *([words] if words else [])]

    def reporting(self, status: Status | None) -> Function:
        function = Function(self.params, self.outputs)
        function.status, function.aliases = status, self.aliases
        return function

    def with_roots(self, roots: Iterable[Node], params: Iterable[Node] | None = None) -> Function:
        """The same function, computed by other nodes."""
        given = iter(roots)
        outputs = {name: next(given) for name in self.outputs}
        function = Function(self.params if params is None else params, outputs)
        function.aliases = self.aliases
        return function.reporting(self.status and evolve(self.status, words=next(given, None)))

    def rebuilt(self, new: Mapping[Node, Node], params: Iterable[Node] | None = None) -> Function:
        return self.with_roots((new[root] for root in self.roots), params)

    def nodes(self) -> list[Node]:
        """All that the roots depend on, in an order that follows from the structure alone."""
        return post_order(self.roots)

    def users(self) -> dict[Node, list[Node]]:
        """For each of `nodes`, in their order, one entry per use as an operand."""
        users: dict[Node, list[Node]] = {}
        for node in self.nodes():
            users[node] = []
            for arg in node.args:
                users[arg].append(node)
        return users

    def __str__(self) -> str:
        from clmlc.graph.printer import format_function

        return format_function(self)


@frozen(eq=False)
class Group:
    """The nodes of one fused kernel. Only the last, the root, is seen from outside."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    """The tensors that it reads, in TVM's order of arguments."""

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    @property
    def anchor(self) -> Node | None:
        """The op that owns the kernel's loops. An anchor before it is computed as it is read."""
        anchors = (n for n in reversed(self.nodes) if n.op.kind in (Kind.ANCHOR, Kind.OPAQUE))
        return next(anchors, None)

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.origins))

    @property
    def op_names(self) -> tuple[str, ...]:
        """Leaves out the copy that makes an output flat, unless that is all there is."""
        names = tuple(node.op.name for node in self.nodes)
        return tuple(name for name in names if name != "output") or names
