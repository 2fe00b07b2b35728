"""Converters for ops that read or write by indices."""

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.graph.type_rules import normalize_axis
from clmlc.ops import gather, movement
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.movement import broadcast_to, reshape, slice_axes, transpose, unsqueeze
from clmlc.ops.reduction import reduce
from clmlc.ops.scatter import scatter_nd

_UNSORTED_SEGMENTS = [f"UNSORTED_SEGMENT_{name}" for name in ("MAX", "MIN", "PROD", "SUM")]


@converts("EMBEDDING_LOOKUP", picks=True)
def _embedding_lookup(node: TfliteNode) -> Node:
    table = node.weights(1)
    return gather.take(table, node.guards.indices(node[0], table.shape[0], from_end=False), 0)


@converts("GATHER", picks=True)
def _gather(node: TfliteNode) -> Node:
    x, indices = node[0], node[1]
    axis, batches = normalize_axis(node.option("Axis"), x.type.rank), node.option("BatchDims")
    batches += indices.type.rank if batches < 0 else 0
    node.guards.indices(indices, x.shape[axis], from_end=False)
    if not batches:
        return gather.take(x, indices, axis)
    rows = gather.gather_nd(movement.move_axis(x, axis, batches), unsqueeze(indices, [-1]), batches)
    # The axes between the batch and `axis` go back before those of the indices.
    picked, end = range(batches, indices.type.rank), indices.type.rank + axis - batches
    return transpose(
        rows, [*range(batches), *range(picked.stop, end), *picked, *range(end, rows.type.rank)]
    )


@converts("GATHER_ND", picks=True)
def _gather_nd(node: TfliteNode) -> Node:
    return gather.gather_nd(node[0], node.guards.coordinates(node[1], node[0].shape, False))


@converts("SCATTER_ND")
def _scatter_nd(node: TfliteNode) -> Node:
    zeros = broadcast_to(constant(0, node[1].dtype), node.ints(2))
    return scatter_nd(zeros, node.guards.coordinates(node[0], zeros.shape, False), node[1], "sum")


@converts("SPARSE_TO_DENSE")
def _sparse_to_dense(node: TfliteNode) -> Node:
    dense = broadcast_to(reshape(node[3], ()), node.ints(1))
    places = node.guards.coordinates(reshape(node[0], (-1, dense.type.rank)), dense.shape, False)
    return scatter_nd(dense, places, broadcast_to(node[2], places.shape[:1]))


@converts("SEGMENT_SUM")
def _segment_sum(node: TfliteNode) -> Node:
    if (segments := node.tracker.evaluate(node[1])) is None:
        raise ModelError("The data sets its length. Use unsorted_segment_sum, which takes a count.")
    return _segments(node, "sum", int(segments.max(initial=-1)) + 1)


@converts(*_UNSORTED_SEGMENTS)
def _unsorted_segments(node: TfliteNode) -> Node:
    return _segments(node, node.op_type.rpartition("_")[2].lower(), node.ints(2)[0])


def _segments(node: TfliteNode, function: str, count: int) -> Node:
    """A negative number drops its row. An empty segment is neutral, and finite."""
    x, segments = node[0], node[1]
    node.guards.require(elementwise("less", segments, count), f"A segment is past {count - 1}.")
    limits = np.finfo(x.dtype) if x.type.is_float else np.iinfo(x.dtype)
    empty = {"sum": 0, "prod": 1, "max": limits.min, "min": limits.max}[function]
    table = broadcast_to(constant(empty, x.dtype), (count + 1, *x.shape[segments.type.rank :]))
    rows = unsqueeze(where(elementwise("less", segments, 0), count, segments), [-1])
    return slice_axes(scatter_nd(table, rows, x, function), {0: slice(count)})


@converts("REVERSE_SEQUENCE", picks=True)
def _reverse_sequence(node: TfliteNode) -> Node:
    axes = node.option("BatchDim"), node.option("SeqDim")
    node.guards.between(node[1], 0, node[0].shape[axes[1]], "A sequence's length")
    return gather.reverse_sequences(node[0], node[1], *axes)


@converts("MATRIX_DIAG")
def _matrix_diag(node: TfliteNode) -> Node:
    return where(_diagonal(node[0].shape[-1:] * 2), unsqueeze(node[0], [-1]), 0)


@converts("MATRIX_SET_DIAG", picks=True)
def _matrix_set_diag(node: TfliteNode) -> Node:
    x, values = node[0], node[1]
    by_row = movement.pad_axis(values, -1, (0, x.shape[-2] - values.shape[-1]))
    return where(_diagonal(x.shape[-2:]), unsqueeze(by_row, [-1]), x)


def _diagonal(shape: tuple[int, ...]) -> Node:
    return elementwise("equal", gather.iota(shape, 0), gather.iota(shape, 1))


@converts("BUCKETIZE")
def _bucketize(node: TfliteNode) -> Node:
    boundaries = constant(node.option("Boundaries") or (), "float32")
    is_below = elementwise("less", unsqueeze(cast(node[0], "float32"), [-1]), boundaries)
    return boundaries.shape[0] - reduce("sum", cast(is_below, "int32"), [-1])


@converts("WHERE")
def _where(node: TfliteNode) -> Node:
    node.tracker.require_unblocked(node[0])
    if (known := node.tracker.evaluate(node[0])) is None:
        raise ModelError("The data sets its length. Select with a mask, and keep the shape.")
    return constant(np.argwhere(known), "int64")
