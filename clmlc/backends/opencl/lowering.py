"""Chooses a template for a group, and makes steps of the kernels that it generates."""

from collections.abc import Collection, Sequence

from attrs import evolve, frozen

from clmlc.backends.assembly import Draft, Lowered, Numbers
from clmlc.backends.opencl.kernel import Generated
from clmlc.backends.opencl.spec import Site
from clmlc.backends.opencl.templates import TEMPLATES, Config, Template
from clmlc.plan import KernelStep


@frozen
class Schedule:
    template: Template
    config: Config


def candidates(site: Site, disabled: Collection[str] = ()) -> list[Template]:
    accepting = [t for t in TEMPLATES if t.name not in disabled and t.accepts(site)]
    # `sparse=True` holds even against a tuning record.
    return [t for t in accepting if site.sparse and t.name == "sparse"] or accepting


def default_schedule(site: Site, disabled: Collection[str] = ()) -> Schedule:
    template = next(t for t in candidates(site, disabled) if t.is_preferred(site))
    return Schedule(template, template.default(site))


def lower(site: Site, schedule: Schedule) -> Lowered:
    site = evolve(site, stored=dict(site.stored), memo={})
    if not site.needs_kernel:
        return Lowered(site.group, site.stored, ())
    template, config = schedule.template, schedule.config
    variants = [[kernel.finish()] for kernel in template.generate(site, config)]
    if any(best.cooperative for (best,) in variants):
        # How large a work-group may be is known only on the device, and for each kernel.
        plain = template.generate(site, template.without_cooperation(config))
        for choices, kernel in zip(variants, plain, strict=True):
            choices += [kernel.finish()] if choices[0].cooperative else []
    return Lowered(site.group, site.stored, tuple(_draft(site, template, v) for v in variants))


def _draft(site: Site, template: Template, variants: Sequence[Generated]) -> Draft:
    reads = tuple(dict.fromkeys(stored for variant in variants for stored in variant.reads))
    writes = variants[0].writes

    def finish(numbers: Numbers) -> KernelStep:
        return KernelStep(
            variants[0].label,
            "opencl",
            site.group.origins,
            site.group.op_names,
            tuple(numbers.tensors[stored] for stored in reads),
            tuple(numbers.tensors[stored] for stored in writes),
            template.name,
            tuple(variant.launch(numbers) for variant in variants),
        )

    return Draft(reads, writes, finish)
