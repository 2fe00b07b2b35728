"""The program that writes the attachment `turn_markers`, as docs/file-format.md describes it."""

import json
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from clmlc.errors import Error
from clmlc.prompts.authorship import by_template
from clmlc.prompts.markers import BLANKS
from clmlc.prompts.probing import markers_of
from clmlc.prompts.template import ChatTemplate
from clmlc.prompts.tokenizer import Tokenizer

_SAMPLE = "The 12345 zebras' tokenizer,  naïvely:\n\t日本語 😀"
_MOST_BYTES = 4 << 30


def attachment(definition: bytes, source: bytes, named: bytes, stops: Collection[int]) -> bytes:
    try:
        tokenizer = Tokenizer(definition, stops, source.decode())
        template = ChatTemplate(source.decode(), json.loads(named))
        entries = [*_of_template(template, tokenizer.markers.values()), *_of_tokenizer(tokenizer)]
    except Error as error:
        entries = [("error", str(error))]
    texts = (text.replace("\0", "\ufffd") for entry in entries for text in entry)
    return "".join(f"{text}\0" for text in texts).encode(errors="replace")


def _of_template(template: ChatTemplate, controls: Collection[str]) -> Iterator[tuple[str, str]]:
    yield from (usual := markers_of(template, {}, controls)).entries()
    yield "blanks", BLANKS
    if "enable_thinking" not in template.variables:
        return
    try:
        if (other := markers_of(template, {"enable_thinking": False}, controls)) != usual:
            yield from ((f"no_thinking.{key}", value) for key, value in other.entries())
    except Error as error:
        yield "no_thinking.error", str(error)


def _of_tokenizer(tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    controls = sorted(tokenizer.markers.items())
    yield from (("control", f"{number} {text}") for number, text in controls)
    if (unknown := tokenizer.unknown_token()) is not None:
        yield "unknown", str(unknown)
    yield "bytes", _listed(tokenizer.byte_tokens())
    special = next((text for number, text in controls if not tokenizer.is_spoken(number)), "")
    ids = tokenizer.encode(by_template(sample := _SAMPLE + special), framed=False)
    yield from (("sample", sample), ("sample_ids", _listed(ids)))
    yield "sample_decoded", tokenizer.decode(ids)


def _listed(ids: Iterable[int]) -> str:
    return " ".join(map(str, ids))


def _main() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    sys.stdout.buffer.write(attachment(*pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    _main()
