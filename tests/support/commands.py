"""Runs the command line in this process."""

import json

from typer.testing import CliRunner

from clmlc.cli import app


def cli(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
