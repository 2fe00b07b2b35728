"""Runs a TFLite file in LiteRT."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from clmlc.compiler.inputs import Arrays
from clmlc.frontends.tflite.mediapipe import CUSTOM_OPS
from clmlc.frontends.tflite.model import Signature
from clmlc.frontends.tflite.reading import read_tflite
from clmlc.frontends.tflite.schema import schema
from clmlc.frontends.tflite.tensors import Tensors
from clmlc.plan.names import by_own_names


def open_in_litert(path: Path, entry: str | None = None) -> Callable[[Arrays], Arrays]:
    """Runs the signature `entry`, or the default one. Each run finds the state of the last."""
    model = read_tflite(path)
    signature = model.signature(entry)
    # Only XNNPACK, the default delegate, knows these.
    custom = (*CUSTOM_OPS, "odml.scaled_dot_product_attention")
    needs_delegate = any(op.op_type in custom for g in model.subgraphs for op in g.operators)
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    resolver = OpResolverType.AUTO if needs_delegate else plain
    content = _with_weights_inside(path)
    # Only a signature's runner reaches a subgraph other than the first.
    run = _invoke if signature.subgraph is model.subgraphs[0] else _run_signature
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    return lambda feeds: run(
        interpreter, signature, by_own_names(feeds, signature.aliases["input"])
    )


def has_hybrid_ops(path: str) -> bool:
    graphs = read_tflite(Path(path)).subgraphs
    return any(op.is_hybrid for graph in graphs for op in graph.operators)


def _run_signature(interpreter: Any, signature: Signature, feeds: Arrays) -> Arrays:
    named = interpreter.get_signature_runner(signature.key)(
        **{alias: feeds[t.name].astype(t.dtype) for alias, t in signature.inputs.items()}
    )
    return {tensor.name: named[alias] for alias, tensor in signature.outputs.items()}


def _invoke(interpreter: Any, signature: Signature, feeds: Arrays) -> Arrays:
    main = signature.subgraph
    arrays = [feeds[tensor.name] for tensor in main.inputs]
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array.astype(details["dtype"]))
    interpreter.invoke()
    results = (interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details())
    return dict(zip((tensor.name for tensor in main.outputs), results, strict=True))


def _with_weights_inside(path: Path) -> bytes:
    """The interpreter reads no external buffers."""
    content = path.read_bytes()
    root = schema.Model.GetRootAs(content, 0)
    if not root.ExternalBuffersLength():
        return content
    model, reader = schema.ModelT.InitFromObj(root), Tensors(root, content, path)
    places = {entry.id: len(model.buffers) + n for n, entry in enumerate(model.externalBuffers)}
    for number in places:
        model.buffers.append(schema.BufferT(np.frombuffer(reader.external_bytes(number), np.uint8)))
    for tensor in (t for graph in model.subgraphs for t in graph.tensors if t.externalBuffer):
        tensor.buffer, tensor.externalBuffer = places[tensor.externalBuffer], 0
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
