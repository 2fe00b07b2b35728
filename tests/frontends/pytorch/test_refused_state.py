"""A change that cannot be kept as state is refused by name, unless it is only a cache."""

import copy
import re

import pytest

import clmlc
from clmlc.frontends import import_model
from clmlc.ir import interpret
from clmlc.testing import assert_close
from tests.support.pytorch import Cell, contents, nn, torch
from tests.support.sweeps import one_in

REFUSED = [
    ("self.weight.data = self.weight + x", "weight"),
    ("self.plain.data = self.plain + x", "plain"),
    ("x.data = x + 1", "input"),
    ("x.unsqueeze_(0)", "input"),
    ("self.count += 1; y = y * (self.count > 100)", "self.0.count"),
    ("self.buffer += x; self.count += 1; y = y * self.count", "state: self.0.count."),
    ("self.history.append(x); y = sum(self.history)", "self.0.history"),
    ("y = y + self.delay[0]; self.delay.append(x)", "self.0.delay"),
    ("y = y + getattr(self, 'last', 0); self.last = x", "self.0.last"),
    ("self.cached = x if self.cached is None else self.cached; y = self.cached", "self.0.cached"),
    ("self.array += 1; y = y * float(self.array[0])", "self.0.array"),
    ("self.buffer = self.buffer + x[None]", "self.0.buffer"),
    ("self.buffer = (self.buffer + x).double()", "self.0.buffer"),
    ("self.box.h = torch.cat([self.box.h, x]); y = y * self.box.h.sum()", "self.0.box.h"),
    ("self.buffer += x; self.plain = self.buffer", "self.0.plain"),
    (
        "self.buffer += x\nif self.cached is None: self.cached = -self.buffer\ny = self.cached",
        "cached",
    ),
]


@one_in(3, "step, name", REFUSED)
def test_what_cannot_be_kept_is_refused_and_left_as_it_was(step, name):
    model, x = nn.Sequential(Cell(step)), torch.ones(3)
    before = contents(model[0])
    with pytest.raises(clmlc.ModelError, match=re.escape(name)) as caught:
        import_model(model, example_inputs=x)
    assert "A call changes it" in str(caught.value)
    assert contents(model[0]) == before
    assert x.tolist() == [1, 1, 1]


def test_a_write_into_a_tensor_that_overlaps_another_is_refused():
    model = Cell("self.buffer.add_(x); y = y * self.box.h.sum()")
    model.box.h = model.buffer[1:]
    with pytest.raises(clmlc.ModelError, match=r"self\.buffer, self\.box\.h.*shares memory"):
        import_model(model, example_inputs=torch.ones(3))
    model = Cell("self.buffer.add_(x)")
    model.plain = model.buffer[:1]
    with pytest.raises(clmlc.ModelError, match="shares memory"):
        import_model(torch.export.export(model, (torch.ones(3),)))


def test_state_cannot_be_frozen_or_have_the_name_of_an_input():
    with pytest.raises(clmlc.ModelError, match="params= cannot freeze it"):
        import_model(Cell("x.add_(1)"), params={"x": [1.0, 2, 3]}, example_inputs=torch.ones(3))
    model = Cell("self.x.add_(x)")
    model.x = torch.ones(3)
    with pytest.raises(clmlc.ModelError, match="An input has the same name"):
        import_model(model, example_inputs=torch.ones(3))


def test_state_on_a_class_is_refused():
    class Base(Cell):
        calls = 0

    class Derived(Base):
        def forward(self, x):
            Base.calls += 1
            return x * self.calls

    with pytest.raises(clmlc.ModelError, match=r"state: .*Base>\.calls"):
        import_model(Derived(""), example_inputs=torch.ones(3))
    assert Base.calls == 0


OUTSIDE = """
import functools, itertools, random, types
import numpy as np
import torch

count, total, log, cached = 0, torch.ones(3), [], None
settings, numbers = types.ModuleType("settings"), itertools.count()
settings.count = 0

class Tally:
    calls = 0
    def add(self):
        Tally.calls += 1
        return Tally.calls

def closure():
    h = 0
    def step(x):
        nonlocal h
        h = h + x
        return h
    return step

def default(x, seen=[]):
    seen.append(x)
    return sum(seen)

tally, accumulate = Tally(), closure()

class Net(torch.nn.Module):
    def forward(self, x):
        return self.step(x)

    @torch.no_grad()
    def step(self, x):
        global count, total, cached, fresh
        {}
"""


def net_that_does(step):
    scope = {"__name__": "script"}
    exec(OUTSIDE.format(step), scope)
    return scope["Net"](), scope


