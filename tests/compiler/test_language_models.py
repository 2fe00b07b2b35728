"""`compile` and the tools, given a language model."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import clmlc
from clmlc import ModelError, OptionError, ir
from clmlc.backends.opencl.scheduling import workload_of
from clmlc.backends.opencl.templates.overwrite import InPlace
from clmlc.backends.opencl.tuning_records import read_records
from clmlc.cli import app
from clmlc.cli.common import beside
from clmlc.compiler.kernels import partition_into_kernels
from clmlc.compiler.preparation import read_entries
from clmlc.frontends.language.sources import is_hub_name
from clmlc.tuning.layer import Layer
from tests.support.commands import cli
from tests.support.language_files import CONFIGS, write_folder, write_gguf
from tests.support.processes import run_forked

LLAMA = CONFIGS["smollm2"] | {"num_hidden_layers": 1}
ENTRIES = ["decode", "sample", "prefill", "score"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(Path("tiny-0.1B"), LLAMA)


def cache_of(model, **options):
    (entry,) = read_entries(model, entry="decode", **options)
    cache = entry.function.state["cache.0"].type
    return entry.options.precision, cache.dtype, cache.shape[1]


def test_the_defaults_of_context_and_precision(model):
    assert cache_of(model) == ("float16_acc32", "float16", 300)
    assert cache_of(model, precision="float32", context=np.int64(7)) == ("float32", "float32", 7)
    longer = write_gguf(Path("no-extension"), LLAMA | {"max_position_embeddings": 9000})
    assert (cache_of(longer)[2], cache_of(longer, context=9000)[2]) == (2048, 9000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"context": n}, "positive whole number") for n in (0, -1, 8.0, "8", True)),
        ({"context": 301}, "at most 300 tokens"),
        ({"shapes": {"tokens": (4,)}}, "takes no shapes"),
        ({"preprocess": "imagenet"}, "takes no preprocess"),
        ({"entry": "decod"}, "Did you mean 'decode'"),
    ],
)
def test_wrong_options(options, message, model):
    with pytest.raises(OptionError, match=message):
        clmlc.compile(model, **options)


def test_other_models_have_no_context():
    x = ir.var("x", shape=(2,))
    with pytest.raises(OptionError, match="context is for language models"):
        clmlc.compile(ir.Function([x], x + x), context=8)


def test_where_a_language_model_cannot_be_used(model):
    for path in (model, write_gguf(Path("m.gguf"), LLAMA)):
        for use in (clmlc.partition_for_clml, lambda x: clmlc.compile({"a": x})):
            with pytest.raises(ModelError, match="language model"):
                use(path)
    assert "is a language model" in str(CliRunner().invoke(app, ["eval", "m.gguf", "."]).exception)


@pytest.mark.parametrize(
    "path",
    [
        "tiny",
        "tiny-0.1B/typo",
        "tiny-0.1B/sub/m.gguf",
        "models/m.gguf",
        "models/m.onnx",
        "models/m.clmlc",
        "./models/tiny",
        "../models/tiny",
        "/models/tiny",
        "~/tiny",
        "models/tiny/",
        "models/small/tiny",
        Path("models/tiny"),
    ],
    ids=repr,
)
def test_a_mistyped_path_is_no_name_on_the_hub(path, model):
    assert not is_hub_name(path)
    with pytest.raises(ModelError, match="No such file"):
        clmlc.compile(path, context=8)


def test_a_part_of_a_model_says_what_to_give(model):
    with pytest.raises(ModelError, match=r"safetensors file.*give its folder"):
        clmlc.compile(model / "model.safetensors")
    (model / "config.json").unlink()
    with pytest.raises(ModelError, match=r"no config\.json"):
        clmlc.compile(model)
    write_gguf(model / "q4.gguf", LLAMA)
    with pytest.raises(ModelError, match=r"one of its files: q4\.gguf"):
        clmlc.compile(model)


def test_without_the_extra(model):
    code = "import sys, clmlc; sys.modules['gguf'] = None; clmlc.compile(sys.argv[1])"
    assert re.search("ModelError.*`llm` extra", run_forked("-c", code, model).stderr)


def test_default_outputs(model, monkeypatch):
    assert beside("tiny-0.1B/", ".clmlc") == Path("tiny-0.1B.clmlc")
    assert beside("models/m-0.5B.gguf", ".clmlc") == Path("models/m-0.5B.clmlc")
    assert beside("me/m-0.5B", ".clmlc") == Path("m-0.5B.clmlc")
    assert beside("me/m-GGUF/m-q4.gguf", ".clmlc") == Path("m-q4.clmlc")
    expected = Path("tiny-0.1B.clmlc").resolve()
    monkeypatch.chdir(model)
    assert beside(".", ".clmlc") == expected


def test_compile_inspect_and_bench(model):
    compiled = cli("compile", model, "--context", 16)
    assert (compiled["entries"], compiled["precision"]) == (ENTRIES, "float16_acc32")
    facts = clmlc.load(saved := compiled["output"]).attachments["language_model"]
    assert np.frombuffer(facts, "<i4").tolist() == [16, 101, 2]
    assert cli("inspect", model, "--entry", "prefill")["entry"] == "prefill"
    assert cli("inspect", saved, "--context", 16)["entries"] == ENTRIES
    with pytest.raises(OptionError, match="its context cannot change"):
        cli("inspect", saved, "--context", 32)
    rates = cli("bench", saved, "--runs", 1)["tokens_per_second"]
    assert list(rates) == ["decode", "prefill"]
    assert all(own["empty_context"] > 0 and own["full_context"] > 0 for own in rates.values())


@pytest.mark.slow
def test_profile_verify_and_bench_of_one_entry(model):
    assert "layers.0.attention" in json.dumps(cli("profile", model, "--runs", 1))
    assert list(cli("bench", model, "--entry", "sample")["tokens_per_second"]) == ["sample"]
    saved = cli("compile", model, "--context", 16, "--precision", "float32")["output"]
    assert cli("verify", model, "--compiled", saved)["entries"] == dict.fromkeys(ENTRIES, True)


def test_the_tuner_times_attention_half_way_through_the_cache(model):
    (entry,) = read_entries(model, entry="decode", context=201)
    specs = partition_into_kernels(entry.function, entry.options)[1]
    (spec,) = (spec for spec in specs if "band" in spec.group.op_names)
    stand_ins = {node.name: node.value for node in Layer.cut_from(spec, []).stand_ins}
    assert stand_ins["position"] == 100


@pytest.mark.slow
def test_the_tuner_searches_a_shared_layer_once(model):
    report = cli("tune", model, "--target", "opencl", "--context", 16, "--seconds", 30)
    records = read_records("tiny-0.1B.tuning.jsonl")
    assert {record.precision for record in records} == {"float16_acc32"}
    uses = Counter(
        workload
        for entry in read_entries(model, "opencl", context=16)
        for workload in tunable_workloads(entry)
    )
    assert report["layers"] == len(uses) < uses.total()


def tunable_workloads(entry):
    specs = partition_into_kernels(entry.function, entry.options)[1]
    return {workload_of(s) for s in specs if s.needs_kernel and not InPlace().accepts(s)}
