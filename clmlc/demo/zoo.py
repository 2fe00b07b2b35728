"""ResNets and MobileNetV2 as ONNX models, written without PyTorch.

The graphs and the names of the weights are torchvision's. Without a checkpoint the weights are
seeded, and each batch norm is calibrated, so that the signal neither dies nor explodes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from attrs import frozen
from onnx import helper, numpy_helper

from clmlc.errors import OptionError, unknown
from clmlc.frontends import import_model
from clmlc.graph import Array
from clmlc.ir import interpret

HUB_REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_CLASSES = 1000
_CALIBRATION_SHAPE = (2, 3, 128, 128)


def pretrained_weights(name: str) -> dict[str, Array]:
    """Downloads a checkpoint from Hugging Face, or takes it from that cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(HUB_REPOSITORIES[name], "model.safetensors"))


def build_model(
    name: str, weights: Mapping[str, Array] | None = None, batch: int = 1, side: int = 224
) -> onnx.ModelProto:
    """The input is `input`, NCHW, and the output is `logits`."""
    if name not in _ARCHITECTURES:
        raise OptionError(unknown("model", name, _ARCHITECTURES))
    writer = _Writer(weights)
    logits = _ARCHITECTURES[name](writer)
    writer.nodes[-1].output[0] = "logits"
    inputs = {"input": (batch, 3, side, side)}
    return _model(writer.nodes, inputs, {"logits": (batch, logits.channels)}, writer.initializers)


@frozen
class _Value:
    name: str
    channels: int
    sample: Array | None
    """Its value on the calibration input."""


