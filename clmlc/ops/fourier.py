"""Fourier transforms, as products with their matrices."""

import numpy as np

from clmlc.graph import Node, constant
from clmlc.graph.interpreter import check_table_size
from clmlc.ops import movement
from clmlc.ops.elementwise import cast
from clmlc.ops.matmul import matmul


def fourier(x: Node, length: int, onesided: bool, inverse: bool = False) -> Node:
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
