"""Converters for Fourier transforms. PyTorch decomposes `stft` and all of `torch.fft` into them."""

import math

from clmlc.errors import ModelError
from clmlc.frontends.pytorch.complexes import converts_complex
from clmlc.frontends.pytorch.registry import TorchNode
from clmlc.graph import Node, constant, elementwise
from clmlc.ops.complexes import Complex
from clmlc.ops.fourier import fourier
from clmlc.ops.movement import (
    broadcast_to,
    move_axis,
    pad_axis,
    reshape,
    slice_axes,
    swap_last_axes,
    unsqueeze,
)
from clmlc.ops.reduction import reduce

_LEAST_COVER = 1e-11
"""PyTorch's limit for the sum of the squared windows over a sample."""


@converts_complex("_fft_c2c", "_fft_c2r", "_fft_r2c")
def _transform(node: TorchNode) -> Complex | Node:
    source, gives_reals = node[0], node.name == "_fft_c2r"
    x = source.stacked() if isinstance(source, Complex) else unsqueeze(source, [-1])
    inverse = not node.get("forward", not gives_reals)
    axes = [axis % len(node.shape) for axis in node["dim"]]
    lengths = node.shape if gives_reals else x.shape
    # The last of the axes is the one that is halved, and the real values are at that end.
    for axis in axes if gives_reals else reversed(axes):
        onesided = axis == axes[-1] and node.get("onesided", gives_reals)
        x = move_axis(fourier(move_axis(x, axis, -2), lengths[axis], onesided, inverse), -2, axis)
    # An inverse transform has already divided by the count.
    if power := inverse - node["normalization"] / 2:
        x *= math.prod(lengths[axis] for axis in axes) ** power
    return reshape(x, node.shape) if gives_reals else Complex.unstacked(x)


def _overlapped(frames: Node, hop: int) -> Node:
    """Adds up (signals, frames, samples), with each frame `hop` samples after the one before."""
    signals, count, size = frames.shape
    pieces = -(-size // hop)
    cut = reshape(pad_axis(frames, 2, (0, pieces * hop - size)), (signals, count, pieces, hop))
    # Rows that are read as one hop shorter than they are each start a hop later.
    rows = reshape(pad_axis(move_axis(cut, 2, 1), 2, (0, pieces)), (signals, -1))
    length = (count + pieces - 1) * hop
    shifted = reshape(slice_axes(rows, {1: slice(pieces * length)}), (signals, pieces, length))
    return slice_axes(reduce("sum", shifted, [1]), {1: slice((count - 1) * hop + size)})


@converts_complex("istft")
def _inverse_stft(node: TorchNode) -> Complex | Node:
    """Its decomposition takes ops for each sample of a frame, and lets the windows leave gaps."""
    size, gives_reals = node["n_fft"], not node["return_complex"]
    hop, width = node.get("hop_length", size // 4), node.get("win_length", size)
    window = node.get("window", broadcast_to(constant(1, node.result.dtype), [width]))
    if isinstance(window, Complex):
        raise ModelError("A complex window is not supported.")
    window = pad_axis(window, 0, ((size - width) // 2, (size - width + 1) // 2))
    spectra = node[0].map(lambda part: swap_last_axes(reshape(part, (-1, *part.shape[-2:]))))
    frames = fourier(spectra.stacked(), size, gives_reals, inverse=True)
    gains = window * math.sqrt(size) if node["normalized"] else window
    start = size // 2 if node["center"] else 0
    kept = {1: slice(start, start + node.shape[-1])}
    squares = broadcast_to(window * window, (1, *frames.shape[1:3]))
    cover = slice_axes(_overlapped(squares, hop), kept)
    node.guards.require(
        elementwise("greater_equal", cover, _LEAST_COVER),
        "Its windows leave a sample uncovered, so the signal cannot be restored.",
    )

    def signal(part: Node) -> Node:
        samples = slice_axes(_overlapped(part * gains, hop), kept) / cover
        return reshape(pad_axis(samples, 1, (0, node.shape[-1] - cover.shape[1])), node.shape)

    if gives_reals:
        return signal(reshape(frames, frames.shape[:-1]))
    return Complex.unstacked(frames).map(signal)
