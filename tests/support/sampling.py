"""`pytest --sample N --sample-seed TEXT` runs N of the slow tests instead of the default suite."""

import random
from collections import Counter

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=int, metavar="N", help="Run N slow tests, none of them heavy."
    )
    parser.addoption("--sample-seed", default="0", metavar="TEXT", help="Chooses the sample.")


def pytest_configure(config):
    if config.option.sample is not None:
        if config.option.sample < 1:
            raise pytest.UsageError("--sample must be at least 1")
        config.option.markexpr = "slow and not heavy"


def pytest_sessionstart(session):
    # `-q` hides what pytest_report_header gives.
    option = session.config.option
    if option.sample and (terminal := session.config.pluginmanager.get_plugin("terminalreporter")):
        terminal.write_line(
            f"slow tests: --sample {option.sample} --sample-seed {option.sample_seed}"
        )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.sample:
        chosen = draw(
            [item.nodeid for item in items], config.option.sample, config.option.sample_seed
        )
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in chosen])
        items[:] = [item for item in items if item.nodeid in chosen]


def draw(names, count, seed):
    """A test with n cases weighs the root of n, so that long sweeps leave room for the others."""
    cases = Counter(name.partition("[")[0] for name in names)

    def turn(name):
        weight = cases[name.partition("[")[0]] ** -0.5
        return random.Random(f"{seed} {name}").expovariate(weight)

    return set(sorted(names, key=turn)[:count])
