"""The goals of `weights=`, on trained models and on the benchmark's networks."""

import pytest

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


@pytest.mark.parametrize(("weights", "least"), [("int8", 0.999), ("int4", 0.9)])
def test_minilm_keeps_its_embeddings(quality, weights, least):
    assert min(quality.minilm_cosines(weights, target=BUFFERS)) >= least


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet18", "minilm"])
def test_weights_shrink_in_the_file_and_on_the_device(quality, name, weights):
    pytest.importorskip("torchvision")
    from benchmarks.networks import model_file

    in_file, on_device, _ = quality.size_ratios(model_file(name), weights)
    assert max(in_file, on_device) <= quality.MOST_BYTES[weights]
