import os
import subprocess
import sys

import pytest

from fnlab.data.workers import WorkerError, parallel_map, worker

UNGUARDED = """
import os, threading
from PIL import Image, PngImagePlugin
from fnlab.data import load_images

print("started")
threading.Thread(target=threading.Event().wait, daemon=True).start()
os.makedirs("photos/cat")
for i in range(4):
    Image.new("L", (4, 4), i).save(f"photos/cat/{i}.png")

# A format that only this process can read, as after registering a HEIC plugin.
class Prefixed(PngImagePlugin.PngImageFile):
    def _open(self):
        self.fp.read(4)
        super()._open()

Image.register_open("PREFIXED", Prefixed, lambda head: head.startswith(b"MINE"))
with open("photos/cat/3.png", "rb") as plain, open("photos/cat/4.heic", "wb") as other:
    other.write(b"MINE" + plain.read())
print(load_images("photos", num_workers=2).pixels[:, 0, 0, 0].tolist())
"""


def test_results_come_in_order_from_other_processes():
    assert list(parallel_map(abs, range(0, -50, -1), 2)) == list(range(50))
    with worker() as call:
        assert call(os.getppid) == os.getpid()
        assert call(print, "this is not an answer") is None


def test_a_failing_job_raises_its_own_error():
    with pytest.raises(ValueError, match="'three'"):
        list(parallel_map(int, ["1", "2", "three", "4"], 2))


def test_a_worker_that_dies_is_reported():
    with worker() as call:
        for _ in range(2):
            with pytest.raises(WorkerError, match="ended with code"):
                call(os._exit, 3)


def test_a_script_with_threads_and_no_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, "-W", "error::DeprecationWarning", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n[0, 1, 2, 3, 3]\n", "")
