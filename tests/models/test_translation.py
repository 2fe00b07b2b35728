"""The example that translates with t5-small, against the model's own `generate`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.sweeps import HEAVY

pytestmark = HEAVY
pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

EXAMPLE, MODEL = Path(__file__).parents[2] / "examples" / "translate.py", "google-t5/t5-small"
TEXTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: When the rain had stopped, the children ran down to the river, "
    "where their grandfather was mending an old boat that nobody had used for twenty years.",
    "translate English to Romanian: How much does a ticket to the museum cost?",
    "translate English to German: Yes.",
]


def example(*texts):
    return subprocess.run([sys.executable, EXAMPLE, *texts], capture_output=True, text=True)


def test_it_gives_the_greedy_tokens():
    model = transformers.T5ForConditionalGeneration.from_pretrained(MODEL)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for text in TEXTS:
        given = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**given, do_sample=False, num_beams=1, max_new_tokens=64)
        expected.append(tokenizer.decode(tokens[0], skip_special_tokens=True))
    done = example(*TEXTS)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == expected
    assert "Warning" not in done.stderr


def test_it_refuses_a_text_that_is_too_long():
    done = example(TEXTS[0], TEXTS[1] * 2)
    assert (done.returncode, done.stdout) == (1, "")
    assert "more than 64 tokens" in done.stderr
