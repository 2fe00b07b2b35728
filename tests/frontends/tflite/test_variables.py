"""Resource variables, over consecutive runs of several signatures."""

import pytest
from flatbuffers import flexbuffers

import clmlc
from clmlc.debug.verification.litert import open_in_litert
from clmlc.frontends import import_model
from clmlc.frontends.tflite import from_tflite, signatures_of
from tests.frontends.tflite.streams import check, in_litert
from tests.support.comparing import assert_identical
from tests.support.tflite_builder import options

VECTOR, HANDLE, COUNT = ((5,), "float32"), ((), "resource"), ((), "int32")


def initialiser(m, **values):
    """Gives what adds the `CALL_ONCE` to a signature. `values` are functions that make tensors."""

    def body():
        for name, make in values.items():
            m.assign(m.handle(name), make())
        return []

    once = options("CallOnce", initSubgraphIndex=m.subgraph([], body))
    return lambda: m.operator("CALL_ONCE", [], [], once)


def read(m, handle, shape=(5,), **fields):
    return m.READ_VARIABLE(handle, shape=shape, **fields)


def accumulate(m, handle, x):
    m.assign(handle, m.ADD(m.SIN(read(m, handle)), x))


def test_reads_and_assignments_keep_their_order(m):
    initialiser(m, a=lambda: m.COS(m.weight(5)), b=lambda: m.weight(5), n=lambda: m.const(3))()
    x, a, b, n = m.input(5), m.handle("a"), m.handle("b"), m.handle("n")
    old_a, old_b = read(m, a), read(m, b)
    m.assign(a, old_b)
    m.assign(b, old_a)
    accumulate(m, m.handle("a"), x)
    count = m.ADD(read(m, n, (), dtype="int32"), m.const(1), dtype="int32")
    m.assign(n, count)
    check(m, old_a, read(m, a), read(m, b), count)


def signatures(m):
    """`add` changes `total`, `peek` reads it and `put` assigns it. None changes `gain`."""
    once = initialiser(m, total=lambda: m.weight(5), gain=lambda: m.weight(5))
    once()
    accumulate(m, m.handle("total"), m.MUL(m.input(5), read(m, m.handle("gain"))))
    m.graph.outputs = [read(m, m.handle("total"))]
    m.sign("add", 0)

    def peek(x):
        once()
        return [m.MUL(read(m, m.handle("total")), x)]

    def put(x):
        once()
        m.assign(m.handle("total"), m.COS(x))
        return []

    m.sign("peek", m.subgraph([VECTOR], peek))
    m.sign("put", m.subgraph([VECTOR], put))
    return m.graph.outputs


def test_signatures_share_a_variable(m):
    check(m, *signatures(m), keys=["peek", "add", "add", "peek", "put", "peek", "add"])


def test_each_signature_declares_only_what_it_does(m):
    path = m.save(*signatures(m))
    functions = {name: from_tflite(path, {}, {}, name) for name in signatures_of(path).names}
    assert {
        name: (list(f.state), f.state["total"].update, [param.name for param in f.params[1:]])
        for name, f in functions.items()
    } == {
        "add": (["total"], "total/next", ["total"]),
        "peek": (["total"], None, ["total"]),
        "put": (["total"], "total/next", []),
    }


def test_a_variable_needs_no_initial_value(m):
    m.assign(m.handle("v", "one"), m.SIN(x := m.input(5)))
    m.assign(m.handle("v", "two"), m.COS(x))
    m.graph.outputs = [m.NEG(x)]
    m.sign("put", 0)
    body = lambda: [read(m, m.handle("v", container)) for container in ("one", "two")]  # noqa: E731
    m.sign("get", m.subgraph([], body))
    check(m, *m.graph.outputs, keys=["put", "get"] * 2)


def positive(m, x, place):
    element = m.SLICE(x, m.const([place]), m.const([1]), shape=(1,))
    return m.GREATER(element, m.const(0, "float32"), dtype="bool", shape=(1,))


