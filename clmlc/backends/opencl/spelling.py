"""How types, numbers and operators are written in OpenCL C."""

import math
from collections.abc import Sequence

import numpy as np

from clmlc.expr import INDEX, Expr, Memory
from clmlc.expr.values import may_wrap

_TYPES = {
    INDEX: "int",
    "bool": "int",
    "float32": "float",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
}
# Adreno's compiler produces invalid code for buffers of bool.
_STORED_TYPES = {**_TYPES, "bool": "uchar", "float16": "half"}
_WRAPS_IN = {"uint16": "uint", "int32": "uint", "int64": "ulong"}
OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "lt": "<", "le": "<=", "eq": "==",
    "and": "&&", "or": "||", "bit_and": "&", "bit_or": "|", "bit_xor": "^",
    "shl": "<<", "shr": ">>",
}  # fmt: skip

DEFINITIONS = {
    "zero_border": """\
__constant sampler_t zero_border =
    CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;""",
    "real4": """\
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define real4 half4
#define to_real4 convert_half4
#define read_real4 read_imageh
#define as_real4 as_half4
#define overflowed(sums) !all(isfinite(sums))
#else
#define real4 float4
#define to_real4 convert_float4
#define read_real4 read_imagef
#define as_real4 widened
#define overflowed(sums) 0
#endif""",
    # vload_half4 and vstore_half4 promise no alignment, so a driver may make four accesses of each.
    "four_halves": """\
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define widened(bits) convert_float4(as_half4(bits))
#define half_bits(x) as_uint2(convert_half4(x))
#else
float4 widened(uint2 bits) { return vload_half4(0, (const half *)&bits); }
uint2 half_bits(float4 x) {
  uint2 bits;
  vstore_half4(x, 0, (half *)&bits);
  return bits;
}
#endif""",
    # A driver may truncate in write_imagef (NVIDIA's does), which biases every layer.
    "write_half_image": """\
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define write_half_image(image, at, x) write_imageh(image, at, convert_half4(x))
#else
float4 nearest_half(float4 x) {
  const float4 rounded = as_float4((as_uint4(x) + 0x1000u) & 0xffffe000u);
  return fabs(x) < 65520.0f ? rounded : x * INFINITY;
}
#define write_half_image(image, at, x) write_imagef(image, at, nearest_half(x))
#endif""",
    # An infinity becomes a NaN here, which fmax skips.
    "overflows_half": """\
bool overflows_half(float4 x) {
  const float4 size = fabs(x * 0.0f + x);
  return fmax(fmax(size.x, size.y), fmax(size.z, size.w)) >= 65520.0f;
}""",
    # NVIDIA does the AND and the OR in one instruction only if it cannot see both constants.
    "lifted_code": """\
#define lifted_code(word, shift, mask, lift) \\
  as_float(((word) >> (shift) & (mask)) | ((lift) + (get_work_dim() == 0)))""",
    "lifted_codes": """\
#define lifted_codes(words, s, m, l) (float4)(lifted_code(words.x, s, m, l), \\
  lifted_code(words.y, s, m, l), lifted_code(words.z, s, m, l), lifted_code(words.w, s, m, l))""",
    "joined_word": """\
#define joined_word(low, high, low_shift, high_shift, mask) \\
  (((low) >> (low_shift) & 0x0f0f0f0fu) | ((high) >> (high_shift) & (mask)) << 4)""",
    "joined_words": """\
#define joined_words(a, b, s, t, m) (uint4)(joined_word(a.x, b.x, s, t, m), \\
  joined_word(a.y, b.y, s, t, m), joined_word(a.z, b.z, s, t, m), \\
  joined_word(a.w, b.w, s, t, m))""",
    "round_to_half": """\
float round_to_half(float x) {
  if (!(fabs(x) < 65520.0f)) return x * INFINITY;
  const float unit = fmax(as_float(as_int(x) & 0x7f800000), 0x1p-14f) * 0x1p-10f;
  return rint(x * as_float(0x7f000000 - as_int(unit))) * unit;
}""",
}
"""Text that a kernel gets in front of it when it uses the name."""
BUILT_ON = {"lifted_codes": ("lifted_code",), "joined_words": ("joined_word",)}


def type_name(dtype: str, lanes: int = 1) -> str:
    return _TYPES[dtype] + ("4" if lanes == 4 else "")


def address_space(memory: Memory) -> str:
    return "__constant" if memory.in_constant_memory else "__global"


def parameter(memory: Memory, written: bool) -> str:
    if memory.image_size:
        return f"{'__write_only' if written else '__read_only'} image2d_t {memory.name}"
    qualifier = "" if written else "const "
    return (
        f"{address_space(memory)} {qualifier}{_STORED_TYPES[memory.dtype]} *restrict {memory.name}"
    )


def operation(op: str, left: str, right: str, result: Expr) -> str:
    """Integers wrap, as in NumPy. C lets a compiler assume that an `int` never overflows."""
    dtype = result.dtype
    if dtype in _WRAPS_IN and (op == "shl" or (op in ("add", "sub", "mul") and may_wrap(result))):
        unsigned = _WRAPS_IN[dtype]
        return f"({_TYPES[dtype]})(({unsigned}){left} {OPERATORS[op]} ({unsigned}){right})"
    return f"{left} {OPERATORS[op]} {right}"


def literal(number: Expr) -> str:
    value = number.value
    if number.dtype == "float32":
        if math.isnan(value):
            return "NAN"
        text = "INFINITY" if math.isinf(value) else f"{np.float32(abs(value))!s}f"
        return f"(-{text})" if math.copysign(1, value) < 0 else text
    suffix = {"int64": "L", "uint64": "UL", "uint32": "U"}.get(number.dtype, "")
    if value in (-(2**31), -(2**63)):
        return f"({value + 1}{suffix} - 1)"
    text = f"({int(value)}{suffix})" if value < 0 else f"{int(value)}{suffix}"
    return f"({_TYPES[number.dtype]}){text}" if number.dtype.endswith(("t8", "t16")) else text


def weighted_sum(atoms: Sequence[str], coefficients: Sequence[int], offset: int) -> str:
    terms = [
        f"{'-' if factor < 0 else '+'} {atom}{'' if abs(factor) == 1 else f' * {abs(factor)}'}"
        for atom, factor in zip(atoms, coefficients, strict=True)
    ]
    if offset:
        terms.append(f"{'-' if offset < 0 else '+'} {abs(offset)}")
    return f"({' '.join(terms).removeprefix('+ ')})"


def division(op: str, dividend: str, lowest: int, divisor: int) -> str:
    """Floor division or its remainder. Unsigned division by a constant is the cheapest kind."""
    if divisor & (divisor - 1) == 0:
        shift = divisor.bit_length() - 1
        return f"{dividend} >> {shift}" if op == "floordiv" else f"{dividend} & {divisor - 1}"
    lift = max(-(lowest // divisor), 0)
    unsigned = f"((uint){dividend} + {lift * divisor}u)" if lift else f"(uint){dividend}"
    if op == "mod":
        return f"(int)({unsigned} % {divisor}u)"
    return f"(int)({unsigned} / {divisor}u)" + (f" - {lift}" if lift else "")


def combined(reduction: Expr, total: str, value: str) -> str:
    """One step of a reduction."""
    kind, dtype = reduction.value, reduction.dtype
    if kind in ("sum", "prod"):
        return operation("add" if kind == "sum" else "mul", total, value, reduction)
    wins = f"{value} {'>' if kind == 'max' else '<'} {total}"
    return f"({wins}{f' || {value} != {value}' if dtype == 'float32' else ''}) ? {value} : {total}"
