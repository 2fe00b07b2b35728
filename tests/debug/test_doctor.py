"""`clmlc.doctor`, its self-test, and disabling a template."""

import json

import onnx
import pytest

import clmlc
from clmlc.backends.opencl.templates import ESSENTIAL_TEMPLATES, TEMPLATES, UNPACKING
from clmlc.compiler import pipeline
from clmlc.debug import clml_check, integer_check, self_test
from tests.support.miscompiling import miscompile, replacing_in_kernels
from tests.support.onnx_builder import Model
from tests.support.packed_layers import packed, words_of
from tests.support.processes import run_cli
from tests.support.small_models import residual_block
from tests.support.sweeps import one_in


def only(monkeypatch, *names, dtypes=()):
    monkeypatch.setattr(self_test, "ARITHMETIC", dtypes)
    monkeypatch.setattr(self_test, "TEMPLATES", [t for t in TEMPLATES if t.name in names])
    if UNPACKING not in names:
        monkeypatch.setattr(self_test, "_OF_MANY_TEMPLATES", {})
    monkeypatch.setattr(self_test, "TOLERANCES", {"float32": 1e-5})


@pytest.mark.portable
def test_it_names_the_device_and_why(device, tmp_path):
    result = run_cli("doctor", "--json", "-o", tmp_path / "report", CLMLC_DEVICE=device.platform)
    report = json.loads(result.stdout)
    assert report == json.loads((tmp_path / "report").read_text())
    chosen = report["devices"][report["chosen"]]
    assert (result.returncode, chosen["name"]) == (0, device.name)
    assert set(chosen["extensions"]) == device.extensions
    assert "CLMLC_DEVICE" in report["why"] and "shim" in report["clml"]


def test_no_device_is_a_finding_with_a_remedy(tmp_path):
    result = run_cli("doctor", OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES="", CLMLC_DEVICE="")
    assert (result.returncode, result.stderr) == (1, "")
    assert "No OpenCL device" in result.stdout and "pip install" in result.stdout
    assert "matches 'abacus'" in clmlc.doctor("abacus").problems[0]


@pytest.mark.needs("cc")
@pytest.mark.usefixtures("simulator")
def test_self_test_in_the_c_runtime_with_clml(monkeypatch):
    only(monkeypatch, "pool", dtypes=["int64"])
    monkeypatch.setattr(clml_check, "FORMS", dict(list(clml_check.FORMS.items())[:2]))
    result = clmlc.doctor("native", self_test=True)
    assert result.ok and result.devices[result.chosen]["link"] == "native"
    assert "It works" in result.clml
    assert [check.backend for check in result.checks] == ["opencl"] * 3 + ["clml"] * 6


def test_self_test_blames_only_the_miscompiled_template(monkeypatch):
    only(monkeypatch, "pool", "generic")
    miscompile(monkeypatch, "pool")
    monkeypatch.setattr(self_test, "generate", pipeline.generate)
    result = clmlc.doctor(self_test=True)
    assert [(c.name, c.scope) for c in result.checks if c.problem] == [("pool", "texture")]
    assert not result and "--disable-template pool" in str(result)


@one_in(
    3,
    "right, wrong",
    [
        ("lifted_code(words.w,", "lifted_code(words.z,"),
        ("", ""),
        ("0.0009765625f", "0.0f"),
        (", 65280U,", ", 32512U,"),
        (", 61440U,", ", 28672U,"),
    ],
)
def test_self_test_checks_unpacking(monkeypatch, right, wrong):
    only(monkeypatch, UNPACKING)
    monkeypatch.setattr(self_test, "generate", replacing_in_kernels(right, wrong))
    result = clmlc.doctor(self_test=True)
    assert [bool(check.problem) for check in result.checks] == [right != wrong] * 2
    assert ("--disable-template unpacking" in str(result)) == (right != wrong)


def test_without_unpacking_the_weights_are_floats():
    m = Model()
    y = m.MatMul(m.input(1, 70), packed(m, (70, 9), 0, 1, "int4 blocks"))
    assert words_of(m.check(y))
    assert not words_of(m.check(y, disabled_templates=["unpacking"]))


@pytest.mark.portable
def test_self_test_finds_integers_exact(monkeypatch):
    only(monkeypatch, dtypes=integer_check.ARITHMETIC)
    result = clmlc.doctor(self_test=True)
    assert result.ok, str(result)
    assert {c.scope: c.error for c in result.checks} == {"int64": 0, "int8": 0, "uint8": 0}


@one_in(
    3,
    "dtype, op, right, wrong",
    [
        ("int64", "", "(ulong)", "(uint)"),
        ("int64", "take", " * (ulong)", " * (uint)"),
        ("int64", "divide", " / ", " / (int)"),
        ("int64", "sum", "long total", "int total"),
        ("int8", "", "const char", "const uchar"),
        ("int8", "max_pool2d", "const char t", "const int t"),
        ("int8", "cast", "(float)", "(float)(uchar)"),
        ("uint8", "", "const uchar t", "const int t"),
    ],
)
def test_self_test_reports_wrong_integers(monkeypatch, dtype, op, right, wrong):
    only(monkeypatch, dtypes=[dtype])
    monkeypatch.setattr(pipeline, "generate", replacing_in_kernels(right, wrong, op))
    result = clmlc.doctor(self_test=True)
    assert not result and result.checks[0].error > 0
    (problem,) = result.problems
    assert f"Its {dtype} arithmetic is wrong" in problem and "update the driver" in problem


@one_in(3, "template", TEMPLATES, ids=lambda template: template.name)
def test_each_template_has_a_layer_and_a_substitute(template):
    assert self_test._error_of(template, True, "float32", None) < 1e-5
    function = self_test.layer_for(template)
    if template.name != "suppression":
        halves = clmlc.compile(function, precision="float16").tensors
        assert all(t.storage == "float16" for t in halves if t.role.name == "ACTIVATION")
    if template.name in ESSENTIAL_TEMPLATES:
        with pytest.raises(clmlc.OptionError, match="cannot be disabled"):
            clmlc.compile(function, disabled_templates=[template.name])
        return
    module = clmlc.testing.build_run_compare(function, disabled_templates=[template.name])
    assert template.name not in {step.template for step in module.steps}


def test_an_unknown_template_is_an_error(tmp_path):
    m, y = residual_block()
    with pytest.raises(clmlc.OptionError, match="Did you mean 'winograd'"):
        clmlc.compile(m.proto(y), disabled_templates=["winograde"])
    onnx.save(m.proto(y), tmp_path / "m.onnx")
    for command in ("compile", "run", "bench", "profile", "verify"):
        result = run_cli(command, tmp_path / "m.onnx", "--disable-template", "generic")
        assert result.returncode == 1 and "cannot be disabled" in result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_whole_self_test():
    result = clmlc.doctor(self_test=True)
    assert result.ok, str(result)
    assert len(result.checks) == 3 * (2 * (len(TEMPLATES) + 1) + len(clml_check.FORMS)) + 3
