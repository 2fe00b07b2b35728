"""The storage types of regions. In a half precision, a region holds nothing but halves."""

from collections.abc import Collection

from clmlc.graph import Function, Input, Node
from clmlc.graph.regions import Composite, RegionResult
from clmlc.ops.elementwise import Copy
from clmlc.passes.partition import Check
from clmlc.passes.precision import storage_types


def region_storage(node: Node, precision: str) -> str:
    return "float16" if node.dtype == "float32" and precision != "float32" else node.dtype


def float32_veto(function: Function, precision: str, pins: Collection[str]) -> Check:
    """Keeps out of regions what is pinned to float32, or may not fit a half."""
    # Inputs and outputs are float32 for another reason, and are converted at the border.
    inner = Function((), [Copy("output")(node) for node in function.outputs.values()])
    storage = storage_types(inner, precision, pins)

    def veto(composite: Composite) -> str | None:
        for node in (*composite.inputs, *composite.nodes):
            if not node.is_literal and storage[node] != region_storage(node, precision):
                return f"{node.name!r} is kept in float32"
        return None

    return veto


def convert_inputs(function: Function, precision: str) -> Function:
    """Gives regions a half copy of each float32 input of the model."""
    halves = {
        param: Node(Copy("convert"), (param,), param.type, f"{param.name}/half")
        for param in function.params
        if region_storage(param, precision) != param.dtype
    }
    rebuilt: dict[Node, Node] = {}
    for node in function.nodes():
        converted = halves if isinstance(node.op, RegionResult) else {}
        rebuilt[node] = node.with_args(*(converted.get(arg, rebuilt[arg]) for arg in node.args))
    return Function(function.params, {name: rebuilt[n] for name, n in function.outputs.items()})


def border_storage(function: Function, precision: str) -> dict[Node, str]:
    calls = (node for node in function.nodes() if isinstance(node.op, RegionResult))
    borders = (value for node in calls for value in (*node.args, node))
    return {n: region_storage(n, precision) for n in borders if not isinstance(n.op, Input)}
