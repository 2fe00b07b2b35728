"""A run fails, and names the node, where the model's own framework raises."""

import contextlib

import numpy as np
import pytest
from onnx import TensorProto, helper

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from clmlc.runtime.module import internals
from tests.support import c_programs, tflite_builder
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.paths import C_TESTS
from tests.support.runtimes import in_both_runtimes

NUMBERS = [1, 0, -1, 2, 3, -3, -4, 2**32 + 1, 1]
"""Around an axis of 3. The large one is 1 in 32 bits, and the last run must succeed."""


def agree(module, reference, feeds, node):
    """Returns how many of the runs failed."""
    failures = 0
    for given in feeds:
        try:
            expected = reference(given)
        except Exception:
            failures += 1
            with pytest.raises(clmlc.RunError, match=f"Node '[^']*{node}"):
                module.run(given)
        else:
            assert_same(module.run(given), expected, TIGHT["float32"])
    return failures


def onnx_failures(m, output, node, numbers=NUMBERS, **options):
    """The last element of the input `x0` takes each of the numbers."""
    model, feeds = m.proto(output), []
    for number in numbers:
        feeds.append({**m.feeds, "x0": m.feeds["x0"].copy()})
        feeds[-1]["x0"].flat[-1] = number
    module = clmlc.compile(model, **options)
    return agree(module, lambda given: onnxruntime_outputs(model, given), feeds, node)


def column(m, x):
    return m.Unsqueeze(x, m.ints(1))


ONNX_OPS = {
    "Gather": (3, lambda m, i: (m.weight(3, 5), i)),
    "GatherElements": (3, lambda m, i: (m.weight(3), i)),
    "GatherND": (3, lambda m, i: (m.weight(5, 3, 2), m.Unsqueeze(i, m.ints(0)))),
    "ScatterElements": (3, lambda m, i: (m.input(3), i, m.weight(2))),
    "ScatterND": (3, lambda m, i: (m.input(3, 5), column(m, i), m.weight(2, 5))),
    "Div": (1, lambda m, i: (m.ints(-7, 9), i)),
    "Mod": (1, lambda m, i: (m.ints(-7, 9), i)),
    "OneHot": (0, lambda m, i: (i, m.const(3), m.weight(2))),
    "ReverseSequence": (4, lambda m, i: (m.input(3, 2, 5), i)),
    "RoiAlign": (5, lambda m, i: (m.input(3, 2, 5, 4), m.const([[0, 1, 3, 4]] * 2, "f"), i)),
    "TensorScatter": (5, lambda m, i: (m.input(2, 4, 3), m.weight(2, 2, 3), i)),
}


@pytest.mark.parametrize("op_type", ONNX_OPS)
def test_onnx_ops_fail_where_onnxruntime_does(op_type):
    m, (failures, operands) = Model(24 if op_type == "TensorScatter" else 18), ONNX_OPS[op_type]
    y = getattr(m, op_type)(*operands(m, m.input(value=[2, 1])), name="suspect")
    assert onnx_failures(m, y, "suspect") == failures


def test_onnx_lengths_and_positions_of_layers_are_checked():
    m = Model()
    lengths, weights = m.input(value=np.int32([2, 1])), (m.weight(1, 4, 3), m.weight(1, 4, 4))
    y = m.RNN(m.input(3, 2, 3), *weights, "", lengths, hidden_size=4, name="layer")
    assert onnx_failures(m, y, "layer", [3, 4, -1, 0]) == 2
    m = Model()
    places = m.input(value=[[[0, 3]]])
    y = m.MaxUnpool(m.input(1, 1, 2), places, kernel_shape=[2], strides=[2], name="layer")
    assert onnx_failures(m, y, "layer", [4, -1, 2]) == 2


@pytest.mark.portable
@in_both_runtimes
def test_the_first_failure_is_named_by_every_kind_of_run(device, tmp_path):
    m = Model()
    picked = m.Gather(m.ints(1, 2, 0), m.input(value=[0, 1]), name="lookup\x1b[2J")
    model = m.proto(m.Div(m.ints(8, 8), picked, name="ratio"))
    clmlc.compile(model).save(tmp_path / "m.clmlc")
    module = clmlc.load(tmp_path / "m.clmlc", device)
    calls = [module.run, module.profile, lambda feeds: module.benchmark(feeds, 1)]
    for call in calls:
        # Clamped, the bad index picks the zero too.
        with pytest.raises(clmlc.RunError, match=r"'lookup\\x1b\[2J' \(Gather\).* -3 to 2"):
            call({"x0": [0, 7]})
        with pytest.raises(clmlc.RunError, match=r"'ratio' \(Div\).*zero"):
            call({"x0": [0, 2]})
        assert module([0, -2]).tolist() == [8, 4]


