"""What a PyTorch model changes stays between runs, as it does between calls."""

import copy
import types
from collections import deque, namedtuple

import numpy as np
import pytest

import clmlc
from clmlc.debug.verification.frameworks import open_framework
from clmlc.frontends import import_model
from clmlc.ir import interpret
from clmlc.testing import assert_close
from tests.support.pytorch import Cell, contents, nn, torch
from tests.support.sweeps import mostly_slow, one_in

programs = pytest.importorskip("clmlc.frontends.pytorch.programs")
from_torch = pytest.importorskip("clmlc.frontends.pytorch.importer").from_torch


class Interpreted:
    """Functions that share their state by name."""

    def __init__(self, *functions):
        self.state = {
            name: np.zeros(x.type.shape, x.type.dtype) if x.initial is None else x.initial
            for function in functions
            for name, x in function.state.items()
        }

    def run(self, function, *xs):
        names = [param.name for param in function.params if param.name not in function.state]
        outputs = interpret(function, self.state | dict(zip(names, xs, strict=True)))
        self.state |= {n: outputs.pop(x.update) for n, x in function.state.items() if x.update}
        return outputs


def check_stream(function, call, shape=(3,), runs=4):
    stream = Interpreted(function)
    for x in torch.randn(runs, *shape):
        with torch.no_grad():
            assert_close(stream.run(function, x.numpy())["output"], call(x), 1e-5)


IN_PLACE = [
    ("self.buffer.add_(x)", "buffer"),
    ("self.plain.add_(x)", "plain"),
    ("self.buffer[1:].mul_(2)", "buffer"),
    ("self.weight.add_(x)", "weight"),
]
OTHERS = [
    ("self.buffer = self.buffer + x", "buffer"),
    ("self.plain = self.plain + x", "plain"),
    ("self.buffer += x", "buffer"),
    ("self.plain[1:] = (x * self.learnt)[1:]", "plain"),
    ("self.plain[1:].copy_((x * self.learnt)[1:])", "plain"),
    ("self.plain += x * self.learnt", "plain"),
    ("self.buffer.data.add_(x)", "buffer"),
    ("self.plain += 1", "plain"),
    ("with torch.no_grad(): self.learnt += x\nself.cached = y = y * self.learnt", "learnt"),
    ("self.plain.data += 1", "plain"),
    ("y = self.table['h'] = self.table['h'] + x", "table.h"),
    ("y = self.box.h = self.box.h + x", "box.h"),
    ("self.box.h.add_(1); y = y + self.box.h", "box.h"),
    ("y = self.box.h; self.box.h = x", "box.h"),
    ("self.plain, self.buffer = self.buffer * x, self.plain", "buffer plain"),
    ("self.table = {'h': self.table['h'] * x}; y = self.table['h']", "table.h"),
    ("self.buffer.mul_(x); self.buffer = self.buffer + 1; self.cached = y", "buffer"),
    ("self.box.h = y; self.plain = self.plain + x", "plain"),
    ("self.weight = torch.nn.Parameter(self.weight + x, False)", "weight"),
]


@one_in(3, "step, names", IN_PLACE + OTHERS)
@pytest.mark.parametrize("prefix", ["", "0."])
def test_a_module_keeps_what_it_changes_and_is_left_as_it_was(step, names, prefix):
    cell = Cell(step)
    model, before = nn.Sequential(cell) if prefix else cell, contents(cell)
    function = import_model(model, example_inputs=torch.ones(3))
    assert contents(cell) == before
    assert sorted(function.state) == [prefix + name for name in names.split()]
    check_stream(function, model)


