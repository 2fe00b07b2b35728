"""Convolution and its transpose. Weights are (outputs, inputs per group, *kernel) for both."""

import math

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Node, Operand, Shape, TensorType
from clmlc.graph.type_rules import check, common_dtype
from clmlc.ops.movement import reshape, transpose
from clmlc.ops.window import WindowOp


@frozen(kw_only=True)
class Filter(WindowOp):
    groups: int = 1

    def result_space(self, space: Shape, kernel: Shape) -> Shape:
        raise NotImplementedError

    def infer(self, *types: TensorType) -> TensorType:
        data, weight = types
        self.check_geometry(data, weight.shape[2:])
        batch, channels, space = self.split(data.shape)
        outputs, inputs = weight.shape[:2]
        check(
            self,
            self.groups > 0 and channels == inputs * self.groups and outputs % self.groups == 0,
            f"weights {weight.shape} in {self.groups} groups do not fit {channels} input channels",
        )
        check(self, data.dtype != "bool", "cast bool to a number")
        shape = self.join(batch, outputs, self.result_space(space, weight.shape[2:]))
        return TensorType(shape, common_dtype(self, types))

    def first_input(self, output: Expr, weight: TensorType) -> Expr:
        """The first input channel of an output channel's group."""
        if self.groups == 1:
            return expr.const(0)
        return output // (weight.shape[0] // self.groups) * weight.shape[1]

    def mix_channels(self, data: Array, weight: Array, tap: Shape) -> Array:
        """The product of channels-first data with one tap of the filter."""
        weights = np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-2, -1))[tap])
        batch, _, *space = data.shape
        grouped = data.reshape(batch, self.groups, weights.shape[1], math.prod(space))
        matrices = weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1])
        product: Array = matrices * grouped if weights.shape[1] == 1 else matrices @ grouped
        return product.reshape(batch, len(weights), *space)


@frozen(kw_only=True)
class Conv(Filter):
    @property
    def name(self) -> str:
        return f"conv{len(self.strides)}d"

    def result_space(self, space: Shape, kernel: Shape) -> Shape:
        return self.output_space(space, kernel)

    def reference(self, *arrays: Array) -> ArrayLike:
        data, weight = self.channels_first(arrays[0]), arrays[1]
        counts = self.output_space(data.shape[2:], weight.shape[2:])
        padded = np.pad(data, [(0, 0), (0, 0), *self.padding])
        total = np.zeros((len(data), len(weight), *counts), data.dtype)
        for tap, seen in self.tap_slices(weight.shape[2:], counts):
            total += self.mix_channels(padded[seen], weight, tap)
        return self.own_order(total)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        data, weight = operands
        batch, output, position = self.split(index)
        first, space = self.first_input(output, weight), self.split(data.shape)[2]

        def product(inner: Index) -> Expr:
            source = self.source(position, inner[1:])
            value = data[self.join(batch, first + inner[0], source)]
            return expr.select(self.not_padding(source, space), value, 0) * weight[output, *inner]

        return expr.reduce("sum", "k", weight.shape[1:], product)


@frozen(kw_only=True)
class ConvTranspose(Filter):
    """`padding` is cut from the result; a negative amount extends it."""

    @property
    def name(self) -> str:
        return f"conv{len(self.strides)}d_transpose"

    def result_space(self, space: Shape, kernel: Shape) -> Shape:
        full = self._uncropped(space, kernel)
        cropped = tuple(n - sum(pair) for n, pair in zip(full, self.padding, strict=True))
        check(self, min(cropped) > 0, "the padding leaves no output")
        return cropped

    def _uncropped(self, space: Shape, kernel: Shape) -> Shape:
        sides = zip(space, self.strides, self.spans(kernel), strict=True)
        return tuple((extent - 1) * stride + span for extent, stride, span in sides)

    def reference(self, *arrays: Array) -> ArrayLike:
        data, weight = self.channels_first(arrays[0]), arrays[1]
        space, kernel = data.shape[2:], weight.shape[2:]
        total = np.zeros((len(data), len(weight), *self._uncropped(space, kernel)), data.dtype)
        for tap, reached in self.tap_slices(kernel, space):
            total[reached] += self.mix_channels(data, weight, tap)
        growth = [(max(-before, 0), max(-after, 0)) for before, after in self.padding]
        cuts = (
            slice(max(before, 0), -after if after > 0 else None) for before, after in self.padding
        )
        return self.own_order(np.pad(total, [(0, 0), (0, 0), *growth])[:, :, *cuts])

    def live_taps(self, kernel: Shape) -> Shape:
        """How many taps along each axis can reach one output. The others meet inserted zeros."""
        sides = zip(kernel, self.strides, self.dilation, strict=True)
        return tuple(-(-size // stride) if step == 1 else size for size, stride, step in sides)

    def live_tap(
        self, position: Index, turn: Index, space: Shape, kernel: Shape
    ) -> tuple[Index, Index, Expr]:
        """The input position and the tap for one of `live_taps`, and whether they exist."""
        sources, taps, conditions = [], [], []
        for axis, (stride, step) in enumerate(zip(self.strides, self.dilation, strict=True)):
            shifted = position[axis] + self.padding[axis][0]
            tap = shifted % stride + turn[axis] * stride if step == 1 else turn[axis]
            distance = shifted - tap * step
            source = shifted // stride - turn[axis] if step == 1 else distance // stride
            conditions += [expr.inside(source, space[axis]), tap < kernel[axis]]
            if step != 1:
                conditions.append((distance % stride).equals(0))
            sources.append(source)
            taps.append(expr.clamp(tap, kernel[axis]))
        return tuple(sources), tuple(taps), expr.all_of(conditions)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        data, weight = operands
        batch, output, position = self.split(index)
        first, space = self.first_input(output, weight), self.split(data.shape)[2]
        kernel = weight.shape[2:]

        def product(inner: Index) -> Expr:
            source, tap, exists = self.live_tap(position, inner[:-1], space, kernel)
            value = data[self.join(batch, first + inner[-1], source)]
            return expr.select(exists, value, 0) * weight[output, inner[-1], *tap]

        return expr.reduce("sum", "k", (*self.live_taps(kernel), weight.shape[1]), product)


def outputs_first(weight: Node, groups: int) -> Node:
    """From (inputs, outputs per group, *kernel), as ONNX and PyTorch store transposed filters."""
    inputs, outputs, *kernel = weight.shape
    grouped = reshape(weight, (groups, -1, outputs, *kernel))
    swapped = transpose(grouped, (0, 2, 1, *range(3, grouped.type.rank)))
    return reshape(swapped, (groups * outputs, inputs // groups, *kernel))