@pytest.mark.parametrize("timed", [False, True])
def test_each_started_run_has_its_own_outcome(timed):
    m = Model()
    y = m.Gather(m.const([10, 20, 30], "float32"), m.input(value=[0]))
    module = clmlc.compile(m.proto(y))
    with module.workspace.timer() if timed else contextlib.nullcontext():
        bad, good = (module.start({"x0": [index]}) for index in (3, 2))
    assert not module.workspace.is_profiling
    assert good.result()[y].tolist() == [30]
    with pytest.raises(clmlc.RunError):
        bad.result()


def test_one_bad_index_among_many_is_found():
    m = Model()
    y = m.Gather(m.weight(3), m.input(value=np.ones((7, 1001), np.int32)))
    assert onnx_failures(m, y, "gather", [3, -3]) == 1


def test_a_branch_fails_only_when_it_is_taken():
    m = Model()
    index, table = m.input(value=[1]), m.input(3)
    unsafe = m.branch(lambda: m.Gather(table, index, name="inner"))
    never = m.branch(lambda: m.Gather(table, m.ints(9), name="inner"))
    safe = m.branch(lambda: m.Gather(table, m.ints(0)))
    negative = m.branch(
        lambda: m.If(m.Equal(index, m.ints(-1)), then_branch=never, else_branch=unsafe)
    )
    y = m.If(m.Less(index, m.ints(3)), then_branch=negative, else_branch=safe)
    assert onnx_failures(m, y, "inner") == 2


def test_the_turns_after_a_loop_has_stopped_never_fail():
    m = Model()
    last, table, start = m.input(value=1), m.input(3), m.const(0, "float32")
    nodes = [
        helper.make_node("Gather", [table, "turn"], ["term"], "inner"),
        helper.make_node("Add", ["total", "term"], ["more"]),
        helper.make_node("Less", ["turn", last], ["again"]),
    ]
    types = {"turn": TensorProto.INT64, "goes": TensorProto.BOOL, "total": TensorProto.FLOAT}
    body = helper.make_graph(
        nodes,
        "body",
        [helper.make_tensor_value_info(name, type, []) for name, type in types.items()],
        [helper.make_empty_tensor_value_info(name) for name in ("again", "more")],
    )
    y = m.Loop(m.const(6), m.const(True), start, body=body)
    assert onnx_failures(m, y, "inner", [0, 3, 9, 2]) == 2


def test_a_check_that_cannot_fail_costs_nothing():
    m = Model()
    x, free = m.input(2, 5), m.input(value=[9, -9])
    safe = [
        m.ArgMax(x, axis=1),
        m.TopK(x, m.ints(2), outputs=2)[1],
        m.Clip(free, m.const(-5), m.const(4)),
        m.Mod(free, m.const(5)),
        m.CumSum(m.Cast(m.Greater(free, m.const(0)), to=7), m.const(0)),
    ]
    module = m.check(*(m.Gather(m.weight(5), indices) for indices in safe))
    assert internals(module).plan.status is None


def test_the_checks_of_a_long_chain_share_kernels():
    m = Model()
    tokens, table, state = m.input(value=np.arange(48) % 5), m.weight(5, 3), m.input(3)
    for turn in range(48):
        row = m.Gather(table, m.Gather(tokens, m.const(turn)), name=f"turn{turn}")
        state = m.Tanh(m.Add(state, row))
    module = clmlc.compile(m.proto(state))
    assert len(module.steps) < 24
    m.feeds["x0"][[9, 30]] = 5
    with pytest.raises(clmlc.RunError, match="'turn9'"):
        module.run(m.feeds)


