"""The manual's examples run, on the small files in conftest.py."""

import re
import shlex
import subprocess

import numpy as np
import onnx
import pyopencl as cl
import pytest
import scipy.sparse
import typer.main
from typer.testing import CliRunner

import clmlc
from clmlc import ir
from clmlc.cli import app
from tests.manual.pages import USER_PAGES, blocks, read
from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore::clmlc.ClmlcWarning"),
]

# A command that holds one of these is only parsed. Other programs' commands are not checked.
ONLY_PARSED = {
    "--device adb": "needs a phone",
    "--calibration": "needs that phone's file",
    "--sdk": "needs Qualcomm's SDK",
    "--scheduler": "needs a cluster",
    "demo": "downloads a model",
    "HuggingFaceTB/": "downloads a model",
    "en_US-ljspeech": "needs a downloaded voice",
    "adreno-setup": "downloads Mesa",
    "--adreno": "needs that download",
    "CLMLC_CLML=simulator": "builds the simulator, which takes seconds",
}
# Blocks in these languages are not run.
NOT_RUN = {
    "": "is a message or a file's content",
    "xml": "needs Android's tools",
    "kotlin": "is for Gradle, or else is run by tests/android/test_manual.py",
    "cmake": "needs Android's tools",
}
SHORTER = {"seconds=120": "seconds=0.1", "HuggingFaceTB/SmolLM2-135M-Instruct": "./chat-model"}


def examples(*languages):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in USER_PAGES
        for number, (language, code) in enumerate(blocks(read(page)), 1)
        if language in languages
    ]


def variables():
    """What the examples take for granted."""
    array = np.ones((1, 3, 224, 224), np.float32)
    context = clmlc.workspace().context
    return {
        **{"clmlc": clmlc, "ir": ir, "np": np, "onnx": onnx},
        **{"array": array, "first": array, "second": 2 * array, "inputs": {"x": array}},
        "model": "model.onnx",
        "module": clmlc.load("model.clmlc"),
        "frames": np.zeros((1, 720, 640), np.uint8),
        "sequences": np.ones((2, 1, 4), np.float32),
        "scipy_matrix": scipy.sparse.eye(4, dtype=np.float32, format="csr"),
        "rows": ir.var("rows", shape=(2, 4)),
        "queue": cl.CommandQueue(context),
        "frame": cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array),
        "mask": cl.Buffer(context, cl.mem_flags.READ_WRITE, array.nbytes),
    }


def torch_variables():
    torch = pytest.importorskip("torch")

    class LanguageModel(torch.nn.Module):
        def forward(self, input_ids, attention_mask=1, use_cache=True):
            return input_ids * attention_mask

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.relu()

    model, x, ids = Model(), torch.ones(2, 3, 224, 224), torch.ones(1, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, "model.pt2")
    return {
        **{"torch": torch, "model": model, "x": x},
        **{"language_model": LanguageModel(), "ids": ids, "mask": ids.clone()},
    }


def run_python(code):
    names = variables() | (torch_variables() if "torch" in code else {})
    for slow, quick in SHORTER.items():
        code = code.replace(slow, quick)
    exec(code, names)
    for test in re.findall(r"^def (test_\w+)", code, re.MULTILINE):
        names[test]()


def run_shell(code):
    """Parses each of clmlc's commands, and runs those that it can."""
    for line in re.split(r"\n|&&", code.replace("\\\n", " ")):
        if not (found := re.match(r"[$ ]*((?:\w+=\S+ )*)(?:\S*/)?clmlc (.*)", line)):
            continue
        arguments = shlex.split(found[2], comments=True)
        command, rest = typer.main.get_command(app), list(arguments)
        while hasattr(command, "commands"):
            command = command.commands[rest.pop(0)]
        command.make_context("clmlc", rest)
        if not any(word in found[1] + shlex.join(arguments) for word in ONLY_PARSED):
            settings = dict(setting.split("=") for setting in found[1].split())
            result = CliRunner().invoke(app, arguments, env=settings, catch_exceptions=False)
            assert result.exit_code == 0, result.output


def compile_c(code):
    given = "clmlc_module *module, float *image, float *scores, float *boxes"
    source = f"#include <clmlc.h>\n#include <stdio.h>\nvoid example({given}) {{{{\n{code}}}}}"
    flags = ["-std=c11", "-fsyntax-only", "-Werror", f"-I{ROOT / 'runtime' / 'include'}"]
    subprocess.run(["cc", *flags, "-xc", "-"], input=source, text=True, check=True)


@pytest.mark.parametrize("code", examples("python"))
def test_python_runs(code):
    run_python(code)


@pytest.mark.parametrize("code", examples("sh", "console"))
def test_commands_run(code):
    run_shell(code)


@pytest.mark.needs("cc")
@pytest.mark.parametrize("code", examples("c"))
def test_c_compiles(code):
    compile_c(code)


def test_no_block_is_passed_over_in_silence():
    languages = {language for page in USER_PAGES for language, _ in blocks(read(page))}
    assert languages - {"python", "sh", "console", "c"} == NOT_RUN.keys()


@pytest.mark.parametrize(
    ("run", "code", "message"),
    [
        (run_python, "clmlc.compile('model.onnx', precison='float16')", "precison"),
        (run_python, "def test_it():\n    assert False, 'was called'", "was called"),
        (run_shell, "true && .venv/bin/clmlc demos", "demos"),
        (run_shell, "A=1 clmlc run model.onnx --device adb \\\n --inputs in.npz", "--inputs"),
        (run_shell, "$ clmlc compile model.onnx --precision half", "half"),
        pytest.param(compile_c, "clmlc_run(module, 0);", "cc", marks=pytest.mark.needs("cc")),
    ],
)
def test_a_wrong_example_fails(run, code, message):
    with pytest.raises(Exception, match=message):
        run(code)
