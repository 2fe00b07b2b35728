"""The container, and the GGUF files that are refused."""

import subprocess

import gguf
import numpy as np
import pytest

from clmlc import ModelError
from clmlc.frontends.language.gguf_file import read_gguf
from clmlc.frontends.language.sources import read
from tests.support.language_files import CONFIGS, write_gguf

LLAMA = CONFIGS["smollm2"]


def test_the_header_is_read_as_the_gguf_package_reads_it(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(128)
    for kind in gguf.GGUFValueType:
        value = {"STRING": "h\u00e9\n", "ARRAY": ["a", "", "\U0001f600"], "BOOL": True}.get(
            kind.name, 7
        )
        writer.add_key_value(kind.name, -value if kind.name.startswith("INT") else value, kind)
    writer.add_array("scores", [0.5, -2.25])
    arrays = {"odd": np.float32([1, 2, 3]), "matrix": np.arange(15, dtype="float16").reshape(3, 5)}
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    metadata, tensors = read_gguf(path)
    fields = gguf.GGUFReader(path).fields
    assert metadata == {k: f.contents() for k, f in fields.items() if not k.startswith("GGUF.")}
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].load().value, array)


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("smollm2", {"general.architecture": "phi3"}, "architecture = 'phi3'.*'llama' or"),
        ("smollm2", {"general.type": "adapter"}, "general.type = 'adapter'"),
        ("smollm2", {"llama.rope.scaling.type": "yarn"}, "llama.rope.scaling.type = 'yarn'"),
        ("smollm2", {"llama.rope.dimension_count": 4}, "dimension_count = 4"),
        ("smollm2", {"llama.attention.value_length": 4}, "value_length = 4"),
        ("smollm2", {"llama.expert_count": 8}, "expert_count = 8"),
        ("smollm2", {"llama.attention.causal": False}, "causal = False"),
        ("smollm2", {"llama.logit_scale": 2.0}, "logit_scale = 2"),
        ("smollm2", {"llama.attention.head_count_kv": [2, 3]}, r"head_count_kv = \[2, 3\]"),
        ("smollm2", {"llama.block_count": None}, "has no llama.block_count"),
        ("smollm2", {"llama.embedding_length": 48}, r"token_embd.*\(101, 36\).*\(101, 48\)"),
        ("smollm2", {"tokenizer.ggml.tokens": ["a", "b"]}, r"token_embd.*\(2, 36\)"),
        ("gemma3", {"gemma3.final_logit_softcapping": 30.0}, "final_logit_softcapping = 30"),
        ("gemma3", {"gemma3.attention.sliding_window_pattern": [True]}, "each of the 3 layers"),
        ("qwen3", {"qwen3.pooling_type": 3}, "pooling_type = 3"),
        ("qwen2", {"qwen2.attention.sliding_window": 9}, "sliding_window = 9.*which layers"),
    ],
)
def test_metadata_is_refused_by_name(name, metadata, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(write_gguf(tmp_path / "m.gguf", CONFIGS[name], metadata))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor 'blk.1.ffn_up.weight'"),
        ({"token_embd.weight": None}, "lacks the tensor 'token_embd.weight'"),
        ({"output.bias": np.ones(101, "f4")}, "has the tensor 'output.bias'"),
        ({"blk.1.attn_q.bias": np.ones(36, "f4")}, "has the tensor 'blk.1.attn_q.bias'"),
        ({"output_norm.weight": np.ones(35, "f4")}, r"output_norm.weight.*\(35,\)"),
        ({"rope_freqs.weight": np.zeros(3, "f4")}, "rope_freqs.weight must be positive"),
        ({"output_norm.weight": np.ones(36, "i4")}, "output_norm.weight.*I32"),
    ],
)
def test_a_tensor_is_refused_by_name(tensors, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(write_gguf(tmp_path / "m.gguf", LLAMA, tensors=tensors))


def test_the_keys_of_an_image_encoder_are_passed_over(tmp_path):
    """Google's files of Gemma 3 have them, though the encoder is in a file of its own."""
    keys = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.attention.head_count": 16}
    assert read(write_gguf(tmp_path / "m.gguf", CONFIGS["gemma3"], keys)).decoder.heads == 6


def test_layers_that_a_list_makes_windowed(tmp_path):
    pattern = {"gemma3.attention.sliding_window_pattern": [False, True, True]}
    layers = read(write_gguf(tmp_path / "m.gguf", CONFIGS["gemma3"], pattern)).decoder.layers
    assert [layer.window for layer in layers] == [None, 19, 19]


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    whole = write_gguf(path := tmp_path / "m.gguf", LLAMA).read_bytes()
    for length in (*range(4, 2000, 13), len(whole) // 2, len(whole) - 32):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut short"):
            read(path)


def test_a_damaged_header_raises_only_model_errors(tmp_path, rng):
    whole = write_gguf(path := tmp_path / "m.gguf", CONFIGS["gemma3"]).read_bytes()
    refused, header = 0, gguf.GGUFReader(path).data_offset
    for place in rng.integers(header, size=300):
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            read(path)
        except ModelError:
            refused += 1
    assert refused > 200


def test_other_versions_and_byte_orders(tmp_path):
    with pytest.raises(ModelError, match="big-endian"):
        read(write_gguf(tmp_path / "big.gguf", LLAMA, endianess=gguf.GGUFEndian.BIG))
    whole = write_gguf(path := tmp_path / "m.gguf", LLAMA).read_bytes()
    path.write_bytes(whole[:4] + b"\x01" + whole[5:])
    with pytest.raises(ModelError, match="version 1"):
        read(path)
    path.write_bytes(b"JUNK" + whole[4:])
    with pytest.raises(ModelError, match=r"does not start as a \.gguf file"):
        read(path)


def assert_same_tensors(path, whole):
    own, expected = (read_gguf(each)[1] for each in (path, whole))
    assert own.keys() == expected.keys()
    for name, tensor in own.items():
        np.testing.assert_array_equal(tensor.load().value, expected[name].load().value)


def test_a_split_file_is_read_from_any_part(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", LLAMA)
    write_gguf(tmp_path / "m.gguf", LLAMA, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*"))
    for part in (first, third):
        assert_same_tensors(part, whole)
        assert len(read(part).decoder.layers) == 2
    renamed = second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match=r"m-00002-of-00003\.gguf.*no such file"):
        read(first)
    with pytest.raises(ModelError, match="one of the 3 parts of a split"):
        read(renamed)


@pytest.mark.needs("llama-quantize", "llama-gguf-split")
def test_files_from_llama_cpps_tools(tmp_path):
    config = CONFIGS["qwen3"] | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    floats, blocks = write_gguf(tmp_path / "f32.gguf", config), tmp_path / "q8.gguf"
    for command in (
        ["llama-quantize", floats, blocks, "Q8_0", "1"],
        ["llama-gguf-split", "--split-max-tensors", "20", blocks, tmp_path / "m"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    assert_same_tensors(first := tmp_path / "m-00001-of-00002.gguf", blocks)
    rounded, exact = (read(path).decoder.layers[1].down.weight.value for path in (first, floats))
    assert 0 < np.abs(rounded - exact).max() < np.abs(exact).max() / 200
