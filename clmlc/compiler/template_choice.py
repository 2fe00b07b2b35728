"""Checks the options that disable and force kernel templates."""

from collections.abc import Iterable

from clmlc.backends.opencl.templates import ESSENTIAL_TEMPLATES, TEMPLATES, UNPACKING
from clmlc.compiler.options import Options
from clmlc.errors import OptionError, unknown
from clmlc.plan import Plan


def check_templates(options: Options) -> None:
    names = [template.name for template in TEMPLATES]
    optional = [name for name in (*names, UNPACKING) if name not in ESSENTIAL_TEMPLATES]
    for name in options.disabled_templates:
        if name in ESSENTIAL_TEMPLATES:
            raise OptionError(
                f"The template {name!r} has no substitute, so it cannot be disabled. "
                f"These can: {', '.join(optional)}."
            )
        if name not in optional:
            raise OptionError(unknown("template", name, optional))
    for name in options.forced_templates:
        if name not in names:
            raise OptionError(unknown("template", name, names))
        if name in options.disabled_templates or (name == "sparse" and options.sparse is False):
            raise OptionError(f"The template {name!r} is both forced and disabled. Leave one out.")
        if name in options.failed_templates:
            raise OptionError(
                f"The template {name!r} is forced, but it failed its check on the calibrated "
                "device. To run it all the same, leave out the calibration."
            )


def check_forced(plans: Iterable[Plan], options: Options) -> None:
    """A test that forces a template must not pass without it."""
    plans = list(plans)
    used = _templates_in(plans)
    for name in (name for name in options.forced_templates if name not in used):
        if name in _templates_in(plan.fallback for plan in plans if plan.fallback):
            raise OptionError(
                f"The template {name!r} is forced, but a library takes every layer that it fits. "
                "Leave -libs out of the target."
            )
        earlier = options.forced_templates[: options.forced_templates.index(name)]
        left = f" that {' and '.join(map(repr, earlier))} left" if earlier else ""
        raise OptionError(
            f"The template {name!r} is forced, but it fits no layer of the model{left}. The "
            f"kernels are: {', '.join(used) or 'none'}. docs/from-tvm.md says what each one fits."
        )


def _templates_in(plans: Iterable[Plan]) -> list[str]:
    names = {getattr(step, "template", "") for plan in plans for step in plan.steps}
    return sorted(names - {""})
