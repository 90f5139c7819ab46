import sys

import pytest

from sublayers._tools import cli


@pytest.fixture
def main(monkeypatch):
    """Run the command line in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sublayers", *map(str, arguments)])
        return cli.main()

    return run


@pytest.fixture
def get_usage_error(main, capsys):
    """The last line of what a command prints when it rejects its arguments, having started nothing."""

    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(*arguments)
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err.splitlines()[-1]

    return run
