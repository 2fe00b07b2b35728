"""The header stays as it was released, and no two C files call each other."""

import re
import subprocess
from pathlib import Path

import networkx as nx
import pytest

from clmlc.files import c_sources


def declarations(header):
    code = " ".join(re.sub(r"/\*.*?\*/|^#[^\n]*", "", header, flags=re.S | re.M).split())
    yield from re.findall(r"CLMLC_API ([^;]+);", code)
    for body, name in re.findall(r"typedef \w+ \w+ \{([^}]*)\} (\w+);", code):
        members = filter(None, map(str.strip, body.split(";" if ";" in body else ",")))
        yield from (f"{name}: {member}, at {place}" for place, member in enumerate(members))


def test_the_header_only_grows():
    pinned = set(Path(__file__).with_name("header.txt").read_text().splitlines())
    current = set(declarations((c_sources() / "include" / "clmlc.h").read_text()))
    assert sorted(pinned - current) == [], "Apps rely on these."
    assert sorted(current - pinned) == [], "Add these lines to header.txt."


def circles(sources, folder):
    headers = [f"-I{c_sources() / name}" for name in ("include", "clml/simulator")]
    subprocess.run(["cc", "-c", "-w", *headers, *sources], cwd=folder, check=True)
    listing = subprocess.check_output(["nm", "-gAP", *folder.glob("*.o")], text=True)
    symbols = re.findall(r"(\w+)\.o: (\w+) (\w)", listing)
    homes = {name: file for file, name, kind in symbols if kind != "U"}
    uses = nx.DiGraph((file, homes[name]) for file, name, _ in symbols if name in homes)
    return [files for files in nx.strongly_connected_components(uses) if len(files) > 1]


@pytest.mark.needs("cc", "nm")
@pytest.mark.parametrize("part", ["src", "runner", "clml", "clml/simulator"])
def test_no_files_call_each_other(part, tmp_path):
    assert circles((c_sources() / part).glob("*.c"), tmp_path) == []


@pytest.mark.needs("cc", "nm")
def test_a_circle_is_found(tmp_path):
    for own, other in ("ab", "ba", "ca"):
        (tmp_path / f"{own}.c").write_text(
            f"int {other}(void); int {own}() {{ return {other}(); }}"
        )
    assert circles(tmp_path.glob("*.c"), tmp_path) == [{"a", "b"}]
