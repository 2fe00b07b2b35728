"""A write in place: one item for each element of the updates, however large the tensor is."""

from clmlc import expr
from clmlc.backends.cost.needs import Needs
from clmlc.backends.opencl.kernel import ALWAYS, Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Config, Knobs, Template
from clmlc.backends.opencl.templates.traffic import reading, storing
from clmlc.ops.overwrite import Overwrite


class InPlace(Template):
    name = "overwrite"

    def accepts(self, spec: KernelSpec) -> bool:
        return isinstance(spec.group.root.op, Overwrite)

    def knobs(self, spec: KernelSpec) -> Knobs:
        return {"group": [base.fixed_group(spec, spec.anchor.args[1].type.size)]}

    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        updates = spec.anchor.args[1]
        traffic = reading(spec, updates, None, 1, [None]) + storing(
            spec, spec.anchor, None, 1, [None]
        )
        grid = (updates.type.size,)
        return [Needs(grid, (config["group"],), traffic.accesses, 0, False, traffic.operations, 2)]

    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        kernel, node = Kernel(spec), spec.anchor
        assert isinstance(node.op, Overwrite)
        _, updates, *positions = node.op.read(node.args)
        (item,) = kernel.grid({"item": updates.type.size}, [config["group"]])
        index = expr.unravel(item, updates.shape)
        target, inside = node.op.target(index, node.type, *map(kernel.operand, positions))
        value = kernel.read(updates, index)
        for store in kernel.raw_stores(node, [target], [value], [ALWAYS], inside):
            kernel.store(store)
        return [kernel]
