"""The same few ops in ONNX and in TFLite, so that one recipe spells a layer in both."""

import numpy as np


class Onnx:
    """On any builder whose `g.Add(x, y)` adds a node, at opset 17."""

    channel_axis = 1

    def __init__(self, g):
        self.g = g
        self.add, self.subtract, self.multiply, self.divide = g.Add, g.Sub, g.Mul, g.Div
        self.where, self.greater, self.tanh, self.sqrt = g.Where, g.Greater, g.Tanh, g.Sqrt

    def number(self, value):
        return self.g.const(value, "float32")

    def ints(self, values):
        return self.g.const(list(values), "int64")

    def reshape(self, x, shape):
        return self.g.Reshape(x, self.ints(shape))

    def transpose(self, x, order):
        return self.g.Transpose(x, perm=list(order))

    def expand(self, x, shape):
        return self.g.Expand(x, self.ints(shape))

    def cut(self, x, rank, axis, start, end):
        return self.g.Slice(x, *(self.ints([n]) for n in (start, end, axis)))

    def join(self, parts, axis):
        return self.g.Concat(*parts, axis=axis)

    def matmul(self, left, right, rank=2, flipped=(False, False)):
        order = [*range(rank - 2), rank - 1, rank - 2]
        sides = zip((left, right), flipped, strict=True)
        return self.g.MatMul(*(self.transpose(x, order) if flip else x for x, flip in sides))

    def softmax(self, x, log=False):
        return (self.g.LogSoftmax if log else self.g.Softmax)(x, axis=-1)

    def reduce(self, function, x, axes, keepdims=True):
        if function == "sum":
            return self.g.ReduceSum(x, self.ints(axes), keepdims=int(keepdims))
        op = getattr(self.g, f"Reduce{function.title()}")
        return op(x, axes=list(axes), keepdims=int(keepdims))

    def argmax(self, x, axis):
        return self.g.Cast(self.g.ArgMax(x, axis=axis, keepdims=0), to=1)

    def safe_softmax(self, scores):
        weights = self.softmax(scores)
        return self.where(self.g.IsNaN(weights), self.number(0), weights)


class Tflite:
    """On the fuzzer's builder, or on a model behind `WithKeywords`."""

    channel_axis = 3

    def __init__(self, g):
        self.g = g
        self.where, self.tanh, self.sqrt = g.SELECT_V2, g.TANH, g.SQRT

    def number(self, value):
        return self.g.const(value, "float32")

    def ints(self, values):
        return self.g.const(list(values), "int32")

    def add(self, x, y):
        return self.g.ADD(x, y, options="Add")

    def subtract(self, x, y):
        return self.g.SUB(x, y, options="Sub")

    def multiply(self, x, y):
        return self.g.MUL(x, y, options="Mul")

    def divide(self, x, y):
        return self.g.DIV(x, y, options="Div")

    def greater(self, x, y):
        return self.g.GREATER(x, y, dtype="bool")

    def reshape(self, x, shape):
        return self.g.RESHAPE(x, self.ints(shape))

    def transpose(self, x, order):
        return self.g.TRANSPOSE(x, self.ints(order))

    def expand(self, x, shape):
        return self.g.BROADCAST_TO(x, self.ints(shape))

    def cut(self, x, rank, axis, start, end):
        is_cut = np.arange(rank) == axis
        sides = np.where(is_cut, start, 0), np.where(is_cut, end - start, -1)
        return self.g.SLICE(x, *(self.ints(side.tolist()) for side in sides))

    def join(self, parts, axis):
        return self.g.CONCATENATION(*parts, options="Concatenation", axis=axis)

    def matmul(self, left, right, rank=2, flipped=(False, False)):
        return self.g.BATCH_MATMUL(
            left, right, options="BatchMatMul", adjX=flipped[0], adjY=flipped[1]
        )

    def softmax(self, x, log=False):
        return self.g.LOG_SOFTMAX(x) if log else self.g.SOFTMAX(x, options="Softmax", beta=1.0)

    def reduce(self, function, x, axes, keepdims=True):
        name = function.upper() if function in ("sum", "mean") else f"REDUCE_{function.upper()}"
        return getattr(self.g, name)(x, self.ints(axes), options="Reducer", keepDims=keepdims)

    def argmax(self, x, axis):
        axis = self.g.const(axis, "int32")
        found = self.g.ARG_MAX(x, axis, options="ArgMax", outputType=2, dtype="int32")
        return self.g.CAST(found, dtype="float32")

    def safe_softmax(self, scores):
        """As litert-torch writes it."""
        g = self.g
        seen = g.LOGICAL_NOT(g.EQUAL(scores, self.number(-np.inf), dtype="bool"), dtype="bool")
        sees = g.REDUCE_ANY(seen, self.ints([-1]), options="Reducer", keepDims=True, dtype="bool")
        return self.where(g.LOGICAL_NOT(sees, dtype="bool"), self.number(0), self.softmax(scores))
