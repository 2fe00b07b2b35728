"""Where a frame's pixels go. The rounding is torchvision's for crops, and Pillow's for bars."""

from attrs import frozen

from clmlc.errors import OptionError
from clmlc.preprocess.fields import Resize, Size


@frozen
class Axis:
    resized: int
    kept: range
    bars: tuple[int, int]


def natural_frame(resize: Resize, size: Size) -> Size:
    """A frame that needs no resizing."""
    if isinstance(resize, str):
        return size
    if isinstance(resize, float):
        return int(size[0] / resize), int(size[1] / resize)
    return (resize, resize) if isinstance(resize, int) else resize


def place(frame: Size, resize: Resize, size: Size) -> tuple[Axis, Axis]:
    """The rows, then the columns."""
    resized = _resized(frame, resize, size)
    if resize != "letterbox" and (resized[0] < size[0] or resized[1] < size[1]):
        raise OptionError(
            f"resize={resize!r} gives {resized[0]}x{resized[1]} pixels, too few for a crop of "
            f"{size[0]}x{size[1]}. Resize to more, or use resize='letterbox'."
        )
    return _centred(resized[0], size[0]), _centred(resized[1], size[1])


def _resized(frame: Size, resize: Resize, size: Size) -> Size:
    height, width = frame
    if resize == "none":
        return frame
    if resize == "letterbox":
        if width * size[0] > height * size[1]:
            return max(round(height / width * size[1]), 1), size[1]
        return size[0], max(round(width / height * size[0]), 1)
    least = natural_frame(resize, size)
    if not isinstance(resize, int | float):
        return least
    if width * least[0] > height * least[1]:
        return least[0], width * least[0] // height
    return height * least[1] // width, least[1]


def _centred(resized: int, wanted: int) -> Axis:
    margin = round(abs(resized - wanted) / 2)
    if resized >= wanted:
        return Axis(resized, range(margin, margin + wanted), (0, 0))
    return Axis(resized, range(resized), (margin, wanted - resized - margin))
