import os
import subprocess
import sys

import pytest

from fnlab import Run
from tests.train import trainers


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_a_run_resumes_to_the_bit_with_new_kernels_and_scores_on_a_cpu(
    system, tmp_path, monkeypatch
):
    def command(*args, cache):
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache)}
        env |= {"FNLAB_CACHE": str(tmp_path / cache), "PYTHONWARNINGS": "error:jit"}
        env |= {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
        done = subprocess.run(
            [sys.executable, "-m", "fnlab", *map(str, args)], env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()[-3000:]
        assert b"eagerly" not in done.stderr, done.stderr.decode()[-3000:]
        return done.stdout.decode()

    monkeypatch.chdir(tmp_path)
    name, *args = trainers.arguments(system)
    whole, cut = Run("whole"), Run("cut")
    args += ["--num_steps", 20, "--save_every", 10, "--output_dir", whole.folder]
    assert "bfloat16 on cuda" in command(name, *args, cache="first")
    command(name, "--resume", whole.path(10), "--output_dir", cut.folder, cache="second")
    assert cut.path(20).read_bytes() == whole.path(20).read_bytes()
    assert command(name, "evaluate", whole.folder, "--device", "cpu", cache="first")
