"""The peak memory of a function in a process of its own. Linux only."""

import json
import subprocess
import sys
from pathlib import Path

# A child's ru_maxrss starts at its parent's, so it reads its own peak from /proc.
CHILD = """
import importlib, json, pkgutil, sys
def status(key):
    return next(int(l.split()[1]) * 1024 for l in open("/proc/self/status") if l.startswith(key))
function, imports, arguments = json.loads(sys.argv[1])
function = pkgutil.resolve_name(function)
for name in imports:
    pkgutil.resolve_name(name)
before = status("VmRSS")
result = function(*arguments)
print()
print(json.dumps([result, before, status("VmHWM")]))
"""


def in_child(function, *arguments, imports=()):
    """Return the result, the resident bytes after the imports, and their peak."""
    job = json.dumps(
        [f"{function.__module__}:{function.__name__}", imports, arguments], default=str
    )
    tools = Path(__file__).parents[1]
    command = [sys.executable, "-c", CHILD, job]
    output = subprocess.run(command, cwd=tools, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def paramreg(*arguments):
    """Run a command, and fail if it does."""
    from paramreg.cli import main

    assert main(list(map(str, arguments))) == 0
