"""Reading a `.pt2` runs no code from it. Each payload here would only touch a marker file."""

import collections
import dataclasses
import io
import json
import pickle
import zipfile

import numpy as np
import pytest

import clmlc
from clmlc.frontends import import_model
from clmlc.ir import interpret
from clmlc.testing import assert_close
from tests.support.pytorch import nn, torch

Pair = collections.namedtuple("Pair", "low high")
GRAPH, SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"
SHAPES = {"x": (6, 3)}
pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"fc-1": nn.Linear(3, 3)})
        self.layers["fc-1"].weight.data = torch.randn(3, 3).T
        self.offset = torch.arange(3.0)

    def forward(self, x, mode="a"):
        y = self.layers["fc-1"](x) + self.offset
        y = y * 2 if x.shape[0] % 2 == 0 else y
        return {"y": torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))}


def saved(program):
    stream = io.BytesIO()
    torch.export.save(program, stream)
    with zipfile.ZipFile(stream) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def original():
    model, dynamic = Model(), {"x": {0: torch.export.Dim.AUTO}, "mode": None}
    program = torch.export.export(model, (torch.ones(4, 3),), {"mode": "a"}, dynamic_shapes=dynamic)
    return model, saved(program)


class File:
    def __init__(self, model, members, folder):
        self.model, self.members, self.marker = model, dict(members), folder / "marker"
        self.path = folder / "m.pt2"
        self.code = f"open(bytes({list(bytes(self.marker))}), chr(119)).close()"
        self.json = {name: json.loads(members[name]) for name in (GRAPH, WEIGHTS, CONSTANTS)}
        self.module = self.json[GRAPH]["graph_module"]
        self.call = self.module["module_call_graph"][0]["signature"]

    def __reduce__(self):
        return exec, (self.code,)

    def pickled(self):
        stream = io.BytesIO()
        torch.save(self, stream)
        return stream.getvalue()

    def write(self, old="", new=""):
        texts = {n: json.dumps(x).replace(old, new) for n, x in self.json.items()}
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, content in (self.members | texts).items():
                archive.writestr(f"m/{name}", content)
        return self.path

    def check_works(self):
        x = torch.randn(6, 3)
        (actual,) = interpret(import_model(self.write(), SHAPES), {"x": x.numpy()}).values()
        assert_close(actual, self.model(x)["y"].detach(), 1e-5)

    def check_refused(self, cause, *replacement):
        with pytest.raises(clmlc.ModelError, match=cause):
            import_model(self.write(*replacement), SHAPES)


@pytest.fixture
def file(original, tmp_path):
    file = File(*original, tmp_path)
    yield file
    assert not file.marker.exists()


def test_what_the_graph_does_not_need_is_never_run(file, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(file.code)
    monkeypatch.syspath_prepend(tmp_path)
    file.members[SAMPLES] = file.pickled()
    protocol, results = json.loads(file.call["out_spec"])
    results["type"] = "collections.defaultdict"
    results["context"] = {
        "default_factory_module": "planted",
        "default_factory_name": "f",
        "dict_context": [{"__enum__": True, "fqn": "planted:Keys", "name": "y"}],
    }
    file.call["out_spec"] = json.dumps([protocol, results])
    file.call["in_spec"] = file.call["in_spec"].replace("mode", f"a':{file.code},'b")
    file.call["forward_arg_names"][1] = f"mode={file.code}"
    text = {"as_string": f"'+str({file.code})+'"}
    file.module["signature"]["input_specs"][-1]["constant_input"]["value"] = text
    file.module["graph"]["inputs"][-1] = text
    file.check_works()
    assert clmlc.verify(file.path, shapes=SHAPES).ok


def test_the_payload_would_be_noticed(original, tmp_path):
    file = File(*original, tmp_path)
    torch.load(io.BytesIO(file.pickled()), weights_only=False)
    assert file.marker.exists()


@pytest.mark.parametrize(
    ("listing", "name"),
    [
        (WEIGHTS, "weight_9"),
        *((CONSTANTS, f"{x}_9") for x in ("tensor", "opaque_obj", "custom_obj")),
    ],
)
def test_pickled_weights_and_objects_are_refused(file, listing, name):
    next(iter(file.json[listing]["config"].values())).update(use_pickle=True, path_name=name)
    content = pickle.dumps(file, 2) if "obj" in name else file.pickled()
    file.members[f"{listing.rpartition('/')[0]}/{name}"] = content
    file.check_refused("pickled objects.*could run code")


def test_weights_in_one_pickle_are_read_only_if_they_are_plain(file):
    torch.save(file.model.state_dict(keep_vars=True), stream := io.BytesIO())
    file.members["data/weights/model.pt"] = stream.getvalue()
    file.check_works()
    file.members["data/weights/model.pt"] = file.pickled()
    file.check_refused("pickled objects")


def test_a_weight_without_data_is_not_taken_for_zeros(file):
    file.members["data/weights/weight_0"] = b""
    file.check_refused("holds no data")


@pytest.mark.parametrize("form", ["{}", "Max('{}', 1)", "Symbol('{}')", "Integer(1).n('{}')"])
def test_shapes_are_only_arithmetic(file, form):
    size = file.module["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]
    size["expr_str"] = form.format(file.code)
    file.check_refused("holds the shape")


def test_conditions_on_sizes_hold_and_are_only_arithmetic(file):
    with pytest.raises(clmlc.ModelError, match=r"exported for sizes where.*% 2"):
        import_model(file.write(), {"x": (5, 3)})
    file.json[GRAPH]["guards_code"].append(file.code)
    file.check_refused("no arithmetic on sizes")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("x", "x={}"),
        ("linear", "_ = {}; linear"),
        ("true_graph_0", 'a\\", {}) #'),
        ("layers.fc-1.bias", 'layers.a\\", {}) #'),
        ("offset", "__class__.offset"),
        ("", "a={},b"),
    ],
)
def test_names_cannot_carry_code(file, name, form):
    file.check_refused("holds the name", f'"{name}"', f'"{form.format(file.code)}"')


