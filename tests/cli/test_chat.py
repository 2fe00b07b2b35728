"""`clmlc chat`, on a tiny model."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from clmlc import Error, InputError, ModelError, OptionError
from clmlc.cli import app
from clmlc.llm import ContextFullError
from clmlc.runtime.module import Module
from clmlc.text import escape_controls
from tests.support.chat_models import (
    CONTEXT,
    expected_answer,
    saved_model,
    with_attachments,
    write_model,
)
from tests.support.processes import run_python
from tests.support.vocabularies import sentencepiece

GREEDY = "--temperature", "0", "--max-tokens", "6"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saved_model(tmp_path_factory.getbasetemp())


def chat(*arguments, typed=None):
    return CliRunner().invoke(app, ["chat", *map(str, arguments)], typed)


def shown(*turns):
    return escape_controls(expected_answer(turns, 6)) + "\n"


def saying(text, saved, folder):
    """Each token of this copy decodes to `text`."""
    definition = json.loads(sentencepiece().to_str())
    definition["decoder"] = {"type": "Replace", "pattern": {"Regex": r"[\s\S]+"}, "content": text}
    changes = {"tokenizer.json": json.dumps(definition).encode()}
    return with_attachments(saved, folder / "saying.clmlc", changes)


def test_one_answer_alone_goes_to_stdout(saved, device):
    result = chat(saved, "--prompt", "Hello", "--system", "the user", *GREEDY)
    assert (result.exit_code, result.stdout) == (0, shown("the user", "Hello"))
    assert "6 tokens, cut at --max-tokens" in result.stderr
    assert "tokens/s" in result.stderr
    assert ("not an Adreno" in result.stderr) == (device.kind != "adreno")


def test_a_folder_is_compiled_for_the_device_at_hand(tmp_path, monkeypatch):
    from clmlc.llm import loading

    targets, real = [], loading.compiled_once
    monkeypatch.setattr(
        loading, "compiled_once", lambda s, o: targets.append(o["target"]) or real(s, o)
    )
    flags = "--context", CONTEXT, "--precision", "float32", "--prompt", "a"
    assert chat(write_model(tmp_path), *flags, *GREEDY).stdout == shown("a")
    assert targets == ["opencl"]


def test_the_flags_of_sampling(saved):
    def drawn(*flags):
        return chat(saved, "--prompt", "a", "--max-tokens", 6, "--temperature", 3, *flags).stdout

    assert drawn("--seed", 1) == drawn("--seed", 1) != drawn("--seed", 2)
    assert drawn("--top-k", 1) == drawn("--top-p", 1e-6) == shown("a")


@pytest.mark.needs("cc")
@pytest.mark.parametrize("link", ["native", "adb"])
def test_in_the_c_runtime(saved, desk, link, monkeypatch):
    desk.plug()
    links, run = set(), Module.run
    monkeypatch.setattr(Module, "run", lambda m, x: links.add(m.device.link) or run(m, x))
    assert chat(saved, "--device", link, "--prompt", "Hello", *GREEDY).stdout == shown("Hello")
    assert [used.partition(":")[0] for used in links] == [link]


def test_piped_lines_are_turns(saved):
    result = chat(saved, *GREEDY, typed="\ufeffé\r\rthe\r\n".encode())
    assert result.stdout == shown("é") + shown("é", expected_answer(["é"], 6), "the")
    assert chat(saved, "--prompt", "-", *GREEDY, typed=b"a\r\nthe\r\n").stdout == shown("a\nthe")


def test_a_model_cannot_drive_the_terminal(saved, tmp_path):
    result = chat(saying("\x1b[2J\r\x9b\n", saved, tmp_path), "--prompt", "a", *GREEDY)
    assert set(result.stdout.splitlines()) == {r"\x1b[2J\r\x9b", ""}


def test_mistakes(saved, tmp_path):
    plain = with_attachments(saved, tmp_path / "plain.clmlc", {"chat_template.jinja": None})
    for arguments, typed, error, message in [
        ([tmp_path / "absent.gguf", "--top-p", 2], None, OptionError, "top_p must"),
        ([tmp_path / "absent.gguf"], None, Error, "absent.gguf"),
        ([plain], b"", ModelError, "no chat template"),
        ([saved], "é".encode("utf-16"), InputError, "neither UTF-8"),
        ([saved], b"\1" * CONTEXT, ContextFullError, "is full"),
    ]:
        result = chat(*arguments, typed=typed)
        assert isinstance(result.exception, error)
        assert message in str(result.exception)
        assert result.stdout == ""


def test_ctrl_c_ends_a_single_answer_after_its_run(saved, monkeypatch):
    def interrupted(self, inputs, run=Module.run):
        signal.raise_signal(signal.SIGINT)
        return run(self, inputs)

    monkeypatch.setattr(Module, "run", interrupted)
    result = chat(saved, "--prompt", "a")
    assert (result.exit_code, result.stdout, result.stderr) == (
        130,
        "\n",
        "[0 tokens, cancelled]\n",
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_an_ascii_locale(saved, tmp_path):
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    result = run_python("-m", "clmlc", "chat", saved, "--prompt", "é😀", *GREEDY, **locale)
    assert result.stdout == shown("é😀").encode("ascii", "backslashreplace").decode()


# Each run waits, so that Ctrl-C falls inside an answer.
SLOWLY = """
import time
from clmlc.cli import main
from clmlc.runtime.module import Module

run = Module.run
Module.run = lambda module, inputs: time.sleep(0.05) or run(module, inputs)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--device", "native"), marks=pytest.mark.needs("cc"))]
)
def test_on_a_terminal(saved, tmp_path, flags):
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-c", SLOWLY, "chat", saying("la ", saved, tmp_path), *flags]
    process = subprocess.Popen([*command, "--top-k=1"], stdin=theirs, stdout=theirs, stderr=theirs)

    def until(*texts):
        seen = b""
        for text in texts:
            while text.encode() not in seen:
                assert select.select([ours], [], [], 120)[0], seen
                seen += os.read(ours, 4096)
            seen = seen.partition(text.encode())[2]

    try:
        until("Ctrl-D ends", "> ")
        os.write(ours, b"Hello\n")
        until("la ")
        process.send_signal(signal.SIGINT)
        until("cancelled", "> ")
        os.write(ours, b"x" * CONTEXT + b"\n")
        until("is full", "a new conversation", "> ")
        os.write(ours, b"Hello\n")
        until("la ", "is full", "> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
