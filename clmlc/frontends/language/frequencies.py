"""The angles of rotary positions.

A position multiplies their error, so each step rounds to float32 just where transformers does.
"""

import math

import numpy as np

from clmlc.graph import Array


def plain(base: float, head_size: int) -> Array:
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    return 1 / (float(np.float32(base)) ** exponents.astype(float)).astype(np.float32)


def llama3(frequencies: Array, factor: float, low: float, high: float, trained: int) -> Array:
    """Slows the pairs that turn under `low` times in the trained context, and none over `high`."""
    wavelengths = 1 / frequencies * (2 * math.pi)
    kept = np.where(wavelengths > trained / low, frequencies / factor, frequencies)
    if high <= low:
        return kept
    share = (1 / wavelengths * trained - low) / (high - low)
    blended = (1 - share) * frequencies / factor + share * frequencies
    return np.where((trained / high <= wavelengths) & (wavelengths <= trained / low), blended, kept)
