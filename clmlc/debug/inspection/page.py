"""The HTML report. Links to fragments open the panels, so it has no script."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from clmlc import plugins
from clmlc.debug.inspection.drawing import graph_svg, memory_svg
from clmlc.debug.inspection.terminal import (
    buffer_reasons,
    libraries,
    offload_reasons,
    runs_on,
    short_scope,
    work_sizes,
)
from clmlc.debug.inspection.times import Times
from clmlc.debug.inspection.weights import HEADINGS, weight_rows, weight_total
from clmlc.plan import ExternalStep, KernelStep, Plan, Step
from clmlc.runtime.loaders import loader_of
from clmlc.text import sides, size

_STYLE = """
body { margin: 0; font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; }
main { width: 58%; padding: 0 20px 20px; box-sizing: border-box; }
aside, section { position: fixed; inset: 0 0 0 58%; padding: 0 20px 20px; overflow: auto;
  background: #f6f7f9; border-left: 1px solid #d5d9e0; overflow-wrap: anywhere; }
section:not(:target) { display: none; } :target { outline: none; }
@media (max-width: 800px) {
  main { width: auto; } aside { position: static; } section { inset: 45% 0 0 0; } }
h1 { font-size: 20px; margin: 14px 0 2px; overflow-wrap: anywhere; }
h2 { font-size: 15px; margin: 16px 0 4px; }
p { margin: 4px 0; } nav { float: right; margin-top: 16px; } nav a { margin-left: 10px; }
table { border-collapse: collapse; font-size: 12px; width: 100%; margin-top: 8px; }
th, td { text-align: left; vertical-align: top; padding: 2px 8px 2px 0;
  border-bottom: 1px solid #e1e4ea; overflow-wrap: normal; }
td:first-child { overflow-wrap: anywhere; min-width: 9em; }
pre, svg text { font: 12px ui-monospace, "DejaVu Sans Mono", monospace; }
pre { background: #fff; border: 1px solid #d5d9e0; padding: 10px; overflow-x: auto; }
#memory { width: 100%; height: 80px; fill: #8794ab; shape-rendering: crispEdges; }
#memory a:hover { fill: #1c2330; }
#graph { max-width: 100%; margin-top: 8px; } #graph a { outline: none; }
#graph a:is(:hover, :focus) rect { stroke: #1c2330; stroke-width: 2; }
.opencl rect { fill: #dcebff; stroke: #6a9be0; } b.opencl { background: #dcebff; }
.region rect { fill: #ffe2bd; stroke: #dd9530; } b.region { background: #ffe2bd; }
.port rect { fill: #fff; stroke: #8a93a3; stroke-dasharray: 3 2; }
.buffer { color: #c23b22; } .texture { color: #00805a; }
.texture-nhwc { color: #0068b5; } .texture-weight { color: #8a45b8; }
.wire { stroke: currentColor; stroke-width: 1.6; fill: none; } .wire:hover { stroke-width: 3.5; }
.head, .shape { fill: currentColor; stroke: none; } .node { fill: #566073; }
b { padding: 1px 6px; border-radius: 4px; font-weight: 500; white-space: nowrap; }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WIRES = {
    scope: f"&darr; {scope}" for scope in ("buffer", "texture", "texture-nhwc", "texture-weight")
}


class _Link(NamedTuple):
    address: str
    text: str


def render_page(title: str, times: Times, memory: Mapping[str, Any]) -> str:
    plan, live, (headings, cells) = times.plan, memory["live_bytes"], times.table()
    others = dict.fromkeys(plugins.title(s.backend) for s in plan.steps if s.backend != "opencl")
    boxes = {"opencl": "OpenCL kernel"}
    boxes |= {"region": f"{escape(' or '.join(others))} region"} if others else {}
    legend = " ".join(f'<b class="{kind}">{text}</b>' for kind, text in (boxes | _WIRES).items())
    panels = "\n".join(
        _panel(plan, number, step, _table(headings, [cells[number]]))
        for number, step in enumerate(plan.steps)
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width">
<title>{escape(title)} - clmlc</title><style>{_STYLE}</style></head><body>
<main><h1>{escape(title)}</h1>
<p>{len(plan.steps)} steps in {escape(plan.precision)} for <code>{escape(plan.target)}</code>.
Weights take {size(memory["weight_bytes"])}; activations {size(memory["arena_bytes"])} in an arena,
or {size(memory["pool_bytes"])} pooled.</p>
{"".join(f"<p>{escape(sentence)}</p>" for sentence in times.sentences())}
<h2>Live activations at each step, up to {size(max(live, default=0))}</h2>
{memory_svg(plan, live)}
<h2>Steps in launch order</h2><p>{legend}</p>
{graph_svg(plan)}</main>
<aside id="overview">{_overview(plan)}{_longest_first(times)}{_weights(plan)}</aside>
{panels}
</body></html>
"""


def _overview(plan: Plan) -> str:
    kinds = Counter(map(runs_on, plan.steps))
    parts = [
        "<h2>Overview</h2><p>Click a step for its nodes, tensors and source.</p>",
        _table(("template", "steps"), kinds.most_common()),
    ]
    for heading, reasons in (
        ("Activations in buffers", buffer_reasons(plan)),
        (f"Not offloaded to {escape(libraries(plan))}", offload_reasons(plan)),
    ):
        parts += [f"<h2>{heading}</h2>"] * bool(reasons)
        parts += [
            f"<details><summary>{len(names)}: {escape(reason)}</summary>"
            f"{'<br>'.join(map(escape, names))}</details>"
            for reason, names in reasons.items()
        ]
    return "".join(parts)


def _weights(plan: Plan) -> str:
    if not (rows := list(weight_rows(plan))):
        return ""
    return f"<h2>Weights</h2><p>{escape(weight_total(plan))}</p>{_table(HEADINGS, rows)}"


def _longest_first(times: Times) -> str:
    steps, (headings, cells) = times.plan.steps, times.table()
    if not (times.estimate or times.measured):
        return ""
    lengths = times.measured.milliseconds if times.measured else [s.estimated_ms for s in steps]
    order = sorted(range(len(steps)), key=lambda number: -(lengths[number] or 0))
    rows = [(_Link(f"#s{number}", steps[number].name), *cells[number]) for number in order]
    return f"<h2>Steps, the longest first</h2>{_table(('step', *headings), rows)}"


def _panel(plan: Plan, number: int, step: Step, time_table: str) -> str:
    tensors = [
        (
            f"{verb} {t.name}",
            f"{sides(t.shape)} {t.storage}",
            f"{short_scope(t)} {sides((t.width, t.height)) if t.is_image else ''}",
            t.reason,
        )
        for verb, indices in (("reads", step.reads), ("writes", step.writes))
        for t in map(plan.tensors.__getitem__, indices)
    ]
    facts = [f"Nodes: {', '.join(step.nodes)}", f"Ops: {', '.join(step.ops)}"]
    reasons = plan.notes.get("reasons", {})
    facts += [f"{n} is not on {libraries(plan)}. {reasons[n]}" for n in step.nodes if n in reasons]
    if isinstance(step, KernelStep):
        facts.append(f"Template {step.template}, global/local size {work_sizes(step)}")
        source = step.source
    else:
        assert isinstance(step, ExternalStep)
        source = "\n".join(map(json.dumps, loader_of(step.backend).listing(step)["calls"]))
    return (
        f'<section id="s{number}"><nav><a href="#overview">close</a></nav>'
        f"<h2>{escape(step.name)}</h2>{''.join(f'<p>{escape(fact)}</p>' for fact in facts)}"
        f"{time_table}{_table(('tensor', 'type', 'scope', 'why'), tensors)}"
        f"<pre>{escape(source, quote=False)}</pre></section>"
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    cells = ("".join(f"<td>{_cell(cell)}</td>" for cell in row) for row in rows)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _cell(cell: object) -> str:
    if isinstance(cell, _Link):
        return f'<a href="{cell.address}">{escape(cell.text)}</a>'
    return escape(str(cell))
