"""Quantises a float TFLite file, in the ways that its converters do."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper import CalibrationWrapper
from ai_edge_litert.interpreter import Interpreter

from tests.support.tflite_builder import Model, codes_between

_OPS = schema.BuiltinOperator
_OUTPUT_AXES = {_OPS.CONV_2D: 0, _OPS.DEPTHWISE_CONV_2D: 3, _OPS.FULLY_CONNECTED: 0}


def _opened(path):
    """With float32 in the place of any float16 weights."""
    m = Model(path)
    m.file = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    m.graph = graph = m.file.subgraphs[0]
    widening = [op for op in graph.operators if _code(m, op) == _OPS.DEQUANTIZE]
    for op in widening:
        halves = m.file.buffers[graph.tensors[op.inputs[0]].buffer].data.view(np.float16)
        graph.tensors[op.outputs[0]].buffer = len(m.file.buffers)
        m.file.buffers.append(schema.BufferT(halves.astype(np.float32).view(np.uint8)))
    graph.operators = [op for op in graph.operators if op not in widening]
    for op in widening:
        m.file.operatorCodes[op.opcodeIndex] = schema.OperatorCodeT()
    return m


def _code(m, op):
    code = m.file.operatorCodes[op.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def full_integer(path, image):
    """LiteRT's own int8 version, calibrated on one image. Its input stays float."""
    m = _opened(path)
    # The calibrator needs every shape, which LiteRT can infer.
    interpreter = Interpreter(model_content=m.content())
    interpreter.allocate_tensors()
    for details in interpreter.get_tensor_details():
        if details["index"] < len(m.graph.tensors):
            m.graph.tensors[details["index"]].shape = details["shape"]
    # The calibrator does not keep it alive.
    content = m.content()
    calibrator = CalibrationWrapper(content, [], [])
    calibrator.Prepare()
    calibrator.FeedTensor([image])
    calibrator.Calibrate()
    real, byte, word = (np.dtype(name).num for name in ("float32", "int8", "int32"))
    return calibrator.QuantizeModel(real, byte, False, byte, word, False, False)


def dynamic_range(path, dtype="int8", is_explicit=False):
    """Weights have a scale for each output. If `is_explicit`, they lie behind a DEQUANTIZE."""
    m = _opened(path)
    layers, m.graph.operators = m.graph.operators, []
    for op in layers:
        if (axis := _OUTPUT_AXES.get(_code(m, op))) is not None:
            tensor = m.graph.tensors[op.inputs[1]]
            buffer = m.file.buffers[tensor.buffer]
            real, buffer.data = buffer.data.view(np.float32).reshape(tensor.shape), None
            others = tuple(a for a in range(real.ndim) if a != axis)
            scales = (np.abs(real).max(others, keepdims=True) + 1e-9) / codes_between(dtype)[1]
            weight = m.const(np.rint(real / scales), dtype, grid=(scales, 0, axis))
            weight = m.DEQUANTIZE(weight, shape=real.shape) if is_explicit else weight
            op.inputs = [op.inputs[0], weight, *op.inputs[2:]]
        m.graph.operators.append(op)
    return m.content()
