"""The expressions that turn the words of a packed weight into floats.

Bit operations are scalar: Adreno's compilers E031.38 and E031.41 get those on vectors wrong.
"""

from collections.abc import Callable

from clmlc import expr
from clmlc.expr import Expr
from clmlc.expr.core import make
from clmlc.graph import Index, Node
from clmlc.graph.types import replace_at
from clmlc.storage.words import LOW_BITS, WORD, Floats, PackedWeight

Load = Callable[[Node, Index], Expr]
Part = Callable[[PackedWeight, Index, Load], Expr]

_MANTISSA_BITS, _EXPONENT_OF_ONE = 23, 127
_HIGH_FIELDS = 16
"""Those from this bit on are moved down by as much, and so into the mantissa."""


def weight_at(packed: PackedWeight, index: Index, load: Load) -> Expr:
    steps = steps_at(packed, index, load)
    scaled = steps if packed.scales is None else steps * scale_at(packed, index, load)
    return scaled if packed.offsets is None else scaled + offset_at(packed, index, load)


def scale_at(packed: PackedWeight, index: Index, load: Load) -> Expr:
    if packed.scales is None:
        return expr.const(1, "float32")
    return _number_at(packed.scales, _block(packed, index), load)


def offset_at(packed: PackedWeight, index: Index, load: Load) -> Expr:
    assert packed.offsets
    return _number_at(packed.offsets, _block(packed, index), load)


def _number_at(numbers: Floats | PackedWeight, block: Index, load: Load) -> Expr:
    if isinstance(numbers, PackedWeight):
        return weight_at(numbers, block, load)
    value = load(numbers.values, block)
    return value if numbers.half_unit in (None, 1) else value * numbers.half_unit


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
    if packed.high_words:
        word = _whole_codes(packed, word, packed.high_words, index, load)
        shift = index[packed.axis] // 2 % 4 * 8
    else:
        shift = index[packed.axis] % packed.per_word * packed.bits
    place = (shift % _HIGH_FIELDS).value if (shift % _HIGH_FIELDS).is_const else 0
    power = _MANTISSA_BITS - place
    mask, lift = 2**packed.bits - 1 << place, _EXPONENT_OF_ONE + power << _MANTISSA_BITS
    numbers = shift - place, expr.const(mask, WORD), expr.const(lift, WORD)
    if not _is_of_four(word):
        return expr.call("lifted_code", word, *numbers, dtype="float32"), 2.0**power
    four = make("call", "float32", (word.args[0], *numbers), "lifted_codes", lanes=4)
    return expr.lane(four, word.args[1]), 2.0**power


def _whole_codes(
    packed: PackedWeight, low: Expr, high_words: Node, index: Index, load: Load
) -> Expr:
    """The even codes of a word, or the odd ones, in a byte each. So four share the joining."""
    position, bits = index[packed.axis], packed.bits - LOW_BITS
    high = load(high_words, replace_at(index, [packed.axis], (position // (32 // bits),)))
    nibble, above = position % 2 * 4, position // packed.per_word % (LOW_BITS // bits) * bits
    numbers = nibble, nibble + above, expr.const(0x01010101 * (2**bits - 1), WORD)
    if not _is_of_four(low):
        return expr.call("joined_word", low, high, *numbers, dtype=WORD)
    four = make("call", WORD, (low.args[0], high.args[0], *numbers), "joined_words", lanes=4)
    return expr.lane(four, low.args[1])


def _is_of_four(word: Expr) -> bool:
    return word.op == "lane" and word.args[1].is_const
