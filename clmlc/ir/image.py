"""Image ops, with the signatures of `relay.image`."""

from clmlc.graph import Node
from clmlc.ir import layouts
from clmlc.ops.resize import Resize, scales_between

__all__ = ["resize2d"]


def resize2d(
    data: Node,
    size: layouts.Ints,
    *,
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    cubic_alpha: float = -0.5,
) -> Node:
    axes = layouts.spatial_axes(data, layout)
    sides = dict(zip(axes, layouts.per_axis(size, 2, "size"), strict=True))
    shape = tuple(sides.get(axis, extent) for axis, extent in enumerate(data.shape))
    mode = coordinate_transformation_mode
    rounding = rounding_method or ("round" if mode == "align_corners" else "floor")
    rounding = "round_prefer_ceil" if rounding == "round" else rounding
    scales = scales_between(data.shape, shape)
    return Resize(shape, scales, layouts.resize_method(method), mode, rounding, cubic_alpha)(data)
