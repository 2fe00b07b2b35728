"""The record of a tensor on the device, and the choice between a texture and a buffer."""

import numpy as np
from attrs import field, frozen

from clmlc.errors import ModelError
from clmlc.expr.spans import Span
from clmlc.graph import Group, Node
from clmlc.graph.identity import remembered
from clmlc.graph.verifier import MOST_ELEMENTS, too_large
from clmlc.storage.placement import Placement
from clmlc.target import Target

_MOST_DENORMALS = 0.02
"""Trained weights have a few in a thousand."""


@frozen
class DeviceTensor:
    """A tensor in device memory. A constant has one for each placement that a kernel asks for."""

    node: Node
    placement: Placement
    reason: str = field(default="", eq=False)
    view_of: "DeviceTensor | None" = None
    span: Span | None = field(default=None, eq=False)
    """Of its integers. A part of a concatenation has none, since it lies beside unwritten ones."""
    part_of: Node | None = field(default=None, eq=False)
    """The packed weight whose words, scales or zero points these are."""

    @property
    def owner(self) -> "DeviceTensor":
        """The tensor whose memory this is."""
        return self.view_of or self

    @property
    def is_narrowed(self) -> bool:
        """Stored as a half, which it is not in the model."""
        return self.node.type.is_float and self.placement.dtype != self.node.dtype


@frozen
class ScopedGroup:
    group: Group
    uses_textures: bool
    tensors: dict[Node, DeviceTensor]
    """The group's inputs and its root."""
    is_view: bool = False
    """The root is in place once the inputs are, so there is no kernel."""


def place(node: Node, placement: Placement, target: Target, refusal: str = "") -> DeviceTensor:
    """A texture where one is possible, unless there is a `refusal`."""
    if node.type.size > MOST_ELEMENTS:
        raise ModelError(f"Tensor {too_large(node, f'{node.type.size:,} elements')}.")
    if placement.blocked_axis is None:
        return DeviceTensor(node, placement, "not blocked")
    if placement.elements > MOST_ELEMENTS:
        size = f"{placement.elements:,} elements once its channels are padded to fours"
        raise ModelError(f"Tensor {too_large(node, size)}.")
    if refusal or not target.textures:
        return DeviceTensor(
            node, placement, refusal if target.textures else "the target uses buffers"
        )
    image, reason = placement.as_texture(target.texture_spatial_limit)
    if placement.nbytes <= target.max_allocation < image.nbytes and node.is_constant:
        return DeviceTensor(node, placement, "an image's padding would pass the largest allocation")
    return DeviceTensor(node, image, reason)


def stays_half(node: Node, target: Target) -> bool:
    """Whether a large model's float32 weight came from halves, and can be stored as them."""
    if not (node.is_half and node.dtype == "float32"):
        return False
    # An Adreno has no half denormals to compute with, so its loads are not trusted with many.
    return target.kind != "adreno" or _denormals(node) <= _MOST_DENORMALS * node.type.size


@remembered
def _denormals(node: Node) -> int:
    sizes = (piece.view(np.uint16) & 0x7FFF for piece in node.pieces())
    return sum(int(np.count_nonzero((size > 0) & (size < 0x400))) for size in sizes)
