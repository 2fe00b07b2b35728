"""The decorators that decide which cases are in the default suite."""

from tests.support.sweeps import covering, mostly_slow


def quick_and_slow(decorator):
    cases = decorator.args[1]
    return [[case.values for case in cases if bool(case.marks) == slow] for slow in (False, True)]


def test_each_value_keeps_a_quick_case_and_no_case_is_lost():
    quick, slow = quick_and_slow(covering(("size", [1, 2, 3]), ("low, high", ["ab", "cd"])))
    assert quick == [(1, "a", "b"), (2, "c", "d"), (3, "a", "b")]
    assert slow == [(1, "c", "d"), (2, "a", "b"), (3, "c", "d")]


def test_a_tuple_for_one_name_stays_whole():
    quick, slow = quick_and_slow(mostly_slow("shape", [(1, 2), (3, 4)], quick=[1]))
    assert (quick, slow) == ([((3, 4),)], [((1, 2),)])
