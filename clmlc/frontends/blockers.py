"""Collects all that keeps a model from compiling, so that one error can list it."""

from collections.abc import Iterator
from contextlib import contextmanager

from clmlc.errors import ModelError


class AlreadyBlockedError(Exception):
    """A node cannot be judged, because it needs the result of one that is blocked."""


class Blockers:
    def __init__(self) -> None:
        self._nodes: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def add(self, op_type: str, name: str, problem: str) -> None:
        self._nodes.setdefault(f"{op_type}: {problem}", {})[name] = None

    @contextmanager
    def recording(self, op_type: str, name: str) -> Iterator[None]:
        """Notes the failure of one node's conversion, and goes on after the block."""
        try:
            yield
        except AlreadyBlockedError:
            assert self, f"{name} waits for a blocker that nobody recorded"
        except ModelError as error:
            self.add(op_type, name, str(error))
        except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            self.add(op_type, name, f"Its inputs or attributes are invalid ({error}).")

    def raise_any(self, remedy: str) -> None:
        if self:
            lines = [
                f"  {problem} Nodes: {', '.join(map(repr, names))}"
                for problem, names in self._nodes.items()
            ]
            raise ModelError("\n".join(["The model cannot be compiled:", *lines, remedy]))
