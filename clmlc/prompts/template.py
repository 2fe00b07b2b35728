"""Renders a chat template as transformers does, in Jinja's sandbox."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from clmlc.errors import InputError, ModelError
from clmlc.prompts.authorship import Authored, by_template, following, joined, plain

_ROLES = ("system", "developer", "user", "assistant", "tool")
"""Some templates make a token of the role, as in `<|user|>`. Any other role is a user's text."""
_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = {name: by_template(text) for name, text in special_tokens.items()}
        environment = _Environment()
        try:
            tree = environment.parse(source)
            self.literals = [x.value for x in tree.find_all(nodes.Const) if type(x.value) is str]
            self.variables = {name.name for name in tree.find_all(nodes.Name)}
            tree = _MarkingLiterals().visit(tree)
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"Cannot read the model's chat template: {error}") from error

    def render(
        self, messages: object, variables: object = None, now: Callable[[str], str] | None = None
    ) -> str:
        """Up to where the answer starts. The text knows its `own_part`."""
        if not isinstance(variables, Mapping | None):
            raise InputError("variables= must be a dict, such as {'enable_thinking': False}.")
        known: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
        known["strftime_now"] = now or datetime.now().strftime
        known |= self._special_tokens | _as_data(dict(variables or {}), "variables")
        known["messages"] = _checked(messages)
        try:
            return self._template.render(known)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail as any other.
            raise ModelError(f"The model's chat template failed: {error}") from error


def _checked(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"Give the messages as a list of one or more, such as [{_EXAMPLE}].")
    checked = []
    for number, given in enumerate(messages):
        pairs = given.items() if isinstance(given, Mapping) else ()
        message = _as_data({k: v for k, v in pairs if v is not None}, f"messages[{number}]")
        role, content = message.get("role"), message.get("content")
        has_content = isinstance(content, str) or (content is None and "tool_calls" in message)
        if not (isinstance(role, str) and has_content):
            raise InputError(
                f"messages[{number}] must be a dict whose role and content are text, such as "
                f"{_EXAMPLE}."
            )
        checked.append({**message, "role": by_template(role) if role in _ROLES else role})
    return checked


def _as_data(value: dict[Any, Any], name: str) -> Any:
    """A copy with no object in it whose methods a template could call."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} may hold only what JSON can: {error}.") from None


class _Generation(Extension):
    """These blocks mark an answer for training, and change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    concat = staticmethod(joined)

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals["raise_exception"] = _refuse
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _followed(function) for name, function in filters.items()}
        # Jinja would fold a filter that takes no context into a plain constant.
        self.filters["_literal"] = jinja2.pass_context(lambda _, text: by_template(text))
        self.filters["_joined"] = jinja2.pass_context(lambda _, parts: joined(parts))

    def getattr(self, obj: Any, attribute: str) -> Any:
        look_up = super().getattr
        if not isinstance(obj, Authored):
            return look_up(obj, attribute)
        if isinstance(found := look_up(plain(obj), attribute), jinja2.Undefined):
            return found

        def method(text: str, /, *arguments: Any, **named: Any) -> Any:
            return look_up(plain(text), attribute)(*arguments, **named)

        return lambda *arguments, **named: following(method, obj, *arguments, **named)


class _MarkingLiterals(NodeTransformer):
    def visit_Const(self, node: nodes.Const) -> nodes.Expr:  # noqa: N802
        return _filtered(node, "_literal") if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:  # noqa: N802
        return _filtered(nodes.Const(node.data, lineno=node.lineno), "_literal")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:  # noqa: N802
        parts = [self.visit(part) for part in node.nodes]
        return _filtered(nodes.List(parts, lineno=node.lineno), "_joined")


def _filtered(node: nodes.Expr, name: str) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _followed(function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its context or environment first.
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        bound = functools.partial(function, *arguments[:skipped])
        return following(bound, *arguments[skipped:], **named)

    return call


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {message}")
