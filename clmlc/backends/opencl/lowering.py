"""Chooses a template for a group, and makes steps of the kernels that it generates."""

from collections.abc import Collection, Sequence

from attrs import evolve, frozen

from clmlc.backends.assembly import LoweredGroup, Numbering, PendingStep
from clmlc.backends.opencl.kernel import PendingLaunch
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import TEMPLATES, Config, Template
from clmlc.plan import KernelStep


@frozen
class Schedule:
    template: Template
    config: Config


def candidates(spec: KernelSpec, disabled: Collection[str] = ()) -> list[Template]:
    accepting = [t for t in TEMPLATES if t.name not in disabled and t.accepts(spec)]
    # `sparse=True` holds even against a tuning record.
    return [t for t in accepting if spec.sparse and t.name == "sparse"] or accepting


def default_schedule(spec: KernelSpec, disabled: Collection[str] = ()) -> Schedule:
    template = next(t for t in candidates(spec, disabled) if t.is_preferred(spec))
    return Schedule(template, template.default(spec))


def lower(spec: KernelSpec, schedule: Schedule) -> LoweredGroup:
    spec = evolve(spec, tensors=dict(spec.tensors), memo={})
    if not spec.needs_kernel:
        return LoweredGroup(spec.group, spec.tensors, ())
    template, config = schedule.template, schedule.config
    variants = [[kernel.finish()] for kernel in template.generate(spec, config)]
    if any(best.cooperative for (best,) in variants):
        # How large a work-group may be is known only on the device, and for each kernel.
        plain = template.generate(spec, template.without_cooperation(config))
        for choices, kernel in zip(variants, plain, strict=True):
            choices += [kernel.finish()] if choices[0].cooperative else []
    return LoweredGroup(
        spec.group, spec.tensors, tuple(_pending_step(spec, template, v) for v in variants)
    )


def _pending_step(
    spec: KernelSpec, template: Template, variants: Sequence[PendingLaunch]
) -> PendingStep:
    reads = tuple(dict.fromkeys(tensor for variant in variants for tensor in variant.reads))
    writes = variants[0].writes

    def finish(numbers: Numbering) -> KernelStep:
        return KernelStep(
            variants[0].label,
            "opencl",
            spec.group.origins,
            spec.group.op_names,
            tuple(numbers.tensors[tensor] for tensor in reads),
            tuple(numbers.tensors[tensor] for tensor in writes),
            template.name,
            tuple(variant.launch(numbers) for variant in variants),
        )

    return PendingStep(reads, writes, finish)
