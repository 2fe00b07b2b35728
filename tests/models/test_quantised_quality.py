"""The goals of `weights=`, on whole models."""

import pytest

from clmlc.demo import zoo
from tests.support.sweeps import HEAVY
from tests.support.targets import BUFFERS

pytestmark = HEAVY


@pytest.fixture
def quality():
    return pytest.importorskip("benchmarks.quantisation_quality")


@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.02), ("int4", 0.1)])
def test_resnet18_keeps_its_class(quality, weights, limit):
    right, found, error = quality.resnet18_on_the_photo(weights, target=BUFFERS)
    assert right == found == 285 and error < limit


@pytest.mark.parametrize(("weights", "least"), [("int8", 0.999), ("int4", 0.8)])
def test_minilm_keeps_its_embeddings(quality, weights, least):
    assert min(quality.minilm_cosines(weights, target=BUFFERS)) >= least


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(("name", "is_trained"), [("mobilenet_v2", False), ("resnet18", True)])
def test_weights_shrink_in_the_file_and_on_the_device(quality, name, is_trained, weights):
    model = zoo.build_model(name, zoo.pretrained_weights(name) if is_trained else None)
    in_file, on_device, _ = quality.size_ratios(model, weights)
    assert max(in_file, on_device) <= quality.MOST_BYTES[weights]
