"""The expressions that turn the words of a packed weight into floats.

Bit operations are scalar: Adreno's compilers E031.38 and E031.41 get those on vectors wrong.
"""

from collections.abc import Callable

from clmlc import expr
from clmlc.expr import Expr
from clmlc.expr.core import make
from clmlc.graph import Index, Node
from clmlc.graph.types import replace_at
from clmlc.storage.words import WORD, PackedWeight

Load = Callable[[Node, Index], Expr]

_MANTISSA_BITS, _EXPONENT_OF_ONE = 23, 127
_HIGH_FIELDS = 16
"""Those from this bit on are moved down by as much, and so into the mantissa."""


def weight_at(packed: PackedWeight, index: Index, load: Load) -> Expr:
    steps = steps_at(packed, index, load)
    return steps if packed.scales is None else steps * scale_at(packed, index, load)


def scale_at(packed: PackedWeight, index: Index, load: Load) -> Expr:
    if packed.scales is None:
        return expr.const(1, "float32")
    scale = load(packed.scales, _block(packed, index))
    return scale if packed.half_unit in (None, 1) else scale * packed.half_unit


def steps_at(packed: PackedWeight, index: Index, load: Load) -> Expr:
    """The code less its zero point, which is exact."""
    code, lift = _lifted_field(packed, packed.words, index, load)
    zeros = packed.zeros
    if not isinstance(zeros, Node):
        is_sum_exact = zeros.is_integer() and abs(zeros) < 2**8
        return code - (lift + zeros) if is_sum_exact else code - lift - zeros
    if zeros.dtype != WORD:
        return code - lift - load(zeros, _block(packed, index))
    zero, own_lift = _lifted_field(packed, zeros, _block(packed, index), load)
    return code - (zero if lift == own_lift else zero + (lift - own_lift))


def word_at(packed: PackedWeight, words: Node, index: Index, load: Load) -> Expr:
    return load(words, replace_at(index, [packed.axis], (index[packed.axis] // packed.per_word,)))


def _block(packed: PackedWeight, index: Index) -> Index:
    sides = zip(index, packed.blocks, packed.grid, strict=True)
    return tuple(i // size if count > 1 else expr.const(0) for i, size, count in sides)


def _lifted_field(
    packed: PackedWeight, words: Node, index: Index, load: Load
) -> tuple[Expr, float]:
    """A field plus a power of two, and that power.

    The field is put in a float's mantissa where it lies, with no shift and no conversion.
    """
    word = word_at(packed, words, index, load)
    shift = index[packed.axis] % packed.per_word * packed.bits
    place = (shift % _HIGH_FIELDS).value if (shift % _HIGH_FIELDS).is_const else 0
    power = _MANTISSA_BITS - place
    mask, lift = 2**packed.bits - 1 << place, _EXPONENT_OF_ONE + power << _MANTISSA_BITS
    numbers = shift - place, expr.const(mask, WORD), expr.const(lift, WORD)
    if word.op != "lane" or not word.args[1].is_const:
        return expr.call("lifted_code", word, *numbers, dtype="float32"), 2.0**power
    four = make("call", "float32", (word.args[0], *numbers), "lifted_codes", lanes=4)
    return expr.lane(four, word.args[1]), 2.0**power