def _model(
    nodes: list[onnx.NodeProto],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    initializers: list[onnx.TensorProto],
) -> onnx.ModelProto:
    def describe(shapes: Mapping[str, Any]) -> list[onnx.ValueInfoProto]:
        float32 = onnx.TensorProto.FLOAT
        return [helper.make_tensor_value_info(n, float32, shape) for n, shape in shapes.items()]

    graph = helper.make_graph(nodes, "model", describe(inputs), describe(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class _Writer:
    def __init__(self, weights: Mapping[str, Array] | None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._weights = weights
        self._random = np.random.default_rng(0)
        self.input = _Value("input", 3, None if weights else self._normal(_CALIBRATION_SHAPE))

    def op(
        self,
        op_type: str,
        name: str,
        *operands: _Value,
        parameters: Mapping[str, Array] | None = None,
        channels: int = 0,
        **attributes: Any,
    ) -> _Value:
        """`parameters` are the seeded values; a checkpoint replaces them."""
        own = {f"{name}.{key}": value for key, value in (parameters or {}).items()}
        given = self._weights or {}
        tensors = [numpy_helper.from_array(given.get(key, own[key]), key) for key in own]
        inputs = [*(operand.name for operand in operands), *own]
        node = helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes)
        self.nodes.append(node)
        self.initializers += tensors
        samples = {x.name: x.sample for x in operands if x.sample is not None}
        sample = None
        if samples:
            shapes = {key: value.shape for key, value in samples.items()}
            layer = import_model(_model([node], shapes, {node.output[0]: None}, tensors))
            (sample,) = interpret(layer, samples).values()
        return _Value(node.output[0], channels or operands[0].channels, sample)

    def conv_norm(
        self,
        names: tuple[str, str],
        x: _Value,
        channels: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        gain: float = 1,
    ) -> _Value:
        weight = self._weight((channels, x.channels // groups, size, size))
        x = self.op(
            "Conv", names[0], x, parameters={"weight": weight}, channels=channels,
            strides=[stride] * 2, pads=[size // 2] * 4, group=groups, kernel_shape=[size] * 2,
        )  # fmt: skip
        sample = np.ones((1, channels, 1, 1), np.float32) if x.sample is None else x.sample
        statistics = {
            "weight": gain * (1 + 0.1 * self._normal(channels)),
            # A positive shift keeps most units alive, as training does.
            "bias": gain * (0.5 + 0.2 * self._normal(channels)),
            "running_mean": sample.mean((0, 2, 3)),
            "running_var": sample.var((0, 2, 3)) + 0.1 * np.mean(sample**2),
        }
        return self.op("BatchNormalization", names[1], x, parameters=statistics)

    def relu6(self, name: str, x: _Value) -> _Value:
        bounds = {"min": np.zeros((), np.float32), "max": np.full((), 6, np.float32)}
        return self.op("Clip", name, x, parameters=bounds)

    def classifier(self, name: str, x: _Value) -> _Value:
        x = self.op("Flatten", "flatten", self.op("GlobalAveragePool", "avgpool", x))
        weight = self._weight((_CLASSES, x.channels))
        # Without the common part of the features, the logits depend on the input.
        common = 0 if x.sample is None else weight @ x.sample.mean(0)
        parameters = {"weight": weight, "bias": 0.1 * self._normal(_CLASSES) - 0.8 * common}
        return self.op("Gemm", name, x, parameters=parameters, channels=_CLASSES, transB=1)

    def _weight(self, shape: tuple[int, ...]) -> Array:
        if self._weights:
            return np.empty(0, np.float32)
        return self._normal(shape) / np.float32(np.sqrt(np.prod(shape[1:])))

    def _normal(self, shape: int | tuple[int, ...]) -> Array:
        return self._random.standard_normal(shape, np.float32)


def _resnet(writer: _Writer, depths: tuple[int, ...], bottleneck: bool) -> _Value:
    x = writer.op("Relu", "relu", writer.conv_norm(("conv1", "bn1"), writer.input, 64, 7, 2))
    x = writer.op("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, width = f"layer{stage + 1}.{block}", 64 << stage
            stride = 2 if stage and not block else 1
            layers = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (width * 4, 1, 1)]
            y = x
            for n, layer in enumerate(layers, 1):
                names, last = (f"{name}.conv{n}", f"{name}.bn{n}"), n == len(layers)
                y = writer.conv_norm(names, y, *layer, gain=0.3 if last else 1)
                y = y if last else writer.op("Relu", f"{name}.relu{n}", y)
            if stride > 1 or x.channels != y.channels:
                names = (f"{name}.downsample.0", f"{name}.downsample.1")
                x = writer.conv_norm(names, x, y.channels, 1, stride)
            x = writer.op("Relu", f"{name}.relu", writer.op("Add", f"{name}.add", y, x))
    return writer.classifier("fc", x)


def _mobilenet_v2(writer: _Writer) -> _Value:
    def activated(name: str, x: _Value, *layer: int) -> _Value:
        return writer.relu6(f"{name}.2", writer.conv_norm((f"{name}.0", f"{name}.1"), x, *layer))

    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    blocks = [(c, stride if n == 0 else 1) for c, count, stride in stages for n in range(count)]
    x = activated("features.0", writer.input, 32, 3, 2)
    for number, (channels, stride) in enumerate(blocks, 1):
        name, expands = f"features.{number}.conv", number > 1
        y = activated(f"{name}.0", x, x.channels * 6, 1) if expands else x
        y = activated(f"{name}.{expands:d}", y, y.channels, 3, stride, y.channels)
        residual = stride == 1 and x.channels == channels
        names = (f"{name}.{expands + 1}", f"{name}.{expands + 2}")
        y = writer.conv_norm(names, y, channels, 1, gain=0.3 if residual else 1)
        x = writer.op("Add", f"features.{number}.add", x, y) if residual else y
    return writer.classifier("classifier.1", activated("features.18", x, 1280, 1))


_ARCHITECTURES: dict[str, Callable[[_Writer], _Value]] = {
    "resnet18": lambda writer: _resnet(writer, (2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda writer: _resnet(writer, (3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": _mobilenet_v2,
}
