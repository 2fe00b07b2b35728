"""What `compile` does for a language model: its context, its precision and its entries."""

from numbers import Integral

from attrs import evolve

from clmlc.compiler.options import DEFAULT_CONTEXT, Options
from clmlc.errors import OptionError
from clmlc.frontends.language import protocol
from clmlc.frontends.language.functions import attachments_of, functions_of
from clmlc.frontends.language.sources import located, read
from clmlc.graph import Function

PRECISION = "float16_acc32"
IMPORTANCE = {protocol.DECODE: 4, protocol.PREFILL: 4}
"""The other entries have few layers of their own."""
_FOR_OTHER_MODELS = ("shapes", "state", "params", "example_inputs", "samples", "preprocess")


def expanded(
    model: object, options: Options
) -> tuple[dict[str, Function], Options, dict[str, bytes]]:
    """Its functions, the options with the context that they have, and the module's attachments."""
    for name in (name for name in _FOR_OTHER_MODELS if getattr(options, name) is not None):
        raise OptionError(f"A language model takes no {name}. Its only size is its context.")
    asked = options.context
    if asked is not None and (
        isinstance(asked, bool) or not isinstance(asked, Integral) or asked < 1
    ):
        raise OptionError(f"context must be a positive whole number of tokens, not {asked!r}.")
    source = read(located(model))
    longest = source.decoder.longest_context
    context = min(DEFAULT_CONTEXT, longest) if asked is None else int(asked)
    if context > longest:
        raise OptionError(
            f"A context of {context:,} is too long: {model} takes at most {longest:,} tokens."
        )
    functions = functions_of(source.decoder, context, options.precision, options.weights)
    return functions, evolve(options, context=context), attachments_of(source, context)
