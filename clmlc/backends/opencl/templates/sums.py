"""Accumulators in registers."""

from collections.abc import Callable

from clmlc.backends.cost.needs import Count
from clmlc.backends.opencl.emitter import ROLLED
from clmlc.backends.opencl.kernel import Kernel
from clmlc.expr import Expr
from clmlc.expr.core import make


class Sums:
    """Vectors of four sums, in half if the precision asks for that and the device has it."""

    def __init__(
        self, kernel: Kernel, count: int, may_be_half: bool = True, name: str = "sum"
    ) -> None:
        self._kernel = kernel
        self.in_half = may_be_half and kernel.spec.computes_in_half
        self.names = [f"{name}{number}" for number in range(count)]
        kind = "real4" if self.in_half else "float4"
        kernel.use(kind)
        for variable in self.names:
            kernel.line(f"{kind} {variable} = ({kind})(0);")

    def operand(self, vector: Expr) -> str:
        return self._kernel.real_code(vector) if self.in_half else self._kernel.code(vector)

    def add(self, number: int, left: str, right: str, lane: str = "") -> None:
        # Never fma(): Adreno emulates it, 26 times slower.
        self._kernel.line(f"{self.names[number]}{lane} += {left} * {right};")

    def result(self, number: int) -> Expr:
        name = self.names[number]
        return vector_named(f"convert_float4({name})" if self.in_half else name)

    def write_in_a_loop(self, write: Callable[[Expr, Expr], None]) -> None:
        """One copy of the tail. The sums are picked by name: an array would leave the registers."""
        kernel = self._kernel
        with kernel.loop("turn", len(self.names), unroll=1) as turn:
            kernel.line(f"float4 total = {kernel.code(self.result(0))};")
            with kernel.block(f"switch ({kernel.code(turn)})"):
                for number in range(1, len(self.names)):
                    kernel.line(
                        f"case {number}: total = {kernel.code(self.result(number))}; break;"
                    )
            write(turn, vector_named("total"))

    def redo_overflows(self, write: Callable[[Expr], None]) -> None:
        """Where a half sum is not finite, `write(number)` makes each in float32, the direct way.

        Only that tells an overflow from an infinity in the data, before an activation hides it.
        """
        if not self.in_half:
            return
        kernel, count = self._kernel, len(self.names)
        total = " + ".join(kernel.code(self.result(number)) for number in range(count))
        with (
            kernel.instead_if(f"overflowed({total})"),
            kernel.loop("redo", count, unroll=ROLLED) as n,
        ):
            write(n)


def registers_for(sums: Count, inputs: Count, slices: Count, in_half: bool) -> Count:
    """For a turn that reads so many inputs, and the weights of so many slices.

    Mesa's Adreno compiler starts to spill where this passes about 28.
    """
    return 4 + sums * (0.55 if in_half else 1) + 0.5 * inputs + 1.5 * slices


def vector_named(code: str) -> Expr:
    return make("var", "float32", (), code, lanes=4)
