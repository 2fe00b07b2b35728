"""`clmlc demo`."""

import json

import pytest

from tests.support.processes import run_cli


def test_demo(device):
    result = run_cli("demo")
    assert "class 285  Egyptian cat" in result.stdout.splitlines()[1]
    for word in ("global.texture-weight", device.name, " ms"):
        assert word in result.stdout


@pytest.mark.slow
def test_demo_offline(tmp_path):
    result = run_cli("demo", "--json", HF_HUB_OFFLINE=1, HF_HOME=tmp_path, HF_HUB_CACHE=tmp_path)
    assert "offline" in result.stderr
    report = json.loads(result.stdout)
    assert report["weights"] == "seeded"
    assert [found["name"] for found in report["classes"]] == [None] * 5
