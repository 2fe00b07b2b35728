"""The kernel that any op has: one item for each element of the result, or for each four."""

import math

from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.spec import Site
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Config, Knobs, Template
from clmlc.backends.opencl.templates.suppression import Suppression
from clmlc.graph import Node, Shape


class Generic(Template):
    name = "generic"

    def accepts(self, site: Site) -> bool:
        return not Suppression().accepts(site)

    def knobs(self, site: Site) -> Knobs:
        return {"group": base.group_sizes(site)}

    def default(self, site: Site) -> Config:
        return {"group": base.default_group(site, site.group.root.type.size)}

    def generate(self, site: Site, config: Config) -> list[Kernel]:
        kernel = Kernel(site)
        source = site.group.anchor or site.group.root
        axis = _vector_axis(site, source)
        tile = unit_tile(source.shape, axis)
        items = math.prod(base.tile_counts(source.shape, tile))
        (item,) = kernel.grid({"item": items}, [config["group"]])
        kernel.write(base.tile_origin(item, source.shape, tile), axis)
        return [kernel]


def unit_tile(shape: Shape, vector_axis: int | None) -> Shape:
    return tuple(4 if axis == vector_axis else 1 for axis in range(len(shape)))


def _vector_axis(site: Site, source: Node) -> int | None:
    blocked = site.stored[site.group.root].placement.blocked_axis
    if blocked is not None:
        return blocked
    # Unpacking: one read of a slice serves four elements.
    for node in site.group.inputs:
        axis = site.stored[node].placement.blocked_axis
        if axis is not None and node.shape == source.shape:
            return axis
    in_fours = source.type.is_float and source.shape[-1:] and source.shape[-1] % 4 == 0
    return source.type.rank - 1 if in_fours and site.group.anchor is None else None
