"""Variables, constants, names, and evaluation in NumPy."""

import operator
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clmlc.arrays import conform
from clmlc.errors import InputError, ModelError, unknown
from clmlc.graph import Array, Function, Input, Node, TensorType, constant, post_order
from clmlc.graph.interpreter import evaluate
from clmlc.graph.rewriting import named_copy
from clmlc.graph.verifier import verify
from clmlc.ops.guards import guarded
from clmlc.plan import ITEM_SIZES
from clmlc.plan.status import conclude


def dtype_name(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in ITEM_SIZES:
        raise ModelError(unknown("dtype", name, ITEM_SIZES))
    return name


def var(name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> Node:
    """An input of a function. Shapes are static."""
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        extents = (-1,)
    if min(extents, default=0) < 0:
        raise ModelError(f"The shape of {name!r} must be whole numbers from 0, not {shape!r}.")
    return Node(Input(), (), TensorType(extents, dtype_name(dtype)), str(name))


def const(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """A copy of `value`. Without `dtype`, float64 becomes float32, and a Python int int32."""
    array = np.array(value)
    if dtype is None:
        narrow = array.dtype.kind == "i" and not isinstance(value, np.ndarray | np.generic)
        dtype = "float32" if array.dtype == np.float64 else "int32" if narrow else array.dtype
    try:
        return constant(np.array(value, dtype_name(dtype)))
    except (OverflowError, ValueError) as error:
        raise ModelError(f"This constant is not {dtype}: {error}. Pass dtype=.") from error


def named(value: Node, name: str) -> Node:
    """Names a value, for `module.steps`, `module.tensors` and profiles, and returns it."""
    value.name, value.origins = name, (name,)
    return value


def Tuple(fields: Iterable[Node]) -> tuple[Node, ...]:  # noqa: N802
    """Several outputs, or the parts of a concatenation. A plain tuple or list does as well."""
    return tuple(fields)


def free_vars(body: Node | Iterable[Node]) -> list[Node]:
    """The variables that `body` depends on, in order of first use."""
    roots = [body] if isinstance(body, Node) else body
    return [node for node in post_order(roots) if isinstance(node.op, Input)]


def interpret(function: Function, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Evaluates a function in NumPy, with no device."""
    verify(function)
    missing = [param.name for param in function.params if param.name not in inputs]
    if missing:
        raise InputError(f"The inputs {missing} are missing. Pass an array for each parameter.")
    known = {p: conform(p.name, inputs[p.name], p.shape, p.dtype) for p in function.params}
    function = guarded(named_copy(function, {}))
    arrays, status = evaluate(function.roots, known), function.status
    if status and status.words:
        words, axes = arrays.pop(), (status.varying_axes.get(name, ()) for name in function.outputs)
        arrays = conclude(words, status.faults, list(zip(arrays, axes, strict=True)))
    return dict(zip(function.outputs, arrays, strict=True))
