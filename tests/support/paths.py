"""Where things are in the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
C_TESTS = ROOT / "tests" / "c_runtime" / "programs"
ANDROID = ROOT / "runtime" / "android"
JAVA_TESTS = ROOT / "tests" / "android" / "programs"
SIMULATOR = ROOT / "runtime" / "clml" / "simulator"
"""Its headers also stand in for Qualcomm's SDK."""
