import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from nearkin.cli.app import main

FRUIT_CSV = "weight,color,fruit\n" + "".join(f"{100 + n},red,apple\n{200 + n},yellow,melon\n" for n in range(10))


class CommandOutcome(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    def is_single_error(self, message):
        """Return whether the command failed, and stderr is one error line that contains `message`."""
        is_error_line = self.stderr.startswith("Error: ") and self.stderr.count("\n") == 1
        return self.exit_code != 0 and is_error_line and message in self.stderr


@pytest.fixture
def nearkin(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in a temporary directory that contains only fruit.csv."""
    monkeypatch.chdir(tmp_path)
    Path("fruit.csv").write_text(FRUIT_CSV)

    def run_command(arguments, *unsplit_arguments):
        monkeypatch.setattr(sys, "argv", ["nearkin", *arguments.split(), *map(str, unsplit_arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandOutcome(exit_info.value.code, *capsys.readouterr())

    return run_command
