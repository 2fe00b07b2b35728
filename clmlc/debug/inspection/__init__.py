"""`clmlc.inspect`: what the compiler made of a model."""

import re
from pathlib import Path
from typing import Any

from clmlc.backends.stages import Stages
from clmlc.compiler.pipeline import build_plan
from clmlc.compiler.precompiled import as_module, is_compiled
from clmlc.compiler.preparation import prepare_entries
from clmlc.compiler.template_choice import check_forced
from clmlc.debug import roofline
from clmlc.debug.inspection.page import render_page
from clmlc.debug.inspection.terminal import summary
from clmlc.debug.inspection.times import Times
from clmlc.debug.inspection.weights import float32_bytes, weight_bytes, weight_facts
from clmlc.errors import DeviceError, Error, OptionError, unknown
from clmlc.files import PathLike, as_path
from clmlc.output_files import FileKind, protect, write_text
from clmlc.plan import ExternalStep, KernelStep, Plan, Role, Step, Tensor
from clmlc.plan.memory import live_bytes
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.loaders import loader_of
from clmlc.runtime.module import internals
from clmlc.target import needs_device
from clmlc.text import about_entries, escape_controls


class Inspection:
    """The attributes that `as_dict` names are plain data. `str` gives a summary."""

    def __init__(self, times: Times, stages: Stages, title: str, entries: list[str]) -> None:
        self.entries, self.entry = entries, entries[0]
        """All else is about `entry`."""
        self.plan = plan = times.plan
        self._times, self._title = times, title
        self.estimate, self.measurement = times.estimate, times.measurement
        self._printers = dict(stages.ir)
        self._printers["final"] = lambda: str(plan.notes.get("ir", ""))
        self.passes = tuple(self._printers)
        self.steps = [_step(step) | times.of_step(n) for n, step in enumerate(plan.steps)]
        self.tensors = [_tensor(tensor) for tensor in plan.tensors]
        self.weights = weight_facts(plan)
        self.not_offloaded: dict[str, str] = dict(plan.notes.get("reasons", {}))
        self.memory = _memory(plan)

    def ir(self, after: str = "final") -> str:
        """The graph after one of `passes`. A compiled module has only `final`."""
        if after not in self._printers:
            hint = " Inspect the model itself for the others." * (len(self.passes) == 1)
            raise OptionError(unknown("pass", after, self.passes) + hint)
        return escape_controls(self._printers[after]())

    def as_dict(self) -> dict[str, Any]:
        return {
            "entry": self.entry,
            "entries": self.entries,
            "target": self.plan.target,
            "precision": self.plan.precision,
            "passes": list(self.passes),
            "steps": self.steps,
            "tensors": self.tensors,
            "weights": self.weights,
            "not_offloaded": self.not_offloaded,
            "memory": self.memory,
            "estimate": self.estimate,
            "measurement": self.measurement,
            "why_not_measured": self._times.why_not_measured,
        }

    def save_kernels(self, folder: PathLike) -> list[Path]:
        """Writes `STEP.cl` for each OpenCL step, and `STEP.1.cl` for its plain variant."""
        try:
            as_path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot make {folder}: {error.strerror}. Name a folder.") from error
        sources = {}
        for step in self.plan.steps:
            for number, launch in enumerate(step.variants if isinstance(step, KernelStep) else ()):
                stem = re.sub(r"[^\w-]", "_", step.name, flags=re.ASCII)[-200:]
                path = Path(folder, f"{stem}.{number}.cl" if number else f"{stem}.cl")
                protect(path, FileKind.KERNEL)
                sources[path] = launch.source
        for path, source in sources.items():
            write_text(path, FileKind.KERNEL, source)
        return list(sources)

    def save_html(self, path: PathLike) -> None:
        """Writes one page that needs no network and runs no script."""
        write_text(path, FileKind.PAGE, render_page(self._title, self._times, self.memory))

    def __str__(self) -> str:
        others = f"\n{about_entries(self.entries)}" if self.entries[1:] else ""
        return summary(self._times, self.memory) + others


def inspect(model: object, *, measure: bool | None = None, **options: Any) -> Inspection:
    """What the compiler made of a model, with each step's estimated time.

    Args:
        model: a `Module`, a saved one, or a model to compile with `options`.
        measure: whether to time the steps too. By default they are timed if a device is named,
            or if the target means the device at hand.
    """
    if measure not in (None, False, True):
        raise OptionError(f"measure must be True or False, not {measure!r}.")
    title = Path(model).name if isinstance(model, str | Path) else "Model"
    stages = Stages()
    if is_compiled(model):
        module = as_module(model, options)
        times = _times(internals(module).plan, internals(module).device_request, measure)
        found = Inspection(times, stages, title, module.entries)
        if internals(module).loaded:
            found.memory["loaded_bytes"] = module.peak_memory
        return found
    entries = prepare_entries(model, **options)
    plan = build_plan(entries[0].function, entries[0].options, stages)
    check_forced([plan], entries[0].options)
    times = _times(plan, options.get("device"), measure)
    return Inspection(times, stages, title, [entry.name for entry in entries])


def _times(plan: Plan, device: DeviceRequest, measure: bool | None) -> Times:
    is_at_hand = device is not None or needs_device(plan.target)
    if not (is_at_hand if measure is None else measure):
        return Times(plan)
    try:
        return Times(plan, roofline.measure(plan, device))
    except DeviceError as error:
        if measure:
            raise
        return Times(plan, why_not_measured=str(error))


def _step(step: Step) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": step.name, "backend": step.backend}
    facts |= {key: list(getattr(step, key)) for key in ("ops", "nodes", "reads", "writes")}
    if isinstance(step, KernelStep):
        facts |= {"template": step.template, "kernel": step.kernel}
        facts |= {"global_size": list(step.global_size), "local_size": list(step.local_size)}
    elif isinstance(step, ExternalStep):
        facts["calls"] = loader_of(step.backend).listing(step)["calls"]
    return facts


def _tensor(tensor: Tensor) -> dict[str, Any]:
    keys = ("dtype", "storage", "scope", "layout", "width", "height", "reason")
    return {
        "name": tensor.name,
        "role": str(tensor.role),
        "shape": list(tensor.shape),
        **{key: getattr(tensor, key) for key in keys},
        "bytes": tensor.nbytes,
    }


def _memory(plan: Plan) -> dict[str, Any]:
    return {
        "weight_bytes": weight_bytes(plan),
        "constant_bytes": plan.fixed_bytes(Role.CONSTANT),
        "constant_float32_bytes": float32_bytes(plan),
        "state_bytes": plan.fixed_bytes(Role.STATE),
        "input_output_bytes": plan.fixed_bytes(Role.INPUT, Role.OUTPUT),
        "arena_bytes": plan.activation_bytes(arena=True),
        "pool_bytes": plan.activation_bytes(arena=False),
        "live_bytes": live_bytes(plan),
    }
