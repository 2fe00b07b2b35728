"""clmlc compiles neural networks for Qualcomm Adreno GPUs.

The names here are public, and so are those of `clmlc.byoc`, `clmlc.ir`, `clmlc.llm`,
`clmlc.onnx_backend`, `clmlc.preprocess` and `clmlc.testing`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from clmlc.errors import (
    ArtifactError,
    ClmlcWarning,
    DeviceError,
    Error,
    InputError,
    ModelError,
    OptionError,
    RunError,
    StateError,
    UnreachableError,
)
from clmlc.version import VERSION

if TYPE_CHECKING:
    from clmlc import byoc, ir, llm, onnx_backend, preprocess, testing
    from clmlc.calibration.calibrate import calibrate
    from clmlc.compiler.compile import compile, partition_for_clml
    from clmlc.debug.doctor import doctor
    from clmlc.debug.inspection import inspect
    from clmlc.debug.profiling import profile
    from clmlc.debug.verification import verify
    from clmlc.runtime.local.workspace import workspace
    from clmlc.runtime.module import Module, load
    from clmlc.tuning.tuner import tune

__version__ = VERSION
__all__ = [
    "ArtifactError",
    "ClmlcWarning",
    "DeviceError",
    "Error",
    "InputError",
    "ModelError",
    "Module",
    "OptionError",
    "RunError",
    "StateError",
    "UnreachableError",
    "byoc",
    "calibrate",
    "compile",
    "doctor",
    "inspect",
    "ir",
    "llm",
    "load",
    "onnx_backend",
    "partition_for_clml",
    "preprocess",
    "profile",
    "testing",
    "tune",
    "verify",
    "workspace",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "Module": "clmlc.runtime.module",
    "calibrate": "clmlc.calibration.calibrate",
    "compile": "clmlc.compiler.compile",
    "doctor": "clmlc.debug.doctor",
    "inspect": "clmlc.debug.inspection",
    "load": "clmlc.runtime.module",
    "partition_for_clml": "clmlc.compiler.compile",
    "profile": "clmlc.debug.profiling",
    "tune": "clmlc.tuning.tuner",
    "verify": "clmlc.debug.verification",
    "workspace": "clmlc.runtime.local.workspace",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"clmlc.{name}")
    raise AttributeError(f"module 'clmlc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
