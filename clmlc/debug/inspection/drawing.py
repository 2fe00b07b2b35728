"""A plan as SVG: one row for each step, in launch order, so that any size stays readable."""

from collections.abc import Iterator, Sequence
from html import escape

from attrs import define, field

from clmlc.debug.inspection.terminal import short_scope
from clmlc.plan import Plan, Role, Tensor
from clmlc.text import shorten, sides, size, tail

_ROW, _BOX, _BOX_WIDTH, _LABEL_WIDTH = 38, 24, 270, 380
_LANE, _ALL_LANES = 10, 160
_CHART_WIDTH, _CHART_HEIGHT = 700, 80


@define
class _Wire:
    """One tensor. The parts of a concatenation are all writers of the same one."""

    tensor: Tensor
    writers: list[int] = field(factory=list)
    readers: list[int] = field(factory=list)

    @property
    def far_readers(self) -> list[int]:
        """Those that a straight arrow from the row above does not serve."""
        return [r for r in self.readers if [w for w in self.writers if w < r] != [r - 1]]


def graph_svg(plan: Plan) -> str:
    wires = _wires(plan)
    lanes = _lanes(wires)
    count = max(lanes.values(), default=0) + 1
    pitch = min(_LANE, _ALL_LANES / count)
    left = round(count * pitch) + 14
    parts = []
    for number, wire in enumerate(wires):
        lane = left - 12 - pitch * lanes.get(number, 0)
        tensor = wire.tensor
        title = escape(f"{tensor.name}: {sides(tensor.shape)}, {tensor.scope}")
        parts.append(f'<g class="wire {short_scope(tensor)}"><title>{title}</title>')
        parts += [*_paths(wire, left, lane), "</g>"]
    rows = list(_boxes(plan, left))
    width, height = left + _BOX_WIDTH + _LABEL_WIDTH, len(rows) * _ROW
    body = "".join([*parts, *rows])
    return f'<svg id="graph" viewBox="0 0 {width} {height}" width="{width}">{body}</svg>'


def memory_svg(plan: Plan, live: Sequence[int]) -> str:
    width, peak = _CHART_WIDTH / max(len(live), 1), max(live, default=0) or 1
    bars = []
    for number, (step, count) in enumerate(zip(plan.steps, live, strict=True)):
        height = _CHART_HEIGHT * count / peak
        bars.append(
            f'<a href="#s{number}" tabindex="-1"><title>{escape(step.name)}: {size(count)}</title>'
            f'<rect x="{number * width:.2f}" y="{_CHART_HEIGHT - height:.1f}" '
            f'width="{width:.2f}" height="{height:.1f}"/></a>'
        )
    box = f"0 0 {_CHART_WIDTH} {_CHART_HEIGHT}"
    return f'<svg id="memory" viewBox="{box}" preserveAspectRatio="none">{"".join(bars)}</svg>'


def _wires(plan: Plan) -> list[_Wire]:
    """Rows are the inputs, then the steps, then the outputs."""
    wires = {i: _Wire(t) for i, t in enumerate(plan.tensors) if t.role is not Role.CONSTANT}
    uses = [
        *(((), (index,)) for index in plan.inputs),
        *((step.reads, step.writes) for step in plan.steps),
        *(((index,), ()) for index in plan.outputs),
    ]
    for row, (reads, writes) in enumerate(uses):
        for index in wires.keys() & reads:
            wires[index].readers.append(row)
        for index in writes:
            wires[index].writers.append(row)
    return [wire for wire in wires.values() if wire.writers and wire.readers]


def _lanes(wires: Sequence[_Wire]) -> dict[int, int]:
    """Short wires get the lanes next to the boxes. A lane is a set of the gaps between rows."""
    spans = {
        number: range(wire.writers[0], far[-1])
        for number, wire in enumerate(wires)
        if (far := wire.far_readers)
    }
    taken: list[set[int]] = []
    lanes = {}
    for number in sorted(spans, key=lambda number: len(spans[number])):
        free = (n for n, gaps in enumerate(taken) if gaps.isdisjoint(spans[number]))
        lanes[number] = next(free, len(taken))
        taken += [set()] * (lanes[number] == len(taken))
        taken[lanes[number]].update(spans[number])
    return lanes


def _paths(wire: _Wire, left: int, lane: float) -> Iterator[str]:
    far = wire.far_readers
    for row in sorted(set(wire.readers) - set(far)):
        x, y = left + _BOX_WIDTH // 2, row * _ROW
        yield f'<path d="M{x} {y - _ROW + _BOX}V{y - 4}"/>'
        yield f'<path class="head" d="M{x} {y}l-4-7h8z"/>'
    if not far:
        return
    # A wire leaves a box by the lower part of its side, and enters by the upper part.
    yield f'<path d="M{lane:.1f} {wire.writers[0] * _ROW + 22}V{far[-1] * _ROW + 2}"/>'
    for row in (row for row in wire.writers if row < far[-1]):
        yield f'<path d="M{left} {row * _ROW + 17}H{lane + 5:.1f}q-5 0-5 5"/>'
    for row in far:
        y = row * _ROW + 7
        yield f'<path d="M{lane:.1f} {y - 5}q0 5 5 5H{left - 4}"/>'
        yield f'<path class="head" d="M{left} {y}l-7-4v8z"/>'


def _boxes(plan: Plan, left: int) -> Iterator[str]:
    def box(row: int, kind: str, text: str, tensor: Tensor, label: str) -> str:
        right = _BOX_WIDTH + 10
        return (
            f'<g class="{kind}" transform="translate({left} {row * _ROW})">'
            f'<rect y="0.5" width="{_BOX_WIDTH}" height="{_BOX - 1}" rx="5"/>'
            f'<text x="8" y="16">{escape(shorten(text, 35))}</text>'
            f'<text class="shape {short_scope(tensor)}" x="{right}" y="16">'
            f"{shorten(sides(tensor.shape), 15)}</text>"
            f'<text class="node" x="{right + 115}" y="16">{escape(tail(label, 35))}</text></g>'
        )

    for row, index in enumerate(plan.inputs):
        yield box(row, "port", plan.tensors[index].name, plan.tensors[index], "input")
    for number, step in enumerate(plan.steps):
        kind = "opencl" if step.backend == "opencl" else "region"
        label, row = "".join(step.nodes[:1]), len(plan.inputs) + number
        drawn = box(row, kind, step.name, plan.tensors[step.writes[0]], label)
        title = escape(", ".join(step.nodes))
        yield f'<a href="#s{number}"><title>{title}</title>{drawn}</a>'
    for row, index in enumerate(plan.outputs, len(plan.inputs) + len(plan.steps)):
        yield box(row, "port", plan.tensors[index].name, plan.tensors[index], "output")
