"""What `verify` found that `weights=` costs, as data and as text."""

from collections import Counter

from attrs import frozen

from clmlc.compiler.options import as_flags
from clmlc.debug.verification.layer_costs import LayerCost
from clmlc.text import error_figure, printable, shorten, sides, size, text_table, wrap


@frozen
class WeightCosts:
    storage: str
    error: float
    """Of the worst output on the worst input, against the float model."""
    kernel_error: float
    """The same against the model with the quantised weights: what is left for kernels to add."""
    kernel_tolerance: float
    input: str
    """That worst input, on which the layers were measured."""
    is_made_up: bool
    layers: tuple[LayerCost, ...]
    """The quantised ones, in the model's order."""
    left_alone: dict[str, str]
    """Why each other layer is."""
    bytes: int
    """Of all constants, on the device."""
    pins: tuple[str, ...] = ()
    """With which a run had a smaller error, those already given included."""
    error_with_pins: float | None = None
    bytes_with_pins: int | None = None

    def table(self) -> list[str]:
        reasons = Counter(self.left_alone.values()).most_common()
        others = "; ".join(f"{count} {reason}" for reason, count in reasons)
        left_alone = [wrap(f"Left alone: {others}.")] if others else []
        if not self.layers:
            return [f"No weight is quantised to {self.storage}.", *left_alone]
        rows = [
            (
                shorten(layer.name, 41),
                shorten(sides(layer.shape), 15),
                error_figure(layer.error),
                "~" * layer.is_estimate + error_figure(layer.effect),
            )
            for layer in self.layers
        ]
        is_estimate = any(layer.is_estimate for layer in self.layers)
        return [
            wrap(f"What {self.storage} weights cost on {printable(self.input)}:"),
            text_table([("layer", "weight", "its error", "outputs"), *rows], "<<>>"),
            *["~ is a layer's share of what it and its neighbours cost together."] * is_estimate,
            *left_alone,
            *["That input is made up. Real ones may cost more or less."] * self.is_made_up,
        ]

    def about_kernels(self) -> str:
        verdict = "within" if self.kernel_error <= self.kernel_tolerance else "OVER"
        return wrap(
            f"Apart from what the weights cost, the error is {error_figure(self.kernel_error)}, "
            f"{verdict} the limit of {self.kernel_tolerance:g}."
        )

    def advice(self, is_needed: bool) -> list[str]:
        if self.error_with_pins is None or self.bytes_with_pins is None:
            return ["", "No pins bring it within the tolerance."] * is_needed
        change = (
            f"{error_figure(self.error_with_pins)} instead of {error_figure(self.error)}, and "
            f"{size(self.bytes_with_pins)} of weights instead of {size(self.bytes)}"
        )
        heading = f"For an error of {change}, {'it passes with' if is_needed else 'add'}:"
        return ["", wrap(heading), f"  {as_flags('keep_float32', map(printable, self.pins))}"]