def test_checks_share_one_launch_and_survive_offloading(monkeypatch):
    m = Model()
    first, second = (m.Gather(m.weight(3, 4), m.input(value=[[0, 2]])) for _ in range(2))
    assert len(m.check(m.Add(first, second)).steps) == 2
    monkeypatch.delenv("CLMLC_CLML", raising=False)
    y = m.conv(m.Reshape(first, m.ints(1, 2, 2, 2)), 2, 4)
    offloaded = clmlc.partition_for_clml(m.proto(y), keep_small_regions=True)
    module = clmlc.compile(offloaded)
    assert "clml" in {step.backend for step in module.steps}
    with pytest.warns(clmlc.ClmlcWarning), pytest.raises(clmlc.RunError, match="gather"):
        module.run({**m.feeds, "x0": [[0, 3]]})


@pytest.mark.parametrize("needs", ["ones", "zeros", "more"])
def test_the_tools_draw_inputs_that_the_model_takes(needs):
    m = Model()
    x = m.input(value=np.zeros(9, np.int64))
    if needs == "ones":
        y = m.Div(m.ints(6), x)
    else:
        y = m.Gather(m.weight(1), m.Sub(x, m.const(5 * (needs == "more"))))
    for tool in (clmlc.verify, lambda model: clmlc.profile(model, runs=1)):
        if needs == "more":
            with pytest.raises(clmlc.RunError, match=r"gather1.*--input"):
                tool(m.proto(y))
        else:
            assert tool(m.proto(y)).steps


TFLITE_OPS = {
    "GATHER": (4, lambda m, i: (m.weight(3, 5), i)),
    "GATHER_ND": (4, lambda m, i: (m.weight(3, 3), i)),
    "EMBEDDING_LOOKUP": (4, lambda m, i: (i, m.weight(3, 5))),
    "SCATTER_ND": (4, lambda m, i: (i, m.weight(5), m.const([3, 3, 5]))),
    "DIV": (1, lambda m, i: (m.const([-7, 9]), i)),
    "FLOOR_DIV": (1, lambda m, i: (m.weight(2), m.CAST(i))),
    "FLOOR_MOD": (1, lambda m, i: (m.const([-7, 9]), i)),
    "POW": (3, lambda m, i: (m.const([-7, 9]), i)),
}  # fmt: skip


def tflite_failures(m, output, node, numbers):
    path = m.save(output)
    feeds = [{**m.feeds, "t0": np.int32([2, number])} for number in numbers]
    reference = lambda given: tflite_builder.litert_outputs(path, given)  # noqa: E731
    return agree(clmlc.compile(path), reference, feeds, node)


@pytest.mark.parametrize("op_type", TFLITE_OPS)
def test_tflite_ops_fail_where_litert_does(op_type, tmp_path):
    m, (failures, operands) = tflite_builder.Model(tmp_path / "m.tflite"), TFLITE_OPS[op_type]
    dtype = "int32" if op_type in ("DIV", "FLOOR_MOD", "POW") else "float32"
    given = operands(m, m.input(value=[2, 1], dtype="int32"))
    y = getattr(m, op_type)(*given, name="suspect", dtype=dtype)
    assert tflite_failures(m, y, "suspect", [n for n in NUMBERS if n < 2**31]) == failures


def test_a_tflite_branch_fails_only_when_it_is_taken(tmp_path):
    m = tflite_builder.Model(tmp_path / "m.tflite")
    indices, types = m.input(value=[2, 1], dtype="int32"), [((2,), "int32")]
    unsafe = m.subgraph(types, lambda i: [m.GATHER(m.weight(3), i, name="inner")])
    safe = m.subgraph(types, lambda i: [m.CAST(i)])
    largest = m.REDUCE_MAX(indices, m.const([0]), dtype="int32")
    branches = tflite_builder.options("If", thenSubgraphIndex=unsafe, elseSubgraphIndex=safe)
    y = m.IF(m.LESS(largest, m.const(4), dtype="bool"), indices, options=branches)
    assert tflite_failures(m, y, "inner", [3, 4, 1]) == 1


def _branching(torch, x, i):
    return torch.cond(i[1] < 3, lambda: x.index_select(0, i), lambda: x[:2] * 2)


def _asserting(torch, x, i):
    torch._assert_async((i < 3).all(), "too large")
    torch._check(i[1].item() + 1 >= 0)
    return x + 1


def _cross_entropies(torch, x, i):
    loss, given = torch.nn.functional.binary_cross_entropy, (i / 2, x[0, :2] - 1)
    return loss(*given, x[1, :2], reduction="none") + loss(*given) + loss(*given, reduction="sum")


