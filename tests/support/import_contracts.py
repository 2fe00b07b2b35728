"""What `lint-imports` checks beyond its own kinds of contract."""

import ast
import importlib.util
from pathlib import Path

import networkx as nx
from importlinter import Contract, ContractCheck, output

_MUTATORS = {"add", "append", "extend", "insert", "setdefault", "update"}


class NoHiddenCircle(Contract):
    """No circle through a package's own `__init__`, or through a global that another one fills."""

    def check(self, graph, verbose):
        own = [name for name in graph.modules if name.split(".")[0] == self._root]
        imports = nx.DiGraph({name: graph.find_modules_directly_imported_by(name) for name in own})
        circles = (c for c in nx.strongly_connected_components(imports) if len(c) > 1)
        problems = [f"These import each other: {', '.join(sorted(circle))}" for circle in circles]
        importers = graph.find_modules_that_directly_import(self._root)
        problems += [f"{name} imports {self._root}'s __init__" for name in sorted(importers)]
        folder = Path(importlib.util.find_spec(self._root).origin).parent
        for path in sorted(folder.rglob("*.py")):
            package = ".".join(path.parent.relative_to(folder.parent).parts)
            filled = self._filled_globals(ast.parse(path.read_bytes()), package)
            problems += [f"{package}.{path.stem} fills {name}" for name in filled]
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem)

    @property
    def _root(self):
        return self.session_options["root_packages"][0]

    def _filled_globals(self, tree, package):
        foreign = {
            alias.asname or alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == self._root
            if package not in (node.module, node.module.rpartition(".")[0])
            for alias in node.names
        }
        for node in ast.walk(tree):
            if (changed := _changed_by(node)) and changed.split(".")[0] in foreign:
                yield changed


def _changed_by(node):
    """The dotted name of what a statement's part writes into."""
    if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node.value)
    if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        owner = ast.unparse(node.value)
        # Modules have functions of these names, such as `ir.add`.
        return owner if owner.rpartition(".")[2].isupper() else None
    return None