@mostly_slow("step, name", [*IN_PLACE, OTHERS[0]], quick=[0, 1])
def test_a_program_keeps_what_it_changes_and_is_left_as_it_was(step, name, tmp_path):
    dynamic = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(Cell(step), (torch.ones(3),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "m.pt2")
    before = repr([program.state_dict, program.constants, program.graph_signature])
    for source in (program, tmp_path / "m.pt2"):
        function = import_model(source, {"x": (3,)})
        assert list(function.state) == [name]
        check_stream(function, Cell(step))
        _, run = open_framework(source, ["output"], None)
        check_stream(function, lambda x, run=run: run({"x": x.numpy()})["output"])
    assert repr([program.state_dict, program.constants, program.graph_signature]) == before


def holding(step, **attributes):
    cell = Cell(step)
    vars(cell).update(attributes)
    return cell


Pair = namedtuple("Pair", "h c")


def one_tensor_twice(step):
    cell = Cell(step)
    cell.box.h = cell.buffer
    return cell


HOLDERS = {
    "views of one block": (
        lambda: holding("self.rows[1].add_(x); y = sum(self.rows)", rows=[*torch.randn(2, 3)]),
        "rows.1",
    ),
    "tuple": (
        lambda: holding(
            "h, c = self.pair; self.pair = self.pair._make([c + x, h * x]); y = h",
            pair=Pair(*[torch.ones(3)] * 2),
        ),
        "pair.0 pair.1",
    ),
    "delay line": (
        lambda: holding("y = self.line[0]; self.line.append(x)", line=deque(torch.randn(2, 3), 2)),
        "line.0 line.1",
    ),
    "written by one name and read by another": (
        lambda: one_tensor_twice("self.box.h.add_(x); y = y * self.box.h"),
        "buffer",
    ),
    "names that part": (
        lambda: one_tensor_twice("y = self.box.h = self.box.h + x"),
        "box.h",
    ),
    "counter": (
        lambda: holding("self.n += 1; y = y * self.n", n=torch.tensor(5)),
        "n",
    ),
    "complex": (
        lambda: holding("self.z = self.z * 1j + x; y = self.z.imag", z=torch.randn(3) * (1 + 2j)),
        "z",
    ),
    "half": (
        lambda: holding("self.n.mul_(2); y = y * self.n", n=torch.ones(3, dtype=torch.bfloat16)),
        "n",
    ),
}


@one_in(2, "kind", list(HOLDERS))
def test_state_may_be_held_in_many_ways(kind):
    make, names = HOLDERS[kind]
    model = make()
    function = import_model(model, example_inputs=torch.ones(3))
    assert sorted(name for name, x in function.state.items() if x.update) == names.split()
    check_stream(function, model)


@pytest.mark.slow
@pytest.mark.parametrize("step, name", IN_PLACE + OTHERS[:2])
def test_state_is_found_in_inference_mode(step, name):
    with torch.inference_mode():
        model = Cell(step)
        function = import_model(model, example_inputs=torch.ones(3))
        assert list(function.state) == [name]
        check_stream(function, model)


def test_tied_buffers_of_a_program_are_one_state():
    model = nn.Sequential(Cell("self.buffer.add_(x)"), Cell("self.buffer.mul_(0.5)"))
    model[1].buffer = model[0].buffer
    function = import_model(torch.export.export(model, (torch.ones(3),)))
    assert list(function.state) == ["0.buffer"]
    check_stream(function, model)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.hidden = nn.LSTM(3, 5), (torch.randn(1, 5), torch.zeros(1, 5))

    def forward(self, x):
        y, self.hidden = self.rnn(x, self.hidden)
        return y


def test_the_reference_is_a_stream_from_the_initial_state():
    model, x = Recurrent(), torch.randn(2, 3)
    twin, first = copy.deepcopy(model), model.hidden
    _, run = open_framework(model, ["output", "hidden.1/next"], x)
    for x in torch.randn(3, 4, 3):
        outputs = run({"x": x.numpy()})
        assert_close(outputs["output"], twin(x).detach(), 1e-6)
        assert_close(outputs["hidden.1/next"], twin.hidden[1].detach(), 1e-6)
    assert model.hidden is first
    again = run({"x": x.numpy(), "hidden.0": first[0].numpy(), "hidden.1": first[1].numpy()})
    assert_close(again["output"], model(x).detach(), 1e-6)


def test_a_module_is_traced_again_for_other_shapes():
    model, x = Recurrent(), torch.randn(2, 3)
    with pytest.raises(clmlc.ModelError, match=r"does not take the shapes \{'x': \(2, 4\)\}"):
        programs.export(model, x, {"x": (2, 4)})
    check_stream(import_model(programs.export(model, x, {"x": (7, 3)})), model, (7, 3))


class Appending(nn.Module):
    def forward(self, x, cache):
        cache[:-1] = cache[1:].clone()
        cache[-1] = x
        return cache.sum(0)


def test_a_changed_input_is_state_that_starts_at_zero():
    examples = torch.ones(3), torch.ones(2, 3)
    function, cache = import_model(Appending(), example_inputs=examples), torch.zeros(2, 3)
    assert {name: x.initial for name, x in function.state.items()} == {"cache": None}
    assert examples[1].sum() == 6
    check_stream(function, lambda x: Appending()(x, cache))
    _, run = open_framework(Appending(), ["output"], examples)
    check_stream(function, lambda x: run({"x": x.numpy()})["output"])


@one_in(2, "step", ["x.add_(1)", "x.view(3, 1)[1] = 5", "x.relu_()", "x.data.add_(1)"])
def test_a_warning_tells_when_the_only_input_becomes_state(step):
    with pytest.warns(clmlc.ClmlcWarning, match=r"x\.clone\(\)"):
        assert list(import_model(Cell(step), example_inputs=torch.ones(3)).state) == ["x"]


def imported(model, state):
    return from_torch(programs.export(model, torch.ones(3), state=state), {}, {}, state)


def test_what_is_named_is_state_even_if_it_is_only_read():
    model, names = Cell("y = y * self.box.h"), ["buffer", "box.h", "elsewhere"]
    function = imported(model, names)
    assert {name: x.update for name, x in function.state.items()} == dict.fromkeys(names[:2])
    check_stream(function, model)
    program = torch.export.export(Cell(""), (torch.ones(3),))
    assert set(from_torch(program, {}, {}, ["buffer", "plain"]).state) == {"buffer", "plain"}
    assert list(imported(Cell("y = x.relu_()"), ()).state) == []
    assert list(imported(nn.Sequential(nn.ReLU(True)), ["input"]).state) == ["input"]


def sharing_an_object(write, read):
    box = types.SimpleNamespace(h=torch.randn(3), memory=None)
    return holding(write, box=box), holding(read, box=None, past=box)


@mostly_slow("write", ["self.box.h = x.sin()", "self.box.h.copy_(x)"], quick=[0])
def test_modules_share_a_tensor_whatever_each_calls_it(write):
    modules = sharing_an_object(write, "y = y * self.past.h")
    exported = programs.export_together([(module, torch.ones(3), {}) for module in modules])
    functions = [import_model(program) for program in exported]
    stream = Interpreted(*functions)
    assert list(stream.state) == ["box.h"]
    for turn, x in zip([1, 0, 1, 1, 0, 1], torch.randn(6, 3), strict=True):
        assert_close(stream.run(functions[turn], x.numpy())["output"], modules[turn](x), 1e-5)


def test_what_one_module_leaves_for_another_must_be_state():
    read = "y = y if self.past.memory is None else self.past.memory"
    modules = sharing_an_object("self.box.memory = x", read)
    with pytest.raises(clmlc.ModelError, match=r"has state: self\.box\.memory"):
        programs.export_together([(module, torch.ones(3), {}) for module in modules])


@one_in(
    2,
    "write",
    [
        "self.keys[:, 2] = x",
        "self.keys[:, self.at] = x",
        "self.keys.index_copy_(1, self.at, x.expand(2, 1, 3))",
        "self.keys = self.keys.index_copy(1, self.at, x.expand(2, 1, 3))",
        "self.keys[:, self.at[0]] = x",
        "self.keys[:, -self.at[0]] += x",
        "self.keys[1, self.at[0], 1:] = 4",
        "self.keys[..., None, self.at[0], :] = x",
    ],
)
def test_a_write_to_a_slice_only_moves_the_rest(write):
    step = f"{write}; self.at += 1; y = self.keys.sum((0, 1))"
    model = holding(step, keys=torch.randn(2, 7, 3), at=torch.tensor([1]))
    function = import_model(model, example_inputs=torch.ones(3))
    check_stream(function, model)
    update = clmlc.ir.Function(function.params, function.outputs["keys/next"])
    whole = {node.op.name for node in update.nodes() if node.type.size == 42}
    assert whole <= {"var", "reshape", "transpose", "scatter", "concatenate"}


def test_a_position_of_no_axes_picks_a_view_and_is_checked():
    step = "y = self.rows[self.at]; self.rows[self.at] = y * x; self.at += 1"
    model = holding(step, rows=torch.randn(4, 3), at=torch.tensor(0))
    function = import_model(model, example_inputs=torch.ones(3))
    check_stream(function, model)
    stream = Interpreted(function)
    stream.state["at"] = np.array(4)
    with pytest.raises(clmlc.RunError, match="from -4 to 3"):
        stream.run(function, np.ones(3, np.float32))


def test_a_compiled_module_streams_and_resets():
    model, frames = Recurrent(), torch.randn(5, 2, 3)
    module = clmlc.compile(model, example_inputs=frames[0])
    assert [[x.name for x in side] for side in (module.inputs, module.outputs)] == [
        ["x"],
        ["output"],
    ]
    with torch.no_grad():
        expected = [model(x) for x in frames]
    for _ in range(2):
        for x, y in zip(frames, expected, strict=True):
            assert_close(module.run({"x": x})["output"], y, 1e-5)
        assert_close(module.get_state()["hidden.1"], model.hidden[1], 1e-5)
        module.reset()


def test_the_shapes_of_one_module_share_its_state():
    model = Recurrent()
    shapes = [{"x": (1, 3)}, {"x": (4, 3)}]
    module = clmlc.compile(model, example_inputs=torch.ones(2, 3), shapes=shapes)
    for x in map(torch.randn, [(4, 3), (1, 3), (1, 3), (4, 3)]):
        assert_close(module.run({"x": x})["output"], model(x).detach(), 1e-5)


@mostly_slow("state", [None, {"cache": "cache"}], quick=[1])
def test_a_cache_that_is_an_argument_stays_on_the_device(state):
    cache = torch.zeros(2, 3)
    module = clmlc.compile(Appending(), example_inputs=(torch.ones(3), cache), state=state)
    for x in torch.randn(4, 3):
        assert_close(module.run({"x": x})["output"], Appending()(x, cache), 1e-6)
    assert_close(module.get_state()["cache"], cache, 0)


@mostly_slow("dtype", [torch.float32, torch.float16], quick=[0])
def test_entries_share_a_buffer_whose_rows_are_written_in_place(dtype):
    steps = {"write": "self.rows[1, :, self.at] = x; self.at += 1", "read": "y = self.rows * x"}
    models = {name: holding(step, at=torch.tensor(0)) for name, step in steps.items()}
    rows = torch.randn(2, 2, 5, 3).to(dtype)
    for model in models.values():
        model.register_buffer("rows", rows)
    module = clmlc.compile(models, example_inputs=dict.fromkeys(models, torch.ones(3)))
    assert [step.template for step in module.entry("write").steps].count("overwrite") == 1
    for name in ["read", "write", "write", "read", "write", "read"]:
        x = torch.randn(3).to(dtype).float()
        assert_close(module.entry(name).run({"x": x})["output"], models[name](x), 1e-5)


def test_tensors_of_one_name_are_one_state():
    writer, reader = (
        holding(step, h=[torch.ones(3)]) for step in ("self.h[0] += x", "y = self.h[0]")
    )
    exported = programs.export_together([(m, torch.ones(3), {}) for m in (writer, reader)])
    assert [list(import_model(program).state) for program in exported] == [["h.0"]] * 2


@mostly_slow("step", [OTHERS[1][0], IN_PLACE[3][0], "x.add_(1); self.plain += x"], quick=[0])
@pytest.mark.filterwarnings("ignore:The model changes its input")
def test_verify_compares_a_stream_and_leaves_the_module_as_it_was(step):
    model = Cell(step)
    before = contents(model)
    report = clmlc.verify(model, example_inputs=torch.ones(3))
    assert report.ok and "PyTorch" in str(report)
    assert contents(model) == before


def test_an_entry_reads_what_another_assigns():
    writer, reader = sharing_an_object("self.box.h = x.sin()", "y = y * self.past.h")
    models = {"write": writer, "read": reader}
    examples = dict.fromkeys(models, torch.ones(3))
    module = clmlc.compile(models, example_inputs=examples)
    for name, x in zip(["read", "write", "read"], torch.randn(3, 3), strict=True):
        assert_close(module.entry(name).run({"x": x})["output"], models[name](x), 1e-5)
    assert clmlc.verify(models, example_inputs=examples, entry="read").ok
    with pytest.raises(clmlc.ModelError, match=r"entry 'read': torch\.export cannot trace"):
        clmlc.compile(models | {"read": Cell("x.nothing")}, example_inputs=examples)
