"""`clmlc.inspect` and its report."""

import json
import re
from html.parser import HTMLParser

import onnx
import pytest

import clmlc
from clmlc.debug.inspection.terminal import tensor_table
from tests.support.onnx_builder import Model
from tests.support.processes import run_cli
from tests.support.small_models import residual_block, three_regions
from tests.support.targets import CLML, TEXTURES

HOSTILE = '*/\n#error </text></title></pre><script src="//x">&amp;\x1b[2J\\'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_data_is_the_modules():
    m, y = residual_block()
    module, found = clmlc.compile(m.proto(y)), clmlc.inspect(m.proto(y))
    keys = ("name", "template", "global_size", "nodes")
    for facts, step in zip(found.steps, module.steps, strict=True):
        assert json.dumps([facts[k] for k in keys]) == json.dumps([getattr(step, k) for k in keys])
    assert [tensor["scope"] for tensor in found.tensors] == module.memory_scopes
    assert all(tensor["reason"] for tensor in found.tensors)
    # Five channels take two slices of four.
    activation = 4 * 2 * 8 * 9 * 7
    assert found.memory["live_bytes"] == [activation, 2 * activation, activation]
    assert found.ir() == module.ir == clmlc.inspect(module).ir()


def test_each_pass_has_its_own_ir():
    m = Model()
    y = m.conv(m.input(1, 4, 5, 5), 4, 4)
    found = clmlc.inspect(m.proto(m.Mul(y, m.weight(4, 1, 1))), precision="float16")
    assert "multiply(" in found.ir("import") and "multiply(" not in found.ir("simplify")
    assert "pack(" in found.ir("layout") and "pack(" not in found.ir("decompose")
    assert "fused(" in found.ir("fuse") and "texture" not in found.ir("fuse")
    assert re.search(r"texture\S* float16", found.ir("scopes"))
    assert all("conv2d(" in found.ir(name) for name in found.passes)
    with pytest.raises(clmlc.OptionError, match="Did you mean 'fuse'"):
        found.ir("fusion")


def test_it_says_why_not(tmp_path):
    m, y = three_regions()
    target = f"{CLML} -texture_spatial_limit=8"
    found = clmlc.inspect(m.proto(y), target=target, keep_small_regions=True)
    assert any(name.startswith("sigmoid") for name in found.not_offloaded)
    assert "@clml" in found.ir("partition")
    assert any(step["backend"] == "clml" and step["calls"] for step in found.steps)
    found.save_html(tmp_path / "r.html")
    for text in (str(found), "".join(Page(tmp_path / "r.html").text)):
        assert "Not offloaded" in text and "no folding has both sides below 8" in text


def test_names_stay_text_and_the_page_stands_alone(tmp_path):
    m = Model()
    m.feeds[HOSTILE] = m.feeds.pop(m.input(1, 4, 5, 5))
    y = m.Relu(m.conv(m.conv(HOSTILE, 4, 4, name=f"{HOSTILE}a"), 4, 4, name=f"{HOSTILE}b"))
    module = m.check(y)
    found = clmlc.inspect(module)
    found.save_html(tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert not any(tag == "script" or "src" in attributes for tag, attributes in page.tags)
    targets = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
    assert len(module.steps) < len(links) and links <= targets
    assert f"Nodes: {HOSTILE}a" in page.text
    assert all(step.source in page.text and "#error" not in step.source for step in module.steps)
    for text in (str(found), tensor_table(found.plan)):
        assert "\x1b" not in text and max(map(len, text.splitlines())) < 80


def test_command(tmp_path):
    m, y = residual_block()
    onnx.save(m.proto(y), model := tmp_path / "m.onnx")
    flags = ("--kernels", tmp_path / "k", "--html", tmp_path / "r.html", "--ir", "import")
    result = json.loads(
        run_cli("inspect", model, *flags, "--disable-template", "conv", "--json").stdout
    )
    module = clmlc.compile(model, TEXTURES, disabled_templates=["conv"])
    assert [step["template"] for step in result["steps"]] == ["generic"] * 3
    assert all((tmp_path / f"k/{s.name}.cl").read_text() == s.source for s in module.steps)
    assert "fused" not in result["ir"] and (tmp_path / "r.html").exists()
    refused = run_cli("inspect", model, "--html", model)
    assert refused.returncode == 1 and "overwrite" in refused.stderr
