import json
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from rungwise.cli.app import main

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout, parse_constant=pytest.fail)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command's real entry point in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["rungwise", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run
