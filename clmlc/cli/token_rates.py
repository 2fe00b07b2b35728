"""What `bench` adds for a language model."""

import numpy as np

from clmlc.frontends.language import protocol
from clmlc.llm.generation import Facts
from clmlc.runtime.module import Module, artifact_of
from clmlc.text import text_table


def token_rates(module: Module, runs: int | None) -> dict[str, dict[str, float]]:
    """Tokens a second, by entry, with the context empty and full. Empty for any other module."""
    if (facts := artifact_of(module).attachments.get(protocol.FACTS)) is None:
        return {}
    context = Facts.of(bytes(facts.read())).context
    steps = [name for name in (protocol.DECODE, protocol.SAMPLE) if name in module.entries]
    rates = {}
    for name in steps[:1] + [protocol.PREFILL] * (protocol.PREFILL in module.entries):
        entry = module.entry(name)
        empty, full = (_rate(entry, position, context, runs) for position in (0, context))
        rates[name] = {"empty_context": empty, "full_context": full}
    return rates


def _rate(entry: Module, position: int, context: int, runs: int | None) -> float:
    if not entry.inputs:
        entry.set_state({protocol.POSITION: [min(position, context - 1)]})
        return 1e3 / entry.benchmark({}, runs).median_ms
    (count,) = next(port.shape for port in entry.inputs if port.name == protocol.TOKENS)
    start = np.array([min(position, context - count)], np.int32)
    inputs = {protocol.TOKENS: np.zeros(count, np.int32), protocol.START: start}
    return count * 1e3 / entry.benchmark(inputs, runs).median_ms


def rate_table(rates: dict[str, dict[str, float]]) -> str:
    rows = [(name, *(f"{rate:,.1f}" for rate in own.values())) for name, own in rates.items()]
    return text_table([("tokens/s", "empty context", "full context"), *rows], "<>>")
