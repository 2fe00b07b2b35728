"""A TFLite graph under construction. It quantises a node whose data is quantised."""

import numpy as np

from tests.fuzz.builder import Builder, UnsuitableError
from tests.fuzz.cases import MOVES
from tests.support.tflite_builder import NARROW_BITS, codes_between

WEIGHT_TYPES = ("int8", "int8", "uint8", "int4", "int4", "int4", "uint4", "int2")
_BIAS_POSITIONS = {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2, "TRANSPOSE_CONV": 3}
_ONE_GRID = MOVES | {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
# The width of the range that LiteRT prescribes, and the int8 that stands for zero.
_FIXED_RANGES = {
    "L2_NORMALIZATION": (2, 0),
    "LOG_SOFTMAX": (16, 127),
    "LOGISTIC": (1, -128),
    "SOFTMAX": (1, -128),
    "TANH": (2, 0),
}


class TfliteBuilder(Builder):
    """`g.ADD(x, y, options="Add", fusedActivationFunction=1)` returns its result's name."""

    refusals = (RuntimeError, ValueError)

    def __init__(self, random):
        super().__init__(random)
        self.types = {}

    def ints(self, values):
        return self.const(list(values), "int32")

    def divisor(self, number):
        return self.pick(*(n for n in range(min(number, 2), number + 1) if number % n == 0))

    def grid(self, name):
        return self.types.get(name, {}).get("grid")

    def real(self, name):
        if not (grid := self.grid(name)):
            return self.values[name]
        return np.asarray((self.values[name].astype(int) - grid[1]) * grid[0], np.float32)

    def calibrated(self, real, dtype):
        """A grid that spans the values, or nearly."""
        limits, reach = np.iinfo(dtype), self.pick(1, 1, 0.7)
        low, high = min(real.min(), 0) * reach, max(real.max(), 0.5) * reach
        if dtype == "int16":
            return [float(np.float32(max(-low, high) / limits.max)), 0]
        scale = float(np.float32((high - low) / (limits.max - limits.min)))
        return [scale, limits.min - round(low / scale)]

    def quantised(self, name, dtype, grid=None):
        """A float value as integers."""
        grid = grid or self.calibrated(self.values[name], dtype)
        if name not in self.tensors:
            return self.QUANTIZE(name, dtype=dtype, grid=grid)
        real, axis = self.values[name], grid[2] if len(grid) > 2 else 0
        scales = np.reshape(
            grid[0], (-1, *[1] * (real.ndim - axis - 1)) if np.ndim(grid[0]) else ()
        )
        steps = real / scales + np.reshape(grid[1], scales.shape if np.ndim(grid[1]) else ())
        return self._integers(steps, dtype, self.tensors[name]["input"], grid=grid)

    def _integers(self, steps, dtype, is_input=False, **type):
        least, most = codes_between(dtype)
        steps = np.clip(np.rint(steps), least if dtype == "int2" else max(-most, least), most)
        held = dtype[:-1] + "8" if dtype in NARROW_BITS else dtype
        stored = self._tensor("q", value=steps.astype(int).tolist(), dtype=held, input=is_input)
        self.types[stored] = {"dtype": dtype, "grid": None, "constant": not is_input, **type}
        self.exact.add(stored)
        return stored

    def symmetric(self, name, dtype, axis):
        """Weights, with a scale for each index of `axis`, if there is one."""
        real, most = np.abs(self.values[name]), codes_between(dtype)[1]
        others = tuple(a for a in range(real.ndim) if a != axis)
        scales = np.asarray((real.max(others) + 0.01) / most, np.float32).tolist()
        return self.quantised(name, dtype, [scales, 0, axis or 0])

    def asymmetric(self, name, dtype, axis):
        """The same, with zero points anywhere in the middle half of the range."""
        least, most = codes_between(dtype)
        count = 1 if axis is None else self.shape(name)[axis]
        scales = self._scales(name, dtype, [count], "float32").tolist()
        margin = (most - least + 1) // 4
        zeros = [self.between(least + margin, most - margin) for _ in scales]
        return self.quantised(name, dtype, [scales, zeros, axis or 0])

    def in_blocks(self, name, dtype, blocks):
        """`blocks` is a shape, or a size. That older form has half scales and no zero points."""
        real, is_shape, (least, most) = self.values[name], np.ndim(blocks), codes_between(dtype)
        sizes = blocks if is_shape else [1, blocks]
        cells = np.ix_(*(np.arange(n) // size for n, size in zip(real.shape, sizes, strict=True)))
        grid = [cell.max() + 1 for cell in cells]
        scales = self._scales(name, dtype, grid, self.pick("float16", f"float{16 << is_shape}"))
        zeros = None
        if is_shape and (least == 0 or self.chance(0.5)):
            drawn = self._numpy_random().uniform(0.25, 0.75, grid) * (most - least) + least
            zeros = drawn.astype(self.pick("int32", "int32", "int16", "float32"))
        steps = real / scales[cells] + (0 if zeros is None else zeros[cells])
        parameters = (None if x is None else [x.tolist(), x.dtype.name] for x in (scales, zeros))
        return self._integers(steps, dtype, blocks=[blocks, *parameters])

    def _scales(self, name, dtype, shape, scale_dtype):
        least, most = codes_between(dtype)
        step = 2 * (np.abs(self.values[name]).max() + 0.01) / (most - least)
        return (self._numpy_random().uniform(0.7, 1.5, shape) * step).astype(scale_dtype)

    def _numpy_random(self):
        return np.random.default_rng(self.between(0, 2**16))

    def __getattr__(self, op):
        def add(*inputs, outputs=1, options=None, dtype=None, grid=None, noise=0, **attributes):
            """With a `dtype`, the operands stay as they are."""
            if options in ("Add", "Sub"):
                # Or else LiteRT aborts on some scales that are nearly powers of two.
                attributes["potScaleInt16"] = False
            node = {"op": op, "inputs": list(inputs), "options": options, "attributes": attributes}
            data = next((name for name in inputs if self.grid(name)), None)
            if data and not dtype:
                dtype = self.types[data]["dtype"]
                grid = self._result_grid(node, outputs, data)
                node["inputs"] = self._quantised_operands(op, inputs, data)
            dtypes = dtype if isinstance(dtype, list) else [dtype or "float32"] * outputs
            names = self.result_names(outputs)
            for name, each in zip(names, dtypes, strict=True):
                self.types[name] = {"dtype": each, "grid": grid, "constant": False}
            types = {name: self._type(name) for name in (*node["inputs"], *names) if name}
            self.append({**node, "outputs": names, "types": types, "noise": noise})
            self.results += names if grid else []
            self.exact.update(names if grid else ())
            return names[0] if outputs == 1 else names

        return add

    def _type(self, name):
        if name in self.types:
            return self.types[name]
        tensor = self.tensors[name]
        return {"dtype": tensor["dtype"], "grid": None, "constant": not tensor["input"]}

    def _result_grid(self, node, outputs, data):
        op, dtype, grid = node["op"], self.types[data]["dtype"], self.grid(data)
        if op in _FIXED_RANGES:
            width, zero = _FIXED_RANGES[op]
            return (
                [2**-15, 0] if dtype == "int16" else [width / 256, zero + 128 * (dtype == "uint8")]
            )
        if op in _ONE_GRID:
            return [grid[0] * 1.5, grid[1]] if self.chance(0.1) else grid
        if op not in _BIAS_POSITIONS and self.chance(0.15):
            return [grid[0] * self.pick(1, 2), grid[1]]
        reals = {name: self.real(name) for name in node["inputs"] if name}
        names = self.result_names(outputs)
        types = {name: {"dtype": "float32", "grid": None, "constant": False} for name in names}
        for name, real in reals.items():
            types[name] = {**self._type(name), "dtype": real.dtype.name, "grid": None}
        results = self.evaluated({**node, "outputs": names, "types": types}, reals)
        return self.calibrated(results[names[0]], dtype)

    def _quantised_operands(self, op, inputs, data):
        dtype, operands = self.types[data]["dtype"], []
        if (op, dtype) == ("PRELU", "int16"):
            raise UnsuitableError  # LiteRT reads the slopes as int8, whatever their type.
        for position, name in enumerate(inputs):
            if self.grid(name) and self.types[name]["dtype"] != dtype:
                raise UnsuitableError
            if not name or self.values[name].dtype != np.float32:
                operands.append(name)
            elif position == _BIAS_POSITIONS.get(op):
                # Beside weights in blocks, a bias may have any scale.
                steps = self.grid(operands[1]) or [0.01]
                scales = np.multiply(self.grid(data)[0], steps[0]).tolist()
                wide = "int64" if dtype == "int16" else "int32"
                operands.append(self.quantised(name, wide, [scales, 0]))
            elif (op, dtype) == ("FULLY_CONNECTED", "int8") and self.chance(0.25):
                blocks = [1, self.divisor(self.shape(name)[1])]
                operands.append(self.in_blocks(name, self.pick(*WEIGHT_TYPES), blocks))
            elif op in _BIAS_POSITIONS and dtype != "uint8":
                axis = self.pick(None, 3 if op == "DEPTHWISE_CONV_2D" else 0)
                # LiteRT's int16 depthwise kernel reads int4 as int8.
                bits = self.pick(8, 8, 8 if (op, dtype) == ("DEPTHWISE_CONV_2D", "int16") else 4)
                operands.append(self.symmetric(name, f"int{bits}", axis))
            else:
                operands.append(self.quantised(name, dtype, op in _ONE_GRID and self.grid(data)))
        return operands
