"""Names the nodes that an importer builds, and evaluates those known at compile time."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from clmlc.errors import OptionError, unknown
from clmlc.frontends.blockers import AlreadyBlockedError
from clmlc.frontends.shapes import Declared, Shapes, resolve_shapes
from clmlc.graph import Array, Input, Node, TensorType, constant, post_order
from clmlc.graph.interpreter import evaluate
from clmlc.graph.rewriting import adopt
from clmlc.ops.costs import check_affordable
from clmlc.runtime.inputs import conform


class Tracker:
    def __init__(self) -> None:
        self._is_static: dict[Node, bool] = {}
        self._stand_ins: set[Node] = set()
        self._evaluated: dict[Node, Array] = {}

    def define(self, result: Node, name: str, origins: tuple[str, ...] = ()) -> Node:
        for node in adopt(result, name, origins, self._is_static.__contains__):
            depends = isinstance(node.op, Input) or not all(map(self._is_static.get, node.args))
            self._is_static[node] = not depends or node.type.size == 0
            if not self._stand_ins.isdisjoint(node.args):
                self._stand_ins.add(node)
        return result

    def input(self, name: str, type: TensorType, params: Mapping[str, ArrayLike]) -> Node:
        """A model's input, or a constant if `params` freezes it."""
        if name in params:
            frozen = conform(name, params[name], type.shape, type.dtype).copy()
            return self.define(constant(frozen), name)
        return self.define(Node(Input(), (), type), name)

    def stand_in(self, type: TensorType) -> Node:
        """Takes the place of a blocked node's result, so that its users can still be judged."""
        node = self.define(Node(Input(), (), type), "blocked")
        self._stand_ins.add(node)
        return node

    def evaluate(self, node: Node) -> Array | None:
        """None if the value depends on the model's inputs."""
        if not self._is_static.get(node):
            return None
        if node.type.size == 0:
            return np.zeros(node.shape, node.dtype)
        if node not in self._evaluated:
            check_affordable(post_order([node], self._evaluated.__contains__), self._evaluated)
            (self._evaluated[node],) = evaluate([node], self._evaluated)
        return self._evaluated[node]

    def require_unblocked(self, node: Node) -> None:
        if node in self._stand_ins:
            raise AlreadyBlockedError


def input_shapes(
    declared: Mapping[str, Declared], shapes: Shapes, params: Mapping[str, ArrayLike]
) -> Shapes:
    """A frozen input has the shape of its value."""
    for name in params.keys() - declared.keys():
        raise OptionError(unknown("name in params", name, declared))
    return resolve_shapes(declared, {**shapes, **{n: np.shape(v) for n, v in params.items()}})
