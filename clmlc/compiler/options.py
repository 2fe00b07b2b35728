"""What a compilation is asked for, as one checked record."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from attrs import converters, field, frozen

from clmlc.backends.opencl.templates import TEMPLATES
from clmlc.backends.opencl.tuning_records import TuningRecord
from clmlc.errors import OptionError, unknown
from clmlc.passes.precision import PRECISIONS
from clmlc.preprocess import Pipeline
from clmlc.preprocess.text import as_pipeline
from clmlc.target import Target

DEFAULT_TARGET = "opencl -device=adreno"
ESSENTIAL_TEMPLATES = ("generic", "suppression")
"""No other template computes what these do."""
NOTED_OPTIONS = (
    "opt_level",
    "keep_float32",
    "disabled_templates",
    "keep_small_regions",
    "sparse",
    "preprocess",
)
"""A plan's notes hold them, so that `verify` can compile it again."""
_OPT_LEVELS = (0, 1, 2, 3)


def as_flags(flag: str, values: Iterable[str]) -> str:
    """To paste into a shell."""
    return " ".join(f"{flag} {shlex.quote(value)}" for value in values)


def _names(given: Sequence[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"Give nodes and templates as a list of their names, not as {given!r}.")
    return names


@frozen
class Options:
    target: Target
    precision: str = "float32"
    opt_level: int = 3
    keep_float32: tuple[str, ...] = field(default=(), converter=_names)
    disabled_templates: tuple[str, ...] = field(default=(), converter=_names)
    records: Sequence[TuningRecord] | None = None
    keep_small_regions: bool = False
    sparse: bool | None = None
    preprocess: Pipeline | None = field(default=None, converter=converters.optional(as_pipeline))
    declared: Mapping[str, str] = field(factory=dict, eq=False)
    """The pipelines that the model's metadata asks for, by input."""

    def __attrs_post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise OptionError(unknown("precision", self.precision, PRECISIONS))
        if self.opt_level not in _OPT_LEVELS:
            raise OptionError(
                f"opt_level must be one of the numbers 0, 1, 2, 3, not {self.opt_level!r}."
            )
        for name in ("sparse", "keep_small_regions"):
            if getattr(self, name) not in (None, False, True):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        optional = [t.name for t in TEMPLATES if t.name not in ESSENTIAL_TEMPLATES]
        for name in self.disabled_templates:
            if name in ESSENTIAL_TEMPLATES:
                raise OptionError(
                    f"The template {name!r} has no substitute, so it cannot be disabled. "
                    f"These can: {', '.join(optional)}."
                )
            if name not in optional:
                raise OptionError(unknown("template", name, optional))