TORCH_OPS = {
    "binary_cross_entropy": (5, _cross_entropies),
    "embedding": (5, lambda t, x, i: t.nn.functional.embedding(i, x)),
    "embedding_bag": (5, lambda t, x, i: t.nn.functional.embedding_bag(i[None], x)),
    "index": (3, lambda t, x, i: x[i, i] + x[i].sum(1)),
    "index_select": (5, lambda t, x, i: x.index_select(1, i)),
    "gather": (5, lambda t, x, i: x.gather(1, i[None])),
    "scatter": (5, lambda t, x, i: x.scatter_add(1, i[None], x)),
    "index_put": (3, lambda t, x, i: x.index_put((i,), x[:2], accumulate=True)),
    "index_add": (5, lambda t, x, i: x.index_add(1, i, x[:, :2], alpha=3)),
    "index_copy": (5, lambda t, x, i: x.index_copy(0, i[1:], x[:1] * 2)),
    "index_fill": (3, lambda t, x, i: x.index_fill(1, i, 7) + x.index_fill(0, i[1], x[0, 0])),
    "one_hot": (5, lambda t, x, i: t.nn.functional.one_hot(i, 3)),
    "max_unpool": (4, lambda t, x, i: t.nn.functional.max_unpool1d(x[:2, :1], i[:, None], 4)),
    "masked_scatter": (3, lambda t, x, i: x[0].masked_scatter(t.arange(3) < i[1], x[1, :1])),
    "remainder": (1, lambda t, x, i: 7 % i + t.div(-i, i, rounding_mode="trunc")),
    "assert": (4, _asserting),
    "index_select_in_cond": (3, _branching),
}
QUICK_TORCH_OPS = ("embedding", "one_hot", "index_fill", "assert", "index_select_in_cond")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK_TORCH_OPS else pytest.mark.slow) for n in TORCH_OPS],
)
def test_pytorch_ops_fail_where_pytorch_does(name):
    torch = pytest.importorskip("torch")
    failures, function = TORCH_OPS[name]

    class Network(torch.nn.Module):
        def forward(self, x, i):
            return function(torch, x, i)

    def reference(given):
        return {"output": Network()(*map(torch.from_numpy, given.values())).numpy()}

    x = np.random.default_rng(0).uniform(1, 2, (3, 3)).astype(np.float32)
    module = clmlc.compile(Network(), example_inputs=(torch.from_numpy(x), torch.tensor([2, 1])))
    feeds = [{"x": x, "i": np.int64([2, number])} for number in NUMBERS]
    assert agree(module, reference, feeds, name.removesuffix("_in_cond")) == failures


def test_a_built_graph_fails_as_numpy_does():
    x, i = ir.var("x", (3,), "int32"), ir.var("i", (2,), "int32")
    clamped = ir.take(x, ir.minimum(ir.maximum(i, 0), 2))
    function = ir.Function([x, i], [ir.named(ir.take(x, i), "lookup") / i, clamped])
    module = clmlc.compile(function)
    for run in (module.run, lambda feeds: ir.interpret(function, feeds)):
        with pytest.raises(clmlc.RunError, match="'lookup'"):
            run({"x": [10, 20, 30], "i": [1, 3]})
        with pytest.raises(clmlc.RunError, match=r"'divide_0'.*zero"):
            run({"x": [10, 20, 30], "i": [1, 0]})
        assert run({"x": [10, 20, 30], "i": [-3, 2]})["output_0"].tolist() == [-3, 15]
    assert len(import_model(function).status.faults) == 2
    with pytest.raises(clmlc.ModelError, match=r"'lookup'.*out of range"):
        clmlc.compile(function, params={"i": [1, 3]})


@pytest.mark.needs("cc")
def test_the_c_interface_reports_failures_and_lengths(tmp_path):
    m = Model()
    boxes = m.const([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]], "float32")
    scores = m.Gather(m.const([[[0.1, 0.8, 0.9]]], "float32"), m.input(value=[0, 1, 2]), axis=2)
    limits = m.const([0.5], "float32"), m.const([0.5], "float32")
    rows = m.NonMaxSuppression(boxes, scores, m.ints(3), *limits)
    clmlc.compile(m.proto(m.Transpose(rows))).save(tmp_path / "m.clmlc")
    c_programs.succeed(c_programs.sanitized(C_TESTS / "status.c"), tmp_path / "m.clmlc")
