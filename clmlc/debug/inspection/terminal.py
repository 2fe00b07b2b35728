"""A plan as tables for a terminal of 80 columns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from clmlc.debug.inspection.times import Times
from clmlc.debug.inspection.weights import HEADINGS, weight_rows, weight_total
from clmlc.plan import KernelStep, Plan, Role, Step, Tensor
from clmlc.plugins import BUILT_IN, title
from clmlc.text import printable, shorten, sides, size, tail, text_table, wrap

_MOST_EXAMPLES = 3


def short_scope(tensor: Tensor) -> str:
    return tensor.scope.removeprefix("global.") if tensor.is_image else "buffer"


def work_sizes(step: Step) -> str:
    if not isinstance(step, KernelStep):
        return ""
    return f"{sides(step.global_size)}/{sides(step.local_size)}"


def buffer_reasons(plan: Plan) -> dict[str, list[str]]:
    """The activations that are not textures, by the reason."""
    buffers = (t for t in plan.tensors if t.role is Role.ACTIVATION and not t.is_image)
    return _by_reason((tensor.name, tensor.reason) for tensor in buffers)


def libraries(plan: Plan) -> str:
    """Those of its target."""
    return " or ".join(map(title, plan.notes.get("libs", BUILT_IN)))


def runs_on(step: Step) -> str:
    if isinstance(step, KernelStep) and step.backend == "opencl":
        return step.template
    return step.backend


def offload_reasons(plan: Plan) -> dict[str, list[str]]:
    return _by_reason(plan.notes.get("reasons", {}).items())


def summary(times: Times, memory: Mapping[str, Any]) -> str:
    plan = times.plan
    rows = [("step", "runs on", "writes", "global/local", "node")]
    rows += [
        (
            shorten(step.name, 21),
            shorten(runs_on(step), 11),
            short_scope(plan.tensors[step.writes[0]]).replace("texture-", "t-"),
            work_sizes(step),
            step.nodes[0] if step.nodes else "",
        )
        for step in plan.steps
    ]
    room = max(79 - sum(max(len(row[n]) for row in rows) + 2 for n in range(4)), 8)
    lines = [text_table([(*row[:4], tail(row[4], room)) for row in rows], "<<<<<")]
    if times.estimate or times.measured:
        headings, cells = times.table()
        room = 30 if times.measured else 50
        named = [(shorten(s.name, room), *row) for s, row in zip(plan.steps, cells, strict=True)]
        lines += ["", text_table([("step", *headings), *named], "<><>>"[: len(headings) + 1])]
    lines += ["", *(wrap(printable(sentence)) for sentence in times.sentences())]
    for heading, reasons in (
        ("Activations in buffers", buffer_reasons(plan)),
        (f"Not offloaded to {libraries(plan)}", offload_reasons(plan)),
    ):
        lines += ["", f"{heading}:"] * bool(reasons)
        for reason, names in reasons.items():
            examples = [shorten(name, 40) for name in names[:_MOST_EXAMPLES]]
            examples += ["..."] * (len(names) > _MOST_EXAMPLES)
            lines.append(wrap(f"{len(names)}: {printable(reason)} ({', '.join(examples)})", "  "))
    lines += ["", weight_table(plan)] if plan.notes.get("weights") else []
    loaded = memory.get("loaded_bytes")
    return "\n".join(
        [
            *lines,
            "",
            wrap(f"{len(plan.steps)} steps, {plan.precision}, for {plan.target!r}"),
            f"Weights {size(memory['weight_bytes'])}. Activations {size(memory['arena_bytes'])} "
            f"in an arena, or {size(memory['pool_bytes'])} pooled.",
            *([f"State {size(memory['state_bytes'])}."] if plan.state else []),
            *([f"Loaded, it holds {size(loaded)} on its device."] if loaded else []),
        ]
    )


def weight_table(plan: Plan) -> str:
    rows = [HEADINGS, *weight_rows(plan)]
    room = max(79 - sum(max(len(row[n]) for row in rows) + 2 for n in range(1, len(HEADINGS))), 8)
    table = text_table([(shorten(name, room), *rest) for name, *rest in rows], "<<<<<<>")
    return f"{table}\n{wrap(weight_total(plan))}"


def tensor_table(plan: Plan) -> str:
    """Reasons are numbered, since few differ."""
    numbers = {why: n for n, why in enumerate(dict.fromkeys(t.reason for t in plan.tensors), 1)}
    rows = [("tensor", "shape", "storage", "scope", "image", "why")]
    rows += [
        (
            shorten(tensor.name, 22),
            shorten(sides(tensor.shape), 15),
            tensor.storage,
            short_scope(tensor),
            sides((tensor.width, tensor.height)) if tensor.is_image else "",
            str(numbers[tensor.reason]),
        )
        for tensor in plan.tensors
    ]
    notes = [wrap(f"{n}: {printable(why) or 'no reason given'}") for why, n in numbers.items()]
    return "\n".join([text_table(rows, "<<<<>>"), "", *notes])


def _by_reason(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in pairs:
        names[reason].append(name)
    return dict(sorted(names.items(), key=lambda item: -len(item[1])))
