import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnlab.core import cache_cleanup, cache_usage
from fnlab.core.cache import cached, checksum, scratch_folder
from fnlab.core.cache_layout import BOOKKEEPING, CHECKSUM, GIVEN_DATA

MEGABYTE = 10**6
KEY = "0123456789abcdef" * 2
# It takes an entry and is then stuck in a build. The empty packages spare it the import of torch.
OTHER_PROCESS = """
import sys, types
for name in ("fnlab", "fnlab.core"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [sys.argv[1] + "/" + name.replace(".", "/")]
from fnlab.core.cache import cached
cached("test", "held", None)
cached("test", "stuck", lambda folder: (print(flush=True), input()))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FNLAB_CACHE_GB", "0.004")  # Three entries remain after an eviction.
    monkeypatch.setattr(cache_cleanup, "TIDY_EVERY_SECONDS", 0)
    return tmp_path / "cache"


def build(folder):
    (folder / "a.bin").write_bytes(bytes(MEGABYTE))


def use(*keys, kind="test"):
    """The entries, as a process leaves them that has used them and ended."""
    entries = [cached(kind, key, build) for key in keys]
    cache_usage._close_reservations()
    return entries


def fill():
    for key in "wxyz":
        use(key)


def old_entry(folder):
    """An entry as release 0.1.0 made it."""
    (folder / KEY).mkdir(parents=True)
    build(folder / KEY)
    (folder / KEY / CHECKSUM).write_bytes(checksum(folder / KEY))
    (folder / f"{KEY}.lock").touch()
    for path in (folder, folder.parent):
        path.chmod(0o755)
    return folder / KEY


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_least_recently_used_entry_of_any_kind_goes_first(root):
    (a,), (b,), (c,) = use("a"), use("b", kind="other"), use("c")
    use("a")
    (d,) = use("d")
    assert [entry.exists() for entry in (a, b, c, d)] == [True, False, True, True]
    assert not list((root / "other").iterdir())


def test_small_entries_never_take_the_cache_over_its_limit(root, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE_GB", "0.0005")
    for key in range(40):
        cached("test", str(key), lambda folder: (folder / "a.bin").write_bytes(bytes(20_000)))
        cache_usage._close_reservations()
        assert sum(file.stat().st_size for file in root.rglob("*.bin")) <= 500_000


def test_data_that_exceeds_the_limit_survives_a_small_build(monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE_GB", "0.0005")
    (large,) = use("large")
    cached("test", "small", lambda folder: None)
    assert large.exists()


def test_threads_keep_what_they_use(root, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE_GB", "0")
    (unused,) = use("unused")
    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda key: cached("test", key, build), "abcdefgh"))
    assert all((entry / "a.bin").exists() for entry in entries) and not unused.exists()


def test_another_process_keeps_its_entries_until_it_is_killed(root, pytestconfig):
    (held,) = use("held")
    command = [sys.executable, "-c", OTHER_PROCESS, pytestconfig.rootpath]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        fill()
        assert held.exists() and list(root.glob("test/*.partial"))
        process.kill()
    fill()
    assert not held.exists() and not list(root.glob("test/*.partial"))
    assert len(list(root.glob("test/*.lock"))) == len(list(root.glob("test/*/"))) == 3
    assert not list((root / BOOKKEEPING).glob("*.entries"))


def test_entries_are_kept_after_the_cache_was_deleted(root, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE_GB", "0")
    cached("test", "a", build)
    shutil.rmtree(root)
    assert all(entry.exists() for entry in use("a", "b"))


def test_data_given_in_memory_is_never_evicted(root):
    with scratch_folder(GIVEN_DATA) as scratch:
        given = [old_entry(root / GIVEN_DATA), cached(GIVEN_DATA, "a", build)]
        assert scratch.exists()
    fill()
    assert all(entry.exists() for entry in given) and not scratch.exists()


def test_the_users_own_files_are_left_alone(root):
    names = ["notes.txt", "test/a.lock", "test/a.partial/b", f"test/mine/{CHECKSUM}"]
    names += [f"test/{KEY}/b", f"mine/{KEY}/{CHECKSUM}", f"mine/{KEY}.partial/b", f"db/{KEY}.lock"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
    for folder in (root, root / "mine"):
        folder.chmod(0o755)
    fill()
    assert all((root / name).read_text() == "mine" for name in names)
    assert (mode(root), mode(root / "mine"), mode(root / "test")) == (0o755, 0o755, 0o700)


def test_a_new_cache_is_private(root):
    use("a")
    assert {mode(folder) for folder in root.glob("**/")} == {0o700}


def test_the_cache_of_an_earlier_release_is_made_private_and_evicted(root):
    entry = old_entry(root / "images")
    use("a")
    assert mode(root) == mode(root / "images") == 0o700
    fill()
    assert not entry.exists()


def test_the_cache_of_another_user_is_refused(monkeypatch):
    use("a")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ValueError, match="belongs to another user"):
        use("a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("part", [".", "test", f"test/{KEY}"])
def test_any_part_that_another_user_owns_is_refused(root, part):
    use(KEY)
    os.chown(root / part, 12345, -1)
    with pytest.raises(ValueError, match="belongs to another user"):
        use(KEY)


@pytest.mark.parametrize("limit", ["5GB", "-1", "nan"])
def test_a_bad_limit_is_refused(monkeypatch, limit):
    monkeypatch.setenv("FNLAB_CACHE_GB", limit)
    with pytest.raises(ValueError, match="FNLAB_CACHE_GB must be a number"):
        use("a")
