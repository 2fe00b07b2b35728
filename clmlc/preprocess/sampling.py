"""Random crop boxes."""

import numpy as np
from numpy.typing import NDArray

from clmlc.errors import OptionError
from clmlc.preprocess.fields import to_size


def random_boxes(
    frame: tuple[int, int],
    count: int = 1,
    seed: int | np.random.Generator | None = None,
    *,
    area: tuple[float, float] = (0.08, 1),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> NDArray[np.int32]:
    """Values for a pipeline's input `box`, in frames of this height and width.

    Args:
        area: the least and the greatest share of the frame that a box covers.
        ratio: the same for its width over its height. A side that would overhang is cut short.
    """
    height, width = to_size(frame, "frame")
    if count < 0 or not (0 < area[0] <= area[1] <= 1 and 0 < ratio[0] <= ratio[1]):
        raise OptionError(
            f"Cannot draw {count} boxes of area {area} and ratio {ratio}. Give rising pairs "
            "above 0, with areas up to 1."
        )
    random = np.random.default_rng(seed)
    pixels = random.uniform(*area, count) * height * width
    aspects = np.exp(random.uniform(np.log(ratio[0]), np.log(ratio[1]), count))
    sides = np.sqrt(np.stack([pixels * aspects, pixels / aspects], 1))
    sizes = np.rint(sides).astype(int).clip(1, [width, height])
    corners = random.integers(np.array([width, height]) - sizes, endpoint=True)
    return np.concatenate([corners, corners + sizes], 1).astype(np.int32)
