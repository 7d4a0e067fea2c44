import json

import pytest

from fnlab import cli


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `fnlab NAME ARGS` eagerly in this process, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FNLAB_JIT", "off")

    def run(name, *args):
        capsys.readouterr()
        cli.run(name, [str(arg) for arg in args])
        printed = capsys.readouterr().out
        return json.loads(printed) if args[:1] == ("evaluate",) else printed

    return run
