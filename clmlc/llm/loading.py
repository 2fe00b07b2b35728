"""`load`."""

from typing import TYPE_CHECKING, Any

from clmlc.compiler.options import check_names
from clmlc.compiler.precompiled import as_module, is_compiled
from clmlc.files import PathLike
from clmlc.frontends.language.sources import located, require_extra
from clmlc.llm.module_cache import compiled_once
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.module import Module, artifact_of, internals

if TYPE_CHECKING:
    from clmlc.llm.model import Model


def load(
    source: PathLike | Module,
    context: int | None = None,
    *,
    target: str | None = None,
    precision: str | None = None,
    weights: str | None = None,
    device: DeviceRequest = None,
    **options: Any,
) -> "Model":
    """Opens a language model. What it has to compile, it keeps in the cache for the next time.

    Args:
        source: a name on Hugging Face, a folder, a `.gguf` file, a `.clmlc` file or a module.
        context: the most tokens that it holds; by default 2048, or its longest.
        target: as for `clmlc.compile`, and so are the other options. On a CPU, give `opencl`.
    """
    require_extra()
    from clmlc.llm.model import Model

    check_names(options)
    options |= {"context": context, "target": target, "precision": precision, "weights": weights}
    given = {
        name: value for name, value in {**options, "device": device}.items() if value is not None
    }
    if not is_compiled(source):
        return Model(compiled_once(located(source), given))
    module = as_module(source, given)
    # With state of its own, which the given module's runs cannot change.
    return Model(Module(artifact_of(module), internals(module).device_request))
