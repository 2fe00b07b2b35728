"""What the passes made on the way to a plan, kept for the tools that explain it."""

from collections.abc import Callable, Mapping, Sequence

from attrs import define, field

from clmlc.backends.assembly import LoweredGroup
from clmlc.graph import Function, Group, Node
from clmlc.graph.groups import format_fused
from clmlc.passes.layout import Layouts
from clmlc.storage.tensors import DeviceTensor, ScopedGroup


@define
class Stages:
    is_kept: bool = True
    """Old graphs hold on to old weights, so a plain compilation keeps none."""
    ir: dict[str, Callable[[], str]] = field(factory=dict)
    """By the name of a pass, in their order: prints the graph after it."""
    lowered: list[tuple[Function, Sequence[LoweredGroup]]] = field(factory=list)
    """What each plan was assembled from. A plan's fallback comes before it."""

    def note(
        self,
        name: str,
        function: Function,
        groups: Sequence[Group | ScopedGroup] = (),
        layouts: Layouts | None = None,
    ) -> None:
        """A pass that runs again, for a plan with regions, replaces its first result."""

        def annotated(group: Group | ScopedGroup) -> tuple[Group, Mapping[Node, str]]:
            if isinstance(group, ScopedGroup):
                return group.group, {node: _place(s) for node, s in group.tensors.items()}
            axes = {node: (layouts or {}).get(node) for node in (*group.inputs, group.root)}
            return group, {
                n: "flat" if a is None else f"axis {a} in fours" for n, a in axes.items()
            }

        def text() -> str:
            if groups:
                return format_fused(function, list(map(annotated, groups)))
            return str(function)

        if self.is_kept:
            self.ir.pop(name, None)
            self.ir[name] = text


def _place(tensor: DeviceTensor) -> str:
    return f"{tensor.placement.scope} {tensor.placement.dtype}{' view' * bool(tensor.view_of)}"
