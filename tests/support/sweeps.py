"""Decorators that keep a few cases of a sweep in the default suite, and mark the rest slow."""

import itertools

import pytest
from hypothesis import given, settings

HEAVY = [pytest.mark.slow, pytest.mark.heavy]


def _values(names, case):
    return tuple(case) if "," in names else (case,)


def mostly_slow(names, cases, quick, ids=None):
    """`parametrize`, with `quick` the positions of the cases that are not slow."""
    cases, quick = list(cases), set(quick)
    assert quick and quick < set(range(len(cases)))
    marked = [
        pytest.param(*_values(names, case), marks=() if n in quick else pytest.mark.slow)
        for n, case in enumerate(cases)
    ]
    return pytest.mark.parametrize(names, marked, ids=ids)


def one_in(step, names, cases, ids=None):
    """The same, with the first case quick, and then one in every `step`."""
    cases = list(cases)
    return mostly_slow(names, cases, range(0, len(cases), step), ids)


def covering(*axes):
    """The product of (names, cases) pairs. Just enough are quick that each case is in one."""
    columns = [[_values(names, case) for case in cases] for names, cases in axes]
    sizes = list(map(len, columns))
    places = list(itertools.product(*map(range, sizes)))
    quick = [places.index(tuple(n % size for size in sizes)) for n in range(max(sizes))]
    cases = [sum(parts, ()) for parts in itertools.product(*columns)]
    return mostly_slow(", ".join(names for names, _ in axes), cases, quick)


def drawn(*strategies, quick, slow):
    """Hypothesis's `given`, with a number of examples for each suite."""

    def decorate(check):
        @mostly_slow("examples", [quick, slow], quick=[0])
        def test(examples):
            limits = settings(max_examples=examples, deadline=None, derandomize=True)
            limits(given(*strategies)(check))()

        return test

    return decorate
