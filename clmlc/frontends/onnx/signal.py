"""Converters for Fourier transforms, as products with their matrices."""

import numpy as np

from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant
from clmlc.graph.interpreter import check_table_size
from clmlc.ops import gather, movement
from clmlc.ops.checks import normalize_axis
from clmlc.ops.elementwise import cast
from clmlc.ops.matmul import matmul

_REMARK = "A matrix product, so quadratic in the length"


def _transform(x: Node, length: int, onesided: bool, inverse: bool = False) -> Node:
    """Along the last axis but one. The last holds a real part, or a real and an imaginary one."""
    points, parts = x.shape[-2:]
    check_table_size(points * parts * length * 2)
    units = np.kron(np.eye(points), np.array([[1], [1j]])[:parts])
    if inverse and onesided:
        table = np.fft.irfft(units, length)[..., None]
    else:
        spectra = (np.fft.ifft if inverse else np.fft.fft)(units, length)
        table = np.stack([spectra.real, spectra.imag], -1)[
            :, : length // 2 + 1 if onesided else None
        ]
    rows = movement.reshape(cast(x, "float32"), (*x.shape[:-2], points * parts))
    product = matmul(rows, constant(table.reshape(len(table), -1), "float32"))
    return cast(movement.reshape(product, x.shape[:-2] + table.shape[1:]), x.dtype)


@converts("DFT", remark=_REMARK)
def _dft(node: OnnxNode) -> Node:
    node.require_constants(1, 2)
    stated = node.attribute("axis", 1 if node.opset < 20 else -2)
    axis = normalize_axis(
        node.constant(2).item() if node.optional(2) else stated, node[0].type.rank
    )
    onesided, inverse = node.attribute("onesided", 0), node.attribute("inverse", 0)
    natural = 2 * (node[0].shape[axis] - 1) if onesided and inverse else node[0].shape[axis]
    length = node.constant(1).item() if node.optional(1) else natural
    result = _transform(movement.move_axis(node[0], axis, -2), length, onesided, inverse)
    return movement.move_axis(result, -2, axis)


@converts("STFT", remark=_REMARK)
def _stft(node: OnnxNode) -> Node:
    node.require_constants(1, 3)
    signal, step, window = node[0], node.constant(1).item(), node.optional(2)
    signal = movement.unsqueeze(signal, [2]) if signal.type.rank == 2 else signal
    length = node.constant(3).item() if node.optional(3) else node[2].type.size
    shape = ((signal.shape[1] - length) // step + 1, length)
    frames = gather.take(signal, gather.iota(shape, 0) * step + gather.iota(shape, 1), 1)
    frames = frames * movement.unsqueeze(window, [1]) if window else frames
    return _transform(frames, length, node.attribute("onesided", 1))
