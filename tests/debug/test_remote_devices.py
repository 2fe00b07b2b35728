"""`profile`, `verify` and `doctor` through the stand-in for adb, and a local sshd."""

import pytest

import clmlc
from tests.support.small_models import overflowing

pytestmark = pytest.mark.needs("cc")


def test_each_tool_works_over_adb(desk):
    assert not clmlc.doctor("adb")
    desk.plug()
    diagnosis = clmlc.doctor("adb")
    assert diagnosis.ok and diagnosis.devices[diagnosis.chosen]["link"] == "adb:R5CT"
    m, model = overflowing()
    result = clmlc.verify(model, m.feeds, precision="float16_acc32", device="adb")
    assert "adb:R5CT" in result.device and result.keep_float32 == ("middle",)
    report = clmlc.profile(model, runs=2, device="adb")
    assert "adb:R5CT" in report.device
    assert all(row.milliseconds > 0 for row in (*report.steps, *report.overheads[:4]))


@pytest.mark.needs("ssh", "sshd", "ssh-keygen")
def test_each_tool_works_over_ssh(server):
    assert clmlc.doctor(server.address)
    m, model = overflowing()
    result = clmlc.verify(model, m.feeds, device=server.address)
    report = clmlc.profile(model, runs=2, device=server.address)
    assert result.ok and server.address in result.device and server.address in report.device
    assert len(report.steps) == len(result.steps)
