"""`clmlc.inspect`: what the compiler made of a model."""

import re
from pathlib import Path
from typing import Any

from clmlc.backends.stages import Stages
from clmlc.compiler.pipeline import build_plan
from clmlc.compiler.precompiled import as_module, is_compiled
from clmlc.compiler.preparation import prepare
from clmlc.debug.inspection.page import render_page
from clmlc.debug.inspection.terminal import summary
from clmlc.errors import Error, OptionError, unknown
from clmlc.files import PathLike, as_path
from clmlc.output_files import FileKind, protect, write_text
from clmlc.plan import KernelStep, Plan, Role, Step, Tensor
from clmlc.plan.clml import ClmlStep
from clmlc.plan.memory import live_bytes
from clmlc.runtime.module import internals
from clmlc.text import escape_controls


class Inspection:
    """`steps`, `tensors`, `memory` and `not_offloaded` are plain data. `str` gives a summary."""

    def __init__(self, plan: Plan, stages: Stages, title: str) -> None:
        self.plan, self._title = plan, title
        self._printers = dict(stages.ir)
        self._printers["final"] = lambda: str(plan.notes.get("ir", ""))
        self.passes = tuple(self._printers)
        self.steps = [_step(step) for step in plan.steps]
        self.tensors = [_tensor(tensor) for tensor in plan.tensors]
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
            "target": self.plan.target,
            "precision": self.plan.precision,
            "passes": list(self.passes),
            "steps": self.steps,
            "tensors": self.tensors,
            "not_offloaded": self.not_offloaded,
            "memory": self.memory,
        }

    def save_kernels(self, folder: PathLike) -> list[Path]:
        """Writes `STEP.cl` for each OpenCL step, and `STEP.1.cl` for its plain variant."""
        try:
            as_path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot make {folder}: {error.strerror}. Name a folder.") from error
        sources = {}
        for step in self.plan.steps:
            for number, launch in enumerate(step.launches if isinstance(step, KernelStep) else ()):
                stem = re.sub(r"[^\w-]", "_", step.name, flags=re.ASCII)[-200:]
                path = Path(folder, f"{stem}.{number}.cl" if number else f"{stem}.cl")
                protect(path, FileKind.KERNEL)
                sources[path] = launch.source
        for path, source in sources.items():
            write_text(path, FileKind.KERNEL, source)
        return list(sources)

    def save_html(self, path: PathLike) -> None:
        """Writes one page that needs no network and runs no script."""
        write_text(path, FileKind.PAGE, render_page(self._title, self.plan, self.memory))

    def __str__(self) -> str:
        return summary(self.plan, self.memory)


def inspect(model: object, **options: Any) -> Inspection:
    """`model` is a `Module`, a saved one, or a model to compile with `options`."""
    title = Path(model).name if isinstance(model, str | Path) else "Model"
    stages = Stages()
    if is_compiled(model):
        module = as_module(model, options)
        found = Inspection(internals(module).plan, stages, title)
        if internals(module).loaded:
            found.memory["loaded_bytes"] = module.peak_memory
        return found
    plan = build_plan(*prepare(model, **options), stages)
    return Inspection(plan, stages, title)


def _step(step: Step) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": step.name, "backend": step.backend}
    facts |= {key: list(getattr(step, key)) for key in ("ops", "nodes", "reads", "writes")}
    if isinstance(step, KernelStep):
        facts |= {"template": step.template, "kernel": step.kernel}
        facts |= {"global_size": list(step.global_size), "local_size": list(step.local_size)}
    elif isinstance(step, ClmlStep):
        facts["calls"] = step.listing["calls"]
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
    def total(*roles: Role) -> int:
        return sum(tensor.nbytes for tensor in plan.tensors if tensor.role in roles)

    in_regions = sum(len(step.program) for step in plan.steps if isinstance(step, ClmlStep))
    return {
        "weight_bytes": total(Role.CONSTANT) + in_regions,
        "input_output_bytes": total(Role.INPUT, Role.OUTPUT),
        "arena_bytes": plan.activation_bytes(arena=True),
        "pool_bytes": plan.activation_bytes(arena=False),
        "live_bytes": live_bytes(plan),
    }
