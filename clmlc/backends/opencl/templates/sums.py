"""Accumulators in registers."""

from clmlc.backends.opencl.kernel import Kernel
from clmlc.expr import Expr
from clmlc.expr.core import make


class Sums:
    """Vectors of four sums, in half if the precision asks for that and the device has it."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        self._kernel = kernel
        self._in_half = kernel.site.computes_in_half
        self.names = [f"sum{number}" for number in range(count)]
        kind = "real4" if self._in_half else "float4"
        kernel.use(kind)
        for name in self.names:
            kernel.line(f"{kind} {name} = ({kind})(0);")

    def operand(self, vector: Expr) -> str:
        return self._kernel.real_code(vector) if self._in_half else self._kernel.code(vector)

    def add(self, number: int, left: str, right: str, lane: str = "") -> None:
        # Never fma(): Adreno emulates it, 26 times slower.
        self._kernel.line(f"{self.names[number]}{lane} += {left} * {right};")

    def result(self, number: int) -> Expr:
        name = self.names[number]
        return vector_named(f"convert_float4({name})" if self._in_half else name)


def vector_named(code: str) -> Expr:
    return make("var", "float32", (), code, lanes=4)
