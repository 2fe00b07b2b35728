"""What a pipeline declares."""

from collections.abc import Callable
from typing import Any

from attrs import fields_dict, frozen

from clmlc.errors import OptionError
from clmlc.ops.frames import RADII
from clmlc.preprocess import fields
from clmlc.preprocess.fields import Colour, Resize, Size, one_of

_CONVERTERS: dict[str, Callable[[Any, str], Any]] = {
    "format": one_of("rgb", "bgr", "rgba", "nv21", "nv21_video"),
    "resize": fields.to_resize,
    "method": one_of(*RADII),
    "scale": fields.to_number,
    "quantize": fields.to_grid,
    "channels": one_of("rgb", "bgr"),
    "layout": one_of("NCHW", "NHWC"),
    **dict.fromkeys(("frame", "size"), fields.to_size),
    **dict.fromkeys(("mean", "std"), fields.to_colour),
    **dict.fromkeys(("antialias", "box", "mirror"), fields.to_flag),
}


@frozen(kw_only=True)
class PipelineSpec:
    """The fields of a `Pipeline`, checked."""

    frame: Size | None = None
    """The frames' height and width. By default, a size that needs no resizing."""
    format: str = "rgb"
    size: Size | None = None
    """The result's height and width. By default, the model's."""
    resize: Resize = "stretch"
    """`stretch` or `letterbox` to `size`. Or else what comes before a centre crop: `none`, a
    height and width, the shorter side, or the fraction of that side which the crop keeps."""
    method: str = "linear"
    antialias: bool = True
    fill: int = 0
    """The grey level of a letterbox's bars."""
    box: bool = False
    """Adds the input `box`: left, top, right and bottom of the part of each frame to use."""
    mirror: bool = False
    """Adds the input `mirror`: whether to flip each result from left to right."""
    scale: float = 1 / 255
    mean: Colour = (0, 0, 0)
    std: Colour = (1, 1, 1)
    """The result is `(pixel * scale - mean) / std`, in the order of `channels`."""
    quantize: tuple[float, int] | None = None
    """The scale and the zero point with which an input of uint8 or int8 stores that result."""
    channels: str = "rgb"
    layout: str | None = None
    """By default, the model's; NCHW without one."""
    input: str | None = None
    """The model's input to feed, if several could be images."""

    def __attrs_post_init__(self) -> None:
        for name, convert in _CONVERTERS.items():
            value = getattr(self, name)
            if value is not None or fields_dict(PipelineSpec)[name].default is not None:
                object.__setattr__(self, name, convert(value, name))
        if 0 in self.std:
            raise OptionError(f"std divides, so it cannot be {self.std}. Use 1 for no change.")
        if self.fill not in range(256):
            raise OptionError(f"fill must be a grey level from 0 to 255, not {self.fill!r}.")
        if self.box and not (self.resize == "stretch" or isinstance(self.resize, tuple)):
            raise OptionError(
                f"With box, resize cannot be {self.resize!r}, which depends on the box's shape. "
                "Set resize to 'stretch', or to a height and a width."
            )
