"""Run a command as a user does, in a process of its own."""

import os
import subprocess
import sys
import time

import fnlab


def train(name, folder, *args, **env):
    """The run, and the seconds that the whole process took."""
    command = [sys.executable, "-m", f"experiments.{name}", "--output_dir", folder, *map(str, args)]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | env)
    return fnlab.Run(folder), time.perf_counter() - start
