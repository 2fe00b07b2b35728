"""Reads the words with which a run says whether it failed, and how long its outputs are."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from clmlc.errors import DeviceError, RunError

Array = NDArray[Any]


def conclude(
    words: Array, faults: Sequence[str], outputs: Sequence[tuple[Array, Sequence[int]]]
) -> list[Array]:
    """The outputs, each cut to its lengths along its varying axes, unless the run failed."""
    fault, *lengths = words.tolist()
    if len(lengths) > sum(len(axes) for _, axes in outputs):
        # An overflow can make a check fail, so it comes first.
        fault = lengths.pop() or fault
    if fault:
        raise RunError(faults[fault - 1]) if 0 < fault <= len(faults) else _garbled()
    results = []
    for array, axes in outputs:
        for axis in axes:
            if not 0 <= (length := lengths.pop(0)) <= array.shape[axis]:
                raise _garbled()
            array = array.take(range(length), axis)
        results.append(array)
    return results


def _garbled() -> DeviceError:
    return DeviceError("The device gave a run an impossible status. Try `clmlc verify`.")
