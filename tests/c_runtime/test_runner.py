"""The runner's own command line."""

import numpy as np
import pytest

from tests.support.c_programs import call, calls, layered, runner, save_case, succeed
from tests.support.processes import run_cli
from tests.support.remote import two_functions

# A silent fallback from CLML would make comparisons pass.
pytestmark = [pytest.mark.needs("cc"), pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")]


@pytest.fixture
def case(tmp_path):
    return save_case(tmp_path)


class TestRunner:
    @pytest.fixture(autouse=True)
    def files(self, case, tmp_path):
        self.folder, self.log, self.steps = tmp_path, tmp_path / "log", len(case.steps)

    def run(self, *options, command="run", **environment):
        files = self.folder / "m.clmlc", self.folder / "in1.bin", "--output", self.folder / "got"
        result = succeed(runner(), command, *files, *options, **layered(self.log, **environment))
        got, wanted = (np.fromfile(self.folder / n, np.float32) for n in ("got0.bin", "out1.bin"))
        np.testing.assert_allclose(got, wanted, 1e-5 if "LAYER_GROUP" in environment else 0)
        return result

    @pytest.mark.parametrize("value", ["", "0"])
    def test_a_run_makes_no_event_and_prints_no_profile(self, value):
        assert self.run(CLML_PROFILING=value).stderr == ""
        launches = calls(self.log, "launch", "flush")
        assert len(launches) == self.steps
        assert not any("event" in line for line in launches)

    def test_profiles(self, case):
        for table in (self.run(CLML_PROFILING=1).stderr, self.run(command="profile").stdout):
            rows = [line.split() for line in table.splitlines()[2:]]
            assert [row[0] for row in rows] == [*(step.name for step in case.steps), "total"]
            assert sum(float(row[-1][:-1]) for row in rows[:-1]) == pytest.approx(100, abs=0.5)

    def test_benchmarks(self):
        assert "over 7 runs" in self.run("--runs", 7, command="bench").stdout
        assert len(calls(self.log, "write")) >= 7

    def test_fits_work_groups_as_python_does(self):
        self.run(LAYER_GROUP=6)
        ours = calls(self.log, "launch")
        run_cli("run", self.folder / "m.clmlc", **layered(self.log, LAYER_GROUP=6))
        assert ours == calls(self.log, "launch")
        self.run()
        assert ours != calls(self.log, "launch")

    def test_shares_the_program_cache_and_repairs_it(self):
        cache = {"CLMLC_CACHE_DIR": self.folder / "a" / "cache"}
        self.run(**cache)
        assert len(calls(self.log, "compile")) == self.steps
        assert not run_cli("run", self.folder / "m.clmlc", **layered(self.log, **cache)).returncode
        assert calls(self.log, "compile") == []
        first, second, *_ = (self.folder / "a" / "cache" / "programs").iterdir()
        first.write_bytes(first.read_bytes()[:-9])
        second.write_bytes(b"")
        self.run(**cache, CLMLC_PROGRAM_CACHE=0)
        assert len(calls(self.log, "compile")) == 2
        self.run(**cache)
        assert len(calls(self.log, "compile")) == 2
        self.run(**cache)
        assert calls(self.log, "compile") == []

    def test_sets_hints_and_the_flush_interval(self):
        self.run("--performance", "high", "--priority", "low", "--flush", 2)
        flushes = ["flush"] * (self.steps // 2)
        wanted = ["performance 40C3", "priority 40CC", *flushes]
        assert calls(self.log, "performance", "priority", "flush") == wanted

    def test_replays_recordings_or_goes_on_without(self):
        self.run("--record")
        replays = calls(self.log, "replay", "launch")
        assert sum(int(line.removeprefix("replay ")) for line in replays) == self.steps
        assert "does not record" in self.run("--record", LAYER_FAULT="refuse").stderr
        assert len(calls(self.log, "replay", "launch")) == self.steps

    def test_explains_mistakes(self):
        fitting = self.folder / "in0.bin"
        model, other = self.folder / "m.clmlc", self.folder / "out0.bin"
        for words, message in [
            (["run", self.folder / "absent"], "Cannot read"),
            (["run", self.folder], "Is a directory"),
            (["run", other], "not a .clmlc file"),
            (["run", model, other], "bytes of float32, not 28"),
            (["run", model, other, other], "Got 2 input files"),
            (["run", model, fitting, "--output", other / "x"], "Cannot write"),
            (["run", model, "--output", other], "needs input files"),
            (["run", model, fitting, "--output", self.folder / "in"], "would overwrite"),
            (["bench", model, "--runs", "-1"], "Usage"),
            (["run", model, "--flush"], "Usage"),
            ([], "Usage"),
        ]:
            result = call(runner(), *words)
            assert result.returncode > 0
            assert message in result.stderr


def test_chooses_an_entry_and_starts_each_run_from_the_initial_state(tmp_path, rng):
    (module, weights), model = two_functions(), tmp_path / "m.clmlc"
    module.save(model)
    x = rng.standard_normal((3, 5), np.float32)
    x.tofile(tmp_path / "x.bin")
    x.ravel()[:7].tofile(tmp_path / "scale.bin")

    def output(*words):
        succeed(runner(), *words, "--output", tmp_path / "y")
        return np.fromfile(tmp_path / "y0.bin", np.float32).reshape(3, 7)

    for words in (["run"], ["bench", "--runs", 3], ["profile", "--entry", "add"]):
        found = output(*words, model, tmp_path / "x.bin")
        np.testing.assert_allclose(found, np.maximum(x @ weights, 0), atol=1e-6)
    assert not output("run", model, tmp_path / "scale.bin", "--entry", "read").any()
    unknown = call(runner(), "run", model, "--entry", "sum")
    assert "no entry 'sum'. The model has 'add', 'read'." in unknown.stderr
    listed = succeed(runner(), "check", model).stdout
    assert "  state x1: float32 (3, 7)\nentry add:\n  input x0: float32 (3, 5)\n" in listed
    assert "entry read:\n  input x0: float32 (7)\n" in listed
