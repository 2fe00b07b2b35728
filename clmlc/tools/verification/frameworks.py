"""Runs a model in the framework that it comes from."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clmlc.compiler.inputs import Arrays
from clmlc.frontends.formats import format_of
from clmlc.tools.opening import printable

Run = Callable[[Arrays], Arrays]


class NoReferenceError(Exception):
    """The model's framework gave no outputs. The message says how to mend that."""


def open_framework(model: Any, names: Iterable[str], example_inputs: object) -> tuple[str, Run]:
    """The framework that `model` comes from, and what computes the outputs `names` in it."""
    name, package, start = _framework_of(model)
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise NoReferenceError(
            f"{name} cannot be imported ({_first_line(error)}). "
            f"Run `pip install {package.replace('_', '-')}`."
        ) from error
    started = functools.cache(lambda: start(model, example_inputs))

    def run(feeds: Arrays) -> Arrays:
        try:
            outputs = started()(feeds)
            return {key: np.asarray(outputs[key]) for key in names}
        except Exception as error:  # Each framework has exceptions of its own.
            raise NoReferenceError(
                f"{name} rejects the model or its inputs ({_first_line(error)}). Give inputs that "
                f"it takes (--input), or upgrade {name}, or export the model in a form that it "
                "runs."
            ) from error

    return name, run


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:400])


def onnx_intermediates(model: Any, names: Sequence[str], feeds: Arrays) -> Arrays:
    """Those of the tensors `names` that the main graph computes."""
    import onnx

    proto = onnx.ModelProto()
    proto.CopyFrom(model if isinstance(model, onnx.ModelProto) else onnx.load(model, "protobuf"))
    made = {name for node in proto.graph.node for name in node.output}
    made -= {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in made.intersection(names))
    return _onnxruntime(proto, None)(feeds)


def _framework_of(model: Any) -> tuple[str, str, Callable[[Any, Any], Run]]:
    is_onnx = type(model).__name__ == "ModelProto"
    if isinstance(model, str | os.PathLike):
        if (kind := format_of(Path(model))) == "tflite":
            return "LiteRT", "ai_edge_litert", _litert
        is_onnx = kind == "onnx"
    return ("onnxruntime",) * 2 + (_onnxruntime,) if is_onnx else ("PyTorch", "torch", _pytorch)


def _onnxruntime(model: Any, example_inputs: object) -> Run:
    runtime = importlib.import_module("onnxruntime")
    settings = runtime.SessionOptions()
    settings.log_severity_level = 4
    # Its optimiser changes what a quantised model computes.
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(
        _onnx_content(model), settings, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, dict(feeds)), strict=True))


def _onnx_content(model: Any) -> str | bytes:
    """A file stays a path where it can: only so can it hold more than 2 GB."""
    import onnx

    from clmlc.tools.verification.signedness import has_integer_products, with_like_signs

    if isinstance(model, str | os.PathLike):
        if not has_integer_products(onnx.load(model, "protobuf", load_external_data=False).graph):
            return os.fspath(model)
        model = onnx.load(model, "protobuf")
    return bytes(with_like_signs(model).SerializeToString())


def _litert(model: Any, example_inputs: object) -> Run:
    from clmlc.tools.verification.litert import open_in_litert

    return open_in_litert(Path(model))


def _pytorch(model: Any, example_inputs: object) -> Run:
    import torch

    from clmlc.frontends.pytorch import programs

    program = programs.load(Path(model)) if isinstance(model, str | os.PathLike) else model
    if isinstance(program, torch.nn.Module):
        program = programs.export(program, example_inputs)
    return functools.partial(_run_program, program)


def _run_program(program: Any, feeds: Arrays) -> Arrays:
    import torch
    from torch.utils import _pytree as pytree

    from clmlc.frontends.pytorch import programs

    leaves = [
        torch.tensor(feeds[name], dtype=traced.dtype) if name in feeds else traced
        for name, traced in programs.user_inputs(program).items()
    ]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    with torch.no_grad():
        results = pytree.tree_leaves(program.module()(*args, **kwargs))
    return {
        name: _readable(result) if isinstance(result, torch.Tensor) else result
        for name, result in zip(programs.output_names(program), results, strict=True)
    }


def _readable(tensor: Any) -> Any:
    """NumPy has no bfloat16, nor the lazy sign of a conjugate's imaginary part."""
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy(force=True)
