"""Builds models with onnxruntime's own ops."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs


class FusedModel(Model):
    def own(self, op_type, *inputs, **attributes):
        """An op of onnxruntime's. None leaves an input out."""
        names = (name or "" for name in inputs)
        return getattr(self, op_type)(*names, domain="com.microsoft", **attributes)

    def numbers(self, value, dtype=np.int32):
        return self.input(value=np.asarray(value, dtype))

    def proto(self, *outputs):
        model = super().proto(*outputs)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    def halve(self):
        """Makes all the inputs and weights so far float16."""

        def half(x):
            return x.astype(np.float16) if x.dtype == np.float32 else x

        self.feeds = {name: half(x) for name, x in self.feeds.items()}
        for tensor in self.initializers:
            tensor.CopyFrom(
                numpy_helper.from_array(half(numpy_helper.to_array(tensor)), tensor.name)
            )

    def check_import(self, *outputs, tolerance=TIGHT["float32"]):
        """Like `check`, without the time that it takes to build kernels."""
        model = self.proto(*outputs)
        expected = onnxruntime_outputs(model, self.feeds)
        assert_same(ir.interpret(import_model(model), self.feeds), expected, tolerance)

    def check_like(self, outputs, spelt, tolerance=TIGHT["float32"]):
        """For an op with no CPU kernel: onnxruntime runs the other nodes, which give `spelt`."""
        reference = self.proto(*spelt)
        for node in [node for node in reference.graph.node if outputs[0] in node.output]:
            reference.graph.node.remove(node)
        expected = dict(
            zip(outputs, onnxruntime_outputs(reference, self.feeds).values(), strict=True)
        )
        assert_same(clmlc.compile(self.proto(*outputs)).run(self.feeds), expected, tolerance)

    def check_failures(self, output, name, bad_values, message):
        """Each of these values of an input fails a run, as in onnxruntime. Its own does not."""
        model, module = self.proto(output), self.check(output)
        for value in bad_values:
            feeds = {**self.feeds, name: np.asarray(value, self.feeds[name].dtype)}
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                onnxruntime_outputs(model, feeds)
            with pytest.raises(clmlc.RunError, match=message):
                module.run(feeds)

    def check_refusal(self, output, message):
        with pytest.raises(clmlc.ModelError, match=message):
            import_model(self.proto(output))


def with_and_without_kernels(names, cases, ids=None):
    """Gives a test `check`, which runs the interpreter; and in the slow suite, kernels too."""
    checks = [
        pytest.param(FusedModel.check_import, id="interpreted"),
        pytest.param(FusedModel.check, id="compiled", marks=pytest.mark.slow),
    ]

    def decorate(test):
        with_cases = pytest.mark.parametrize(names, cases, ids=ids)(test)
        return pytest.mark.parametrize("check", checks)(with_cases)

    return decorate