def test_only_the_branch_that_is_taken_assigns(m):
    initialiser(m, a=lambda: m.weight(5), b=lambda: m.weight(5))()

    def branch(x, handle, place, then, otherwise):
        indices = [m.subgraph([HANDLE, VECTOR], body) for body in (then, otherwise)]
        settings = options("If", thenSubgraphIndex=indices[0], elseSubgraphIndex=indices[1])
        return m.IF(positive(m, x, place), handle, x, options=settings, shape=(5,))

    def adds(handle, x):
        accumulate(m, handle, x)
        return [read(m, handle)]

    def sets_the_other(handle, x):
        m.assign(m.handle("b"), x)
        return [read(m, handle)]

    def nested(handle, x):
        return [branch(x, handle, 1, sets_the_other, lambda _, y: [m.NEG(y)])]

    x, a = m.input(5), m.handle("a")
    used = branch(x, a, 0, adds, nested)
    branch(x, m.handle("b"), 2, lambda _, y: [m.NEG(y)], adds)
    check(m, used, read(m, a), read(m, m.handle("b")), keys=["main"] * 12)


def test_loops_and_composites_assign_through_their_arguments(m):
    initialiser(m, total=lambda: m.weight(5), gain=lambda: m.weight(5))()

    def turn(n, total, gain, x):
        accumulate(m, total, m.MUL(x, read(m, gain)))
        return [m.ADD(n, m.const(1), dtype="int32"), total, gain, x]

    def composed(x):
        accumulate(m, m.handle("total"), x)
        return [m.NEG(x)]

    types = [COUNT, HANDLE, HANDLE, VECTOR]
    test = m.subgraph(types, lambda n, *_: [m.LESS(n, m.const(3), dtype="bool")])
    loop = options("While", condSubgraphIndex=test, bodySubgraphIndex=m.subgraph(types, turn))
    x, total, dtypes = m.input(5), m.handle("total"), [dtype for _, dtype in types]
    m.WHILE(m.const(0), total, m.handle("gain"), x, options=loop, dtypes=dtypes)
    inner = m.subgraph([VECTOR], composed)
    fields = {"decompositionSubgraphIndex": inner, "compositeAttributes": flexbuffers.Dumps({})}
    call = options("StableHLOComposite", name="own", **fields)
    m.STABLEHLO_COMPOSITE(x, options=call)
    check(m, read(m, total))
    assert list(import_model(m.path).state) == ["total"]


def test_a_quantised_variable_keeps_its_integers(m):
    stored = {"dtype": "int8", "grid": (0.1, -9)}
    initialiser(m, last=lambda: m.weight(5, low=-99, high=99, **stored))()
    old = read(m, handle := m.handle("last"), **stored)
    m.assign(handle, m.input(5, **stored))
    check(m, old, m.DEQUANTIZE(old))


def test_state_gives_way_to_the_names_of_inputs_and_outputs(m):
    initialiser(m, x=lambda: m.weight(5), y=lambda: m.weight(5))()
    x = m.input(5, name="x")
    for name in "xy":
        accumulate(m, m.handle(name), x)
    check(m, m.SUB(read(m, m.handle("x")), read(m, m.handle("y")), name="y/next"))


def test_what_state_cannot_do_is_refused(m):
    once = initialiser(m, grows=lambda: m.weight(5))
    x, grows = m.input(5), m.handle("grows")
    m.assign(grows, m.CONCATENATION(read(m, grows), x, options=options("Concatenation")))
    m.assign(m.const(0), x)
    outputs = [read(m, m.handle("unset")), m.NEG(grows, dtype="int32"), grows]
    m.assign(grows, x)
    once()
    with pytest.raises(clmlc.ModelError) as caught:
        import_model(m.save(*outputs))
    causes = ["keeps its type", "one VAR_HANDLE", "'unset' a value", "take or give a resource"]
    causes += ["must come before", "It is a resource"]
    for cause, line in zip(causes, str(caught.value).splitlines()[1:-1], strict=True):
        assert cause in line


@pytest.mark.parametrize("key", ["add", "peek"])
def test_the_reference_starts_each_stream_from_the_initial_state(m, key):
    path, runs = m.save(*signatures(m)), in_litert(m, [key] * 3)
    for _ in range(2):
        run = open_in_litert(path, key)
        for _, feeds, expected in runs:
            assert_identical(run(feeds), expected)
