"""Hugging Face models, which return a cache unless they are told not to."""

import pytest

import clmlc
from clmlc.frontends import import_model
from clmlc.testing import assert_close
from tests.support.pytorch import Call, torch

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES = {
    "t5": {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 1},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2},
    "gpt2": {},
    "mistral": {"intermediate_size": 24, "num_key_value_heads": 1, "sliding_window": 4},
    "mamba": {"intermediate_size": 32, "time_step_rank": 2},
}


def tiny(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **SIZES[kind])
    inputs = {"input_ids": torch.randint(3, 50, (1, 7))}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 50, (1, 4))
    return transformers.AutoModel.from_config(config).eval(), inputs


def assert_matches(module, model, inputs):
    outputs = module.run(inputs)
    expected = {name: x for name, x in model(**inputs).items() if isinstance(x, torch.Tensor)}
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        assert_close(outputs[name], wanted.detach(), 1e-5, name)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "t5" else pytest.mark.slow) for kind in SIZES]
)
def test_a_model_compiles_as_it_comes(kind):
    model, inputs = tiny(kind)
    assert_matches(clmlc.compile(model, example_inputs=inputs), model, inputs)
    assert model.config.use_cache


def test_a_wrapper_may_pass_the_cache_on_in_a_tuple():
    model, inputs = tiny("gpt2")
    wrapper = Call(lambda ids, model: model(ids, return_dict=False), model=model)
    assert clmlc.verify(wrapper, example_inputs=inputs["input_ids"]).ok


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "mistral"])
def test_the_manuals_way_to_export(kind, tmp_path):
    model, inputs = tiny(kind)
    program = torch.export.export(model, (), {**inputs, "use_cache": False})
    torch.export.save(program, tmp_path / "m.pt2")
    for source in (program, tmp_path / "m.pt2"):
        assert_matches(clmlc.compile(source), model, inputs)


def test_a_cache_that_is_given_or_asked_for_is_refused():
    model, inputs = tiny("gpt2")
    past = model(**inputs).past_key_values
    for extra, role in (({"use_cache": True}, "output"), ({"past_key_values": past}, "input")):
        with pytest.raises(clmlc.ModelError, match=f"cache object cannot be an {role}"):
            import_model(model, example_inputs=inputs | extra)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_static_cache_that_a_wrapper_holds_is_state():
    class Decoder(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.cache = model, transformers.StaticCache(model.config, max_cache_len=8)
            self.cache.early_initialization(1, 2, 8, torch.float32, "cpu")

        def forward(self, ids):
            return self.model(ids, past_key_values=self.cache).last_hidden_state

    config = transformers.AutoConfig.for_model("llama", **SMALL, intermediate_size=24)
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(3, 50, (1, 5))
    module = clmlc.compile(Decoder(model), example_inputs=ids[:, :1])
    for position, wanted in enumerate(model(ids).last_hidden_state[0].detach()):
        assert_close(module.run({"ids": ids[:, [position]]})["output"][0, 0], wanted, 1e-5)
    assert [step.template for step in module.steps].count("overwrite") == 2