@pytest.mark.parametrize(
    "target",
    [
        "torch.os.system",
        "_operator.call",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save.default",
        "torch.ops.debugprims.load_tensor.default",
        "torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch",
    ],
)
def test_only_tensor_ops_are_called(file, target):
    file.check_refused(f"a call of '{target}'", "torch.ops.aten.linear.default", target)


@pytest.mark.parametrize(
    ("member", "cause"),
    [("data/aotinductor/model/m.so", "machine code"), ("serialized_exported_program.json", "2.7")],
)
def test_other_kinds_of_package_are_refused(file, member, cause):
    file.members[member] = file.pickled()
    file.check_refused(cause)


def test_nested_arguments_and_results_with_dynamic_shapes(tmp_path):
    @dataclasses.dataclass
    class Result:
        pair: Pair
        absent: object = None
        resized: object = None

    class Nested(nn.Module):
        def forward(self, batch, *rest, gain, extra):
            a, b, c = batch["rows"][0], rest[0], extra
            assert len(a.shape) == 1 and a.shape[0] > b.shape[0] and c.shape[0] % 3 == 1
            with torch.no_grad():
                resized = nn.functional.interpolate(a[None, None], scale_factor=1.5)
            doubled = torch.vmap(torch.sin)(b[: a.shape[0] // 2]) * gain
            return Result(Pair(doubled, torch.cat([b, c]).view(1, -1)), resized=resized)

    pytree, auto = torch.utils._pytree, {0: torch.export.Dim.AUTO}
    pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")
    torch.export.register_dataclass(Result, serialized_type_name="tests.Result")
    a, b, c = torch.ones(8), torch.ones(6), torch.ones(4)
    sizes = {"batch": {"rows": [auto]}, "rest": (auto,), "gain": None, "extra": auto}
    arguments = ({"rows": [a]}, b), {"gain": 2, "extra": c}
    program = torch.export.export(Nested(), *arguments, dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "m.pt2")
    for kind in (Pair, Result):
        pytree._deregister_pytree_node(kind)
    inputs = {"batch_rows_0": torch.randn(9), "rest_0": torch.randn(5), "extra": torch.randn(7)}
    shapes = {name: x.shape for name, x in inputs.items()}
    function = import_model(tmp_path / "m.pt2", shapes)
    outputs = interpret(function, {name: x.numpy() for name, x in inputs.items()})
    a, b, c = inputs.values()
    expected = Nested()({"rows": [a]}, b, gain=2, extra=c)
    assert list(outputs) == ["pair_low", "pair_high", "resized"]
    for actual, wanted in zip(outputs.values(), (*expected.pair, expected.resized), strict=True):
        assert_close(actual, np.asarray(wanted), 1e-6)
    for wrong in ({"extra": (6,)}, {"rest_0": (11,)}):
        with pytest.raises(clmlc.ModelError, match="exported for sizes where"):
            import_model(tmp_path / "m.pt2", shapes | wrong)
