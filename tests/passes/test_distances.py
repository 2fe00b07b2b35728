"""Whatever is said to be constant along its diagonals is so, with those values."""

import itertools

import numpy as np
import pytest

from clmlc.graph import constant, elementwise
from clmlc.graph.interpreter import evaluate
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.gather import take
from clmlc.passes.distances import Distances

ROWS, COLUMNS = 5, 7
COUNTS = {
    "up": np.arange,
    "later": lambda n: np.arange(n) + 2,
    "down": lambda n: -np.arange(n),
    "doubled": lambda n: 2 * np.arange(n),
    "halved": lambda n: np.arange(n) // 2,
    "same": lambda n: np.full(n, 3),
    "one": lambda n: np.array([3]),
}


def is_found(node):
    if (diagonals := Distances().diagonals(node)) is None:
        return False
    spread = movement.Diagonals(node.shape[-2]).reference(diagonals)
    np.testing.assert_array_equal(spread, evaluate([node], {})[0], strict=True)
    return True


@pytest.mark.parametrize("name", ["subtract", "add", "less", "equal", "multiply"])
def test_a_column_meets_a_row(name):
    found = set()
    for down, across in itertools.product(COUNTS, repeat=2):
        sides = constant(COUNTS[down](ROWS)[:, None]), constant(COUNTS[across](COLUMNS))
        column, row = (movement.broadcast_to(side, (2, ROWS, COLUMNS)) for side in sides)
        if is_found(elementwise(name, column, sides[1])) & is_found(
            elementwise(name, row, sides[0])
        ):
            found.add((down, across))
    assert (("up", "later") in found) == (name not in ("add", "multiply"))
    assert (("up", "down") in found) == (name == "add")


def test_ops_on_distances(rng):
    ahead = constant(np.arange(COLUMNS)) - constant(np.arange(ROWS)[:, None])
    slopes = cast(ahead, "float32") * constant(rng.random((3, 1, 1)), "float32")
    bias = take(constant(rng.random((2, 9, 3)), "float32"), ahead, 1)
    assert is_found(where(elementwise("less", ahead, 2), slopes, -np.inf))
    assert is_found(movement.broadcast_to(movement.unsqueeze(slopes, [1]), (3, 2, ROWS, COLUMNS)))
    assert is_found(movement.transpose(bias, [0, 3, 1, 2]) + slopes)
    for other in (
        bias,
        movement.swap_last_axes(ahead),
        movement.reshape(ahead, (COLUMNS, ROWS)),
        ahead + constant(np.arange(COLUMNS)),
        movement.transpose(bias, [0, 3, 2, 1]) * 2,
    ):
        is_found(other)
