"""Makes steps of the kernels that a schedule generates."""

from collections.abc import Hashable, Sequence

from clmlc.backends.assembly import LoweredGroup, Numbering, PendingStep
from clmlc.backends.cost.model import estimate
from clmlc.backends.cost.needs import Needs
from clmlc.backends.opencl.kernel import PendingLaunch
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.pricing import Schedule
from clmlc.backends.opencl.templates import Template
from clmlc.backends.overflow import may_have_overflowed
from clmlc.plan import KernelStep

_Variants = list[list[PendingLaunch]]
"""For each kernel of a template, its equivalent launches."""


def lower(kernels: Sequence[tuple[KernelSpec, Schedule | None]]) -> list[LoweredGroup]:
    """A group that needs no kernel has no schedule. Equal layers are generated once."""
    generated: dict[Hashable, tuple[KernelSpec, _Variants]] = {}
    lowered = []
    for spec, schedule in kernels:
        steps: tuple[PendingStep, ...] = ()
        if schedule is not None:
            template, config = schedule.template, schedule.config
            spec = template.place(spec, config)
            if (key := _all_that_decides(spec, schedule)) not in generated:
                generated[key] = spec, _generate(spec, schedule)
            first, variants = generated[key]
            own = dict(zip(first.tensors.values(), spec.tensors.values(), strict=True))
            steps = tuple(
                _pending_step(spec, template, [launch.on(own) for launch in launches], needs)
                for launches, needs in zip(variants, template.needs(spec, config), strict=True)
            )
        lowered.append(LoweredGroup(spec.group, spec.tensors, steps))
    return lowered


def _generate(spec: KernelSpec, schedule: Schedule) -> _Variants:
    template, config = schedule.template, schedule.config
    variants = [[kernel.finish()] for kernel in template.generate(spec, config)]
    if any(best.cooperative for (best,) in variants):
        # How large a work-group may be is known only on the device, and for each kernel.
        plain = template.generate(spec, template.without_cooperation(config))
        for choices, kernel in zip(variants, plain, strict=True):
            choices += [kernel.finish()] if choices[0].cooperative else []
    return variants


def _all_that_decides(spec: KernelSpec, schedule: Schedule) -> Hashable:
    """A kernel's source depends on nothing else. The `repr` of an op tells 0.0 from -0.0."""
    numbers = {node: number for number, node in enumerate((*spec.tensors, *spec.group.nodes))}
    ops = tuple(
        (
            node.op,
            repr(node.op),
            node.type,
            *((a.type, a.value.tobytes()) if a.is_literal else numbers[a] for a in node.args),
        )
        for node in spec.group.nodes
    )
    tensors = tuple(
        (numbers[node], node.type, node.is_constant, t.placement, t.span, may_have_overflowed(t))
        for node, t in spec.tensors.items()
    )
    packed = tuple((numbers[node], own.form) for node, own in spec.packed_weights.items())
    return ops, tensors, packed, spec.may_overflow, schedule.template, *schedule.config.items()


def _pending_step(
    spec: KernelSpec, template: Template, variants: Sequence[PendingLaunch], needs: Needs
) -> PendingStep:
    reads = tuple(dict.fromkeys(tensor.owner for variant in variants for tensor in variant.reads))
    writes = tuple(tensor.owner for tensor in variants[0].writes)
    milliseconds, bound = estimate(needs, spec.target)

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
            estimated_ms=float(f"{milliseconds:.3g}"),
            bound=bound,
        )

    return PendingStep(reads, writes, finish)