@one_in(
    3,
    "step, name",
    [
        ("count += 1; return x * (count > 100)", "count"),
        ("total = total + x; return total", "total"),
        ("total += 1; return x * total", "total"),
        ("log.append(x); return sum(log)", "log"),
        ("fresh = globals().get('fresh', 0) + x; return fresh", "fresh"),
        ("settings.count += 1; return x * settings.count", "settings.count"),
        ("return x * tally.add()", "calls"),
        ("return accumulate(x)", "accumulate.h"),
        ("return default(x)", "default"),
        ("return x * next(numbers)", "numbers"),
        ("return x * random.random()", "random"),
        ("return x + torch.tensor(np.random.rand(3), dtype=x.dtype)", "numpy.random"),
    ],
)
def test_state_outside_the_module_is_refused_and_left_as_it_was(step, name):
    model, scope = net_that_does(step)
    with pytest.raises(clmlc.ModelError, match=f"has state: .*{name}"):
        import_model(model, example_inputs=torch.ones(3))
    assert [scope["count"], scope["settings"].count, scope["tally"].calls] == [0, 0, 0]
    assert [scope["total"].tolist(), scope["log"], "fresh" in scope] == [[1, 1, 1], [], False]
    assert [scope["accumulate"](2), scope["default"](2)] == [2, 2]


def test_what_a_first_import_registers_stays(tmp_path, monkeypatch):
    (tmp_path / "late_table.py").write_text("OPS = {}")
    (tmp_path / "late_op.py").write_text("import late_table\nlate_table.OPS['f'] = lambda x: -x")
    monkeypatch.syspath_prepend(tmp_path)
    model, scope = net_that_does("import late_op; return OPS['f'](x)")
    scope["OPS"] = __import__("late_table").OPS
    check_later_calls(model, (3,), reference=model)


def test_state_in_a_hook_is_refused():
    model, scope = net_that_does("return x")
    model.register_forward_hook(lambda module, inputs, y: scope["accumulate"](y))
    with pytest.raises(clmlc.ModelError, match=r"has state: .*accumulate"):
        import_model(model, example_inputs=torch.ones(3))


@pytest.mark.parametrize(
    "step",
    [
        "cached = torch.arange(3.0) if cached is None else cached; return x * cached * total",
        "return x if random.random() < 0.1 and self.training else x.sin()",
    ],
)
def test_what_changes_no_answer_outside_the_module_is_not_state(step):
    model, _ = net_that_does(step)
    check_later_calls(model.eval(), (3,), reference=model)


@pytest.mark.parametrize(
    "step", ["x.relu_()", "torch.nn.ReLU6(True)(x)", "x.float().clamp_(-0.5, 0.5)"]
)
def test_an_input_may_change_in_a_way_that_no_later_call_can_tell(step, tmp_path):
    model, _ = net_that_does(f"{step}; return x + 1")
    x = torch.tensor([-7, 0.25, 7])
    torch.export.save(torch.export.export(model, (x.clone(),)), tmp_path / "m.pt2")
    functions = import_model(model, example_inputs=x), import_model(tmp_path / "m.pt2")
    array = x.numpy().copy()
    assert array.tolist() == [-7, 0.25, 7]
    for function in functions:
        assert interpret(function, {"x": array})["output"].tolist() == model(x).tolist()


def test_a_dict_among_the_inputs_may_gain_results_but_hold_no_state():
    class Features(nn.Module):
        def forward(self, features, key):
            features[key] = features["h"] + 1
            return features

    features = {"h": torch.ones(3)}
    assert list(import_model(Features(), example_inputs=(features, "y")).outputs) == ["h", "y"]
    with pytest.raises(clmlc.ModelError, match="state in its input 'features'"):
        import_model(Features(), example_inputs=(features, "h"))
    assert {name: x.tolist() for name, x in features.items()} == {"h": [1, 1, 1]}


def test_batch_norm_in_training_is_refused():
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    for source, example in ((model, x), (torch.export.export(model, (x,)), None)):
        with pytest.raises(clmlc.ModelError, match=r"training mode. Call eval\(\)"):
            import_model(source, example_inputs=example)
    assert model.num_batches_tracked == 0
    assert not model.running_mean.any()


def check_later_calls(model, shape, reference=None):
    reference = reference or copy.deepcopy(model)
    function = import_model(model, example_inputs=torch.randn(shape))
    for x in torch.randn(3, *shape):
        (actual,) = interpret(function, {function.params[0].name: x.numpy()}).values()
        assert_close(actual, reference(x).detach(), 1e-5)


@one_in(
    3,
    "step",
    [
        "y.add_(1); y[1:].mul_(3); y.data += self.weight.data",
        "self.cached = y; self.count = len(x); y = y * torch.tensor([1.0, 2, 3])",
        "if self.cached is None: self.cached = torch.arange(3) * self.weight\ny = y * self.cached",
        "self.history.clear(); self.history.append(y.sin()); y = self.history[0]",
        "y = y + self.table.setdefault(len(x), torch.ones(3).cumsum(0))",
        "self.cached = y = torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,))",
    ],
)
def test_caches_are_not_state(step):
    model = Cell(step)
    before = contents(model)
    check_later_calls(model, (3,))
    assert contents(model) == before


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_weights_that_each_call_computes_are_not_state(norm):
    model = getattr(nn.utils, norm)(nn.Linear(3, 2)).eval()
    # With random signs, the spectral norm's estimate can cancel to little but rounding.
    for tensor in model.state_dict().values():
        tensor.abs_()
    check_later_calls(model, (4, 3), reference=model)
