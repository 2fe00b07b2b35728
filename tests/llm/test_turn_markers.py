"""What a compile finds of a chat template. tests/android renders the markers."""

import sys

import pytest
import tokenizers

import clmlc
from clmlc.frontends.language import turn_markers
from clmlc.prompts.markers import BLANKS
from tests.support.chat_models import OPTIONS, write_model
from tests.support.chat_templates import EACH, FAMILIES, fields_of, text_attachments
from tests.support.vocabularies import CHATML, NOT_FLAGGED, SPECIAL, byte_level, sentencepiece

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def found(template, make=byte_level):
    return fields_of(text_attachments(make(), template)["turn_markers"])


def test_a_compiled_model_has_them(saved):
    fields, ids = fields_of(clmlc.load(saved).attachments["turn_markers"]), sentencepiece()
    assert fields["start"] == ["<s><|im_start|>user\n"]
    assert fields["before_system"] == ["<s><|im_start|>system\n"]
    assert fields["after_system"] == fields["after_assistant"] == ["<|im_end|>\n<|im_start|>user\n"]
    assert fields["after_user"] == fields["prompt"] == ["<|im_end|>\n<|im_start|>assistant\n"]
    places = ["first_user", "user", "assistant", "system", "user_after_system"]
    assert all(fields[f"trim_{side}.{x}"] == [BLANKS] for side in ("start", "end") for x in places)
    assert fields["control"] == [f"{ids.token_to_id(x)} {x}" for x in SPECIAL + NOT_FLAGGED]
    assert fields["unknown"] == ["0"]
    assert fields["bytes"][0].split() == [str(ids.token_to_id(f"<0x{n:02X}>")) for n in range(256)]


def test_the_blanks_are_all_of_pythons():
    assert list(BLANKS) == [x for x in map(chr, range(sys.maxunicode + 1)) if not x.strip()]


TRAITS = {
    "default system": {
        "start": ["<|im_start|>system\nBe 100%% true.<|im_end|>\n<|im_start|>user\n"],
        "trim_start.user": None,
    },
    "system in the first turn": {
        "after_system": ["\n[/SYS]\n\n"],
        "trim_start.user_after_system": None,
        "trim_end.user_after_system": [BLANKS],
    },
    "system in the last turn": {"before_late_system": ["</s><|user|> "], "no_system": None},
    "no system": {
        "no_system": ["The model's chat template refuses these messages: Users only"],
        "before_system": None,
    },
    "dated": {"start": ["<s>It is %d %b %Y, %A %%.<|end|><s><|im_start|>user\n"]},
    "thinking": {
        "reasoning_end": ["</think>"],
        "after_reasoning": ["\n"],
        "no_thinking.prompt": ["<|im_end|>\n<|im_start|>assistant\n\n<think>\n\n</think>\n\n"],
    },
    "no empty lines": {"trim_start.assistant": ["\n"], "trim_end.assistant": None},
    "always thinking": {"after_reasoning": [""], "no_thinking.prompt": None},
    "switch in a message": {"reserved_system": ["/brief"], "reserved_user": None},
}


@pytest.mark.parametrize("family", TRAITS)
def test_what_sets_a_family_apart(family):
    fields = found(FAMILIES[family])
    assert {key: fields.get(key) for key in TRAITS[family]} == TRAITS[family]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for %}", "Cannot read the model's chat template"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages[-1].content }}", "each message once"),
        (EACH % "{{ loop.index }}. {{ m.content }}", "4. Zq04xJ5. Zq05xJ', where markers give"),
        (EACH % "{{ m.content | tojson }}", "In a trial"),
        (EACH % "{{ m.content[:5000] }}", "In a trial"),
        (EACH % "{{ m.content | replace('\\r\\n', '\\n') }}", "In a trial"),
        (EACH % "{{ m.content.strip(' \n') }}", "In a trial"),
        (EACH % "{{ m.content if loop.revindex < 9 }}", "In a trial"),
        ("{{ strftime_now('%e') }}" + CHATML, "the date as '%e'"),
        ("{{ strftime_now('%Y') | int - 1 }}" + CHATML, "In a trial"),
        ("{{ {'a': '<s>'} | string }}" + CHATML, "<s> in a way that counts as a message's"),
        ("\0" + CHATML, "U+0000"),
    ],
)
def test_a_template_that_markers_cannot_stand_for(template, reason):
    fields = found(template)
    assert list(fields) == ["error"]
    assert reason in fields["error"][0]


def test_only_what_differs_is_refused():
    dropped = found(EACH % "{{ '<s>' + m.content if m.role != 'system' }}")
    assert "system message once" in dropped["no_system"][0]
    skipped = found(EACH % "{{ '<s>' + m.content if m.content or m.role != 'user' }}")
    assert skipped["needs_text"] == ["user"]
    counted = found("{{ messages | length if enable_thinking is false }}" + CHATML)
    assert "In a trial" in counted["no_thinking.error"][0]
    cut = "m.content.split('</think>', 1)[-1] if loop.index is even else m.content"
    first_cut = found(EACH % f"<s>{{{{ {cut} }}}}")
    assert (first_cut["reserved_assistant"], first_cut.get("reasoning_end")) == (["</think>"], None)
    assert dropped["prompt"] == skipped["prompt"] == [""] != counted["prompt"]


def test_the_unknown_token_of_a_unigram():
    model = tokenizers.models.Unigram([("a", 0.0), ("<unk>", 0.0)], unk_id=1)
    assert found(CHATML, lambda: tokenizers.Tokenizer(model))["unknown"] == ["1"]


def reason_for(template):
    text = text_attachments(byte_level(), CHATML) | {"chat_template.jinja": template.encode()}
    with pytest.warns(clmlc.ClmlcWarning, match="An app cannot chat") as warned:
        (reason,) = fields_of(turn_markers.turn_markers_of(text, ())["turn_markers"])["error"]
    assert str(warned[0].message).endswith(reason)
    return reason


@pytest.mark.parametrize("template", [ENDLESS, "{{ 9 ** (9 ** 9) }}"])
def test_an_endless_template_is_given_up(template, monkeypatch):
    monkeypatch.setattr(turn_markers, "PATIENCE_SECONDS", 0.5)
    assert "still running" in reason_for(template)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only there is the memory limited.")
def test_a_template_cannot_fill_the_memory():
    assert "template failed" in reason_for("{{ (messages[0].content * 10 ** 9) | length }}")


@pytest.mark.parametrize(("python", "reason"), [("/absent", "be started"), ("false", "status 1")])
def test_a_child_that_fails(python, reason, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    assert reason in reason_for(CHATML)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:An app cannot chat")
@pytest.mark.parametrize("template", [None, "{% for %}"])
def test_a_model_compiles_with_no_template_or_a_broken_one(template, tmp_path):
    module = clmlc.compile(write_model(tmp_path, template=template), entry="decode", **OPTIONS)
    assert module.attachments.get("turn_markers", b"")[:6] == (b"error\0" if template else b"")
