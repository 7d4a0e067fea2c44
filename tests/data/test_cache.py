import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fnlab.core.cache import cached
from fnlab.core.cache_layout import CHECKSUM
from fnlab.core.files import cache_dir
from fnlab.data import cache, load_text
from fnlab.data.cache import digest, prepared, save_rows


def build(folder):
    (folder / "a.bin").write_bytes(b"content")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text("one")
    return tmp_path / "a.txt"


def copy_of(file, **settings):
    return prepared("test", [file], lambda folder: file.copy_into(folder), **settings) / file.name


@pytest.mark.parametrize("tick", [0, cache.TICK_NS])
def test_prepared_data_follows_content_and_settings(file, monkeypatch, tick):
    monkeypatch.setattr(cache, "TICK_NS", tick)
    before, stat = copy_of(file, a=1, b=2), file.stat()
    assert copy_of(file, b=2, a=1) == before != copy_of(file, a=1, b=3)
    time.sleep(0.02)  # File times advance in ticks.
    file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert copy_of(file, a=1, b=2).read_text() == "two"


def test_an_edit_within_one_tick_is_noticed(file, monkeypatch):
    stamps = cache._stamps([file])
    monkeypatch.setattr(cache, "_stamps", lambda paths: stamps)
    copy_of(file)
    file.write_text("two")
    assert copy_of(file).read_text() == "two"


def test_an_edit_during_a_build_does_not_pass_for_the_original(file):
    prepared("test", [file], lambda folder: (file.write_text("edited"), file.copy_into(folder)))
    file.write_text("one")
    assert copy_of(file).read_text() == "one"


def test_touching_a_file_adds_nothing_to_the_cache(file, monkeypatch):
    monkeypatch.setattr(cache, "TICK_NS", 0)
    load_text(file)
    before = set(file.parent.rglob("*"))
    for touch in (lambda: os.utime(file, (0, 0)), lambda: file.write_text("one")):
        touch()
        load_text(file)
        assert set(file.parent.rglob("*")) == before


def test_only_files_with_new_times_are_read_again(file, monkeypatch):
    monkeypatch.setattr(cache, "TICK_NS", 0)
    files, read = [file, file.copy(file.with_name("b.txt"))], []
    entry, hash_file = prepared("test", files, build), cache.hash_file
    monkeypatch.setattr(cache, "hash_file", lambda path: read.append(path) or hash_file(path))
    os.utime(file, (0, 0))
    assert prepared("test", files, build) == prepared("test", files, build) == entry
    assert read == [file]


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
    key = digest(str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        cached("test", key, lambda folder: (build(folder), 1 / 0))
    killed = cache_dir("test") / f"{key}.partial"
    killed.mkdir()
    (killed / "half").touch()
    entry = cached("test", key, build)
    assert sorted(path.name for path in entry.iterdir()) == [CHECKSUM, "a.bin"]
    assert not killed.exists()


def test_save_rows(tmp_path):
    x = np.arange(30, dtype=np.float32).reshape(5, 3, 2).transpose(0, 2, 1)
    save_rows(tmp_path / "x.npy", 5, [x[:2], x[2:]])
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), x)
