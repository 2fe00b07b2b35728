"""Chat templates in the manner of each family, on the tokens of the tiny tokenizers."""

import json

from clmlc.prompts.attachment import attachment
from tests.support.vocabularies import CHATML

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
_TURN = "<|im_start|>{{ m.role }}\n{{ %s }}<|im_end|>\n"
_ANSWER = "<|im_start|>assistant\n\n"
_APART = (
    "{% set has = messages[0].role == 'system' %}{% set system = messages[0].content %}"
    "{% for m in messages[has | int :] %}"
)
FAMILIES = {
    "chatml": CHATML,
    "default system": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe 100% true.<|im_end|>\n"
        "{% endif %}" + EACH % (_TURN % "m.content") + _ANSWER
    ),
    "roles as tokens": EACH % "{{ '<|' + m.role + '|>\n' + m.content + eos_token }}\n" + "<|end|>",
    "system in the first turn": (
        _APART + "{% if m.role == 'user' %}"
        "{% set lead = '[SYS]\n' + system + '\n[/SYS]\n\n' if has and loop.first else '' %}"
        "<s>[ASK] {{ (lead + m.content).strip() }} [/ASK]"
        "{% else %} {{ m.content.strip() }} </s>{% endif %}{% endfor %}"
    ),
    "default system in the first turn": (
        EACH % "<s>{{ ('Be kind. ' * (loop.first and m.role == 'user') + m.content) | trim }}"
    ),
    "system in the last turn": (
        "<s>" + _APART + "{% if m.role == 'user' %}<|user|> "
        "{{ system + '\n\n' if has and loop.last }}{{ m.content }}<|end|>"
        "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
    ),
    "no system": (
        "{{ raise_exception('Users only') if messages[0].role == 'system' }}<s>"
        + EACH % (_TURN % "m.content | trim")
        + _ANSWER
    ),
    "dated": "<s>It is {{ strftime_now('%d %b %Y, %A %%') }}.<|end|>" + CHATML,
    "thinking": (
        EACH
        % (
            _TURN % "m.content.split('</think>')[-1].lstrip('\n') "
            "if m.role == 'assistant' and '</think>' in m.content else m.content"
        )
        + _ANSWER
        + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
    ),
    "always thinking": (
        "<s>" + _APART + "{{ system if has and loop.first }}{% if m.role == 'user' %}"
        "<|user|>{{ m.content }}{% else %}<|end|>{{ m.content.split('</think>') | last }}</s>"
        "{% endif %}{% endfor %}<|end|><think>{{ '\n' }}"
    ),
    "switch in a message": (
        EACH % (_TURN % "m.content | replace('/brief', '') if m.role == 'system' else m.content")
        + _ANSWER
    ),
    "no empty lines": EACH % (_TURN % "m.content.lstrip('\n')") + _ANSWER,
    "nothing between": "<s>" + EACH % "{{ m.content }}" + "|>",
}


def text_attachments(tokenizer, template, named=NAMED):
    """As a compile gives them, but with no child process."""
    texts = tokenizer.to_str().encode(), template.encode(), json.dumps(named).encode()
    names = "tokenizer.json", "chat_template.jinja", "tokenizer_config.json", "turn_markers"
    return dict(zip(names, (*texts, attachment(*texts, ())), strict=True))


def fields_of(markers):
    """The values of each key."""
    *texts, rest = markers.decode().split("\0")
    assert not rest
    fields = {}
    for key, value in zip(texts[::2], texts[1::2], strict=True):
        fields.setdefault(key, []).append(value)
    return fields


def messages_of(system, turns):
    first = [] if system is None else [{"role": "system", "content": system}]
    return first + [
        {"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(turns)
    ]
