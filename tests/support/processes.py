"""Runs programs as a user would, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(command, folder, status=0, **variables):
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(ROOT))))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def python(*arguments, folder, **keywords):
    return run([sys.executable, *map(str, arguments)], folder, **keywords)
