"""Nothing leaks over many runs and loads, and nothing is lost when a save is cut short."""

import signal

import pytest

import clmlc
from tests.support.onnx_builder import Model
from tests.support.paths import ROOT
from tests.support.processes import run_forked, run_python
from tests.support.small_models import residual_block
from tests.support.sweeps import mostly_slow
from tests.support.targets import TEXTURES

_SAVE_WITH_A_FILE_LIMIT = """
import resource, signal, sys, clmlc
module = clmlc.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
module.save(sys.argv[2])
"""


def in_a_new_process(call, **environment):
    """Other tests leave freed memory behind, in which a leak could hide."""
    code = f"from tests.support.memory_growth import *; print({call})"
    result = run_forked("-c", code, cwd=ROOT, **environment)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


@mostly_slow("mode", ["profiled", "printed", "plain", "timed"], quick=[0])
def test_memory_is_flat_over_10000_runs(mode):
    # One event or one output kept for each run would come to 10 MB.
    assert in_a_new_process(f"growth_over_runs({mode!r}, 10_000)", CLMLC_POISON=0) < 2e6


@pytest.mark.parametrize(
    "target", [pytest.param(TEXTURES, marks=pytest.mark.slow), f"{TEXTURES} -libs=clml"]
)
def test_memory_is_flat_over_200_loads(tmp_path, target):
    m = Model()
    model = m.proto(m.Relu(m.conv(m.input(1, 64, 8, 8), 64, 256, 1)))
    clmlc.compile(model, target, keep_small_regions=True).save(tmp_path / "m")
    # The weights of 200 modules come to 13 MB, and so do their outputs.
    call = f"growth_over_loads({str(tmp_path / 'm')!r})"
    assert in_a_new_process(call, CLMLC_CLML="simulator") < 4e6


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "no room"])
def test_a_save_that_stops_halfway_keeps_the_old_file(tmp_path, handler):
    m, y = residual_block()
    new, old = tmp_path / "new", tmp_path / "old"
    clmlc.compile(m.proto(y)).save(new)
    old.write_text("the last model")
    result = run_python("-B", "-c", _SAVE_WITH_A_FILE_LIMIT, new, old, handler, cwd=ROOT)
    assert old.read_text() == "the last model"
    if handler == "SIG_DFL":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "ArtifactError: Cannot write" in result.stderr
        assert sorted(tmp_path.iterdir()) == [new, old]


def test_saving_over_a_file_keeps_its_permissions(tmp_path):
    m, y = residual_block()
    (tmp_path / "m").touch(0o600)
    clmlc.compile(m.proto(y)).save(tmp_path / "m")
    assert (tmp_path / "m").stat().st_mode & 0o777 == 0o600
