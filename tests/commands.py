"""Running the command in a process of its own."""

import subprocess
import sys

import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, limits or a terminal")


def command(*arguments, before=""):
    code = f"import sys\n{before}\nfrom modal_bemps.cli.main import main\nsys.exit(main())"
    return [sys.executable, "-c", code, *map(str, arguments)]


def run(*arguments, before="", keys=""):
    line = command(*arguments, before=before)
    return subprocess.run(line, input=keys, capture_output=True, text=True, timeout=300)


def killed_after(module, function):
    """Code that sends kill -9 to its own process just as a function returns."""
    return (
        f"import os, {module} as m\nreal = m.{function}\n"
        f"m.{function} = lambda *a, **k: (real(*a, **k), os.kill(os.getpid(), 9))"
    )


def disk_full_at(size):
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
