"""Finds a softmax between two matrix products, and makes one op of it and the second."""

import math

from clmlc.graph import Function, Node
from clmlc.graph.rewriting import UseCount, rewrite
from clmlc.ops import movement
from clmlc.ops.attention import Attention, key_axis
from clmlc.ops.cast_and_select import Cast, Where, where
from clmlc.ops.matmul import MatMul
from clmlc.ops.reduction import Reduce, Softmax
from clmlc.passes.masks import with_small_masks
from clmlc.passes.matching import in_place_of, scalar


def recognize_attention(function: Function) -> Function:
    return with_small_masks(rewrite(function, _attention))


def _attention(node: Node, uses: UseCount) -> Node | None:
    if not isinstance(node.op, MatMul) or not node.type.is_float:
        return None
    left, right = node.args
    if result := _mixture(left, right, uses):
        return result
    # Convolutional networks write `value @ weights`, with the keys as rows.
    weights, value = movement.swap_last_axes(right), movement.swap_last_axes(left)
    result = _mixture(weights, value, uses)
    return result and movement.swap_last_axes(result)


def _mixture(weights: Node, value: Node, uses: UseCount) -> Node | None:
    """`weights @ value`, if the weights are a softmax of a product along their last axis."""
    node, views, condition, own_uses = weights, list[Node](), None, 1
    while uses(node) == 1 and _only_moves(node):
        views += [] if isinstance(node.op, Cast) else [node]
        node = node.args[0]
    if isinstance(node.op, Where) and uses(node) == 1 and scalar(node.args[1]) == 0:
        condition, _, node = node.args
        own_uses += condition.op.name == "isnan" and condition.args == (node,)
        if condition.type.size > node.type.size or (own_uses > 1 and uses(condition) > 1):
            return None
    if node.op.name != "softmax" or uses(node) != own_uses or node.type.size != weights.type.size:
        return None
    assert isinstance(node.op, Softmax)
    if not _keeps_rows(weights, views, node.op.axis):
        return None
    source = _without_peak(node.args[0], node.op.axis)

    def moved(x: Node) -> Node:
        x = movement.reshape(x, views[-1].args[0].shape) if views else x
        for view in reversed(views):
            x = view.op(x)
        return x

    if key_axis(scores := moved(source)) is None or not value.type.size:
        return None
    if condition is None or own_uses > 1 or _sees_nothing(condition, node.args[0], node.op.axis):
        result = Attention("all" if own_uses > 1 else "blind" if condition else "")(scores, value)
    elif not views and condition.shape[-1:] in ((), (1,)):
        result = where(condition, 0, Attention()(scores, value))
    else:
        return None
    outside = [source, value, *([condition] if isinstance(result.op, Where) and condition else [])]
    return in_place_of(result, MatMul()(weights, value), *outside)


def _only_moves(node: Node) -> bool:
    """Rounding the weights to a half is no part of what a model means."""
    changes_width = isinstance(node.op, Cast) and node.args[0].type.is_float and node.type.is_float
    return changes_width or isinstance(node.op, movement.Reshape | movement.Transpose)


def _keeps_rows(weights: Node, views: list[Node], axis: int) -> bool:
    """Whether the last axis of `weights` is `axis` behind the views."""
    index = movement.any_index(weights.shape)
    key = index[-1]
    for view in views:
        index = movement.source_index(view, index)
    index = index[len(index) - _rank_behind(weights, views) :]
    return index[axis] is key and not movement.depends(index[:axis] + index[axis + 1 :], key)


def _rank_behind(weights: Node, views: list[Node]) -> int:
    return (views[-1].args[0] if views else weights).type.rank


def _along(node: Node, function: str, axis: int) -> Node | None:
    """The operand of a reduction along that axis alone, whose result lines up with it."""
    inner = node.args[0] if isinstance(node.op, movement.Reshape) else node
    if not isinstance(inner.op, Reduce) or (inner.op.function, inner.op.axes) != (
        function,
        (axis,),
    ):
        return None
    (x,) = inner.args
    return x if node.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) else None


def _without_peak(scores: Node, axis: int) -> Node:
    """Some models take away the maximum, as a softmax does anyway."""
    is_shifted = (
        scores.op.name == "subtract" and _along(scores.args[1], "max", axis) is scores.args[0]
    )
    return scores.args[0] if is_shifted else scores


def _sees_nothing(condition: Node, scores: Node, axis: int) -> bool:
    """`max(s) == -inf`, `all(s == -inf)` or `not any(s != -inf)`."""

    def plain(node: Node) -> tuple[Node, bool]:
        """Behind negations and the casts of bools; and whether it is negated."""
        is_negated = False
        while node.op.name in ("logical_not", "cast"):
            if node.op.name == "cast" and node.args[0].type.is_float:
                break
            is_negated, node = is_negated ^ (node.op.name == "logical_not"), node.args[0]
        return node, is_negated

    def compared(node: Node) -> tuple[Node | None, bool]:
        node, is_negated = plain(node)
        if node.op.name not in ("equal", "not_equal") or scalar(node.args[1]) != -math.inf:
            return None, False
        return node.args[0], is_negated ^ (node.op.name == "not_equal")

    peak, is_negated = compared(condition)
    if peak is not None:
        return not is_negated and _along(peak, "max", axis) is scores
    reduced, is_negated = plain(condition)
    each = _along(reduced, "max" if is_negated else "min", axis)
    return each is not None and compared(each) == (scores, is_negated)
