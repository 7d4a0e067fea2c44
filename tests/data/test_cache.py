import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fnlab.core.cache import CHECKSUM, cached
from fnlab.core.files import cache_dir
from fnlab.data import cache
from fnlab.data.cache import digest, fingerprint, save_rows


def build(folder):
    (folder / "a.bin").write_bytes(b"content")


def test_fingerprint_follows_files_and_settings(tmp_path):
    file = tmp_path / "a"
    file.write_text("one")
    before, stat = fingerprint([file], a=1, b=2), file.stat()
    assert fingerprint([file], b=2, a=1) == before != fingerprint([file], a=1, b=3)
    time.sleep(0.02)  # File times advance in ticks.
    file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprint([file], a=1, b=2) != before


def test_digest_depends_on_content_only(monkeypatch):
    x = np.arange(24).reshape(6, 4)
    whole = digest(x)
    monkeypatch.setattr(cache, "CHUNK_BYTES", 40)
    assert digest(np.asfortranarray(x)) == whole
    assert len({whole, digest(x.reshape(4, 6)), digest(x + 1), digest(x.view(float))}) == 4
    assert digest("ab", "c") != digest("a", "bc")


def test_callers_share_one_build(tmp_path):
    calls = []

    def slow(folder):
        calls.append(folder)
        time.sleep(0.05)
        build(folder)

    with ThreadPoolExecutor(3) as pool:
        entries = set(pool.map(lambda _: cached("test", tmp_path.name, slow), range(3)))
    assert len(calls) == len(entries) == 1


@pytest.mark.parametrize("damage", [None, b"cont", b"contenT"])
@pytest.mark.parametrize("name", ["a.bin", CHECKSUM])
def test_damaged_entry_is_rebuilt(tmp_path, name, damage):
    file = cached("test", tmp_path.name, build) / name
    good = file.read_bytes()
    file.unlink() if damage is None else file.write_bytes(damage)
    assert (cached("test", tmp_path.name, build) / name).read_bytes() == good


def test_failed_and_killed_builds_leave_no_trace(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cached("test", tmp_path.name, lambda folder: (build(folder), 1 / 0))
    killed = cache_dir("test") / f"{tmp_path.name}.partial"
    killed.mkdir()
    (killed / "half").touch()
    entry = cached("test", tmp_path.name, build)
    assert sorted(path.name for path in entry.iterdir()) == [CHECKSUM, "a.bin"]
    assert not killed.exists()


def test_save_rows(tmp_path):
    x = np.arange(30, dtype=np.float32).reshape(5, 3, 2).transpose(0, 2, 1)
    save_rows(tmp_path / "x.npy", 5, [x[:2], x[2:]])
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), x)
