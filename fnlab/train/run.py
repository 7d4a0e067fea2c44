"""A run's folder: its config, log, checkpoints and summary."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from fnlab.core.files import PARTIAL, to_json, write_text
from fnlab.core.tree import Tree
from fnlab.train import checkpoint
from fnlab.train.console import warn
from fnlab.train.options import launch_name

CONFIG, METRICS, SUMMARY = "config.json", "metrics.jsonl", "summary.json"
LAUNCH = ".launch"

Row = dict[str, Any]


class Run:
    """Reads a folder that `fit` wrote. It holds no absolute path that it needs, so it can move."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.best = self.folder / "checkpoints" / "best.msgpack"

    def exists(self) -> bool:
        names = (CONFIG, METRICS, SUMMARY, "checkpoints")
        return any((self.folder / name).exists() for name in names)

    def config(self) -> Row:
        return self._read(CONFIG)

    def summary(self) -> Row:
        return self._read(SUMMARY)

    def metrics(self) -> list[Row]:
        """The log's rows, without one that a kill has torn."""
        path = self.folder / METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}): mend or delete it") from None

    def checkpoints(self) -> list[Path]:
        """The numbered checkpoints, oldest first."""
        return sorted(self.folder.glob("checkpoints/step_" + "[0-9]" * 9 + ".msgpack"))

    def last_step(self) -> int:
        """Of the newest numbered checkpoint, or 0."""
        return max((int(path.stem.removeprefix("step_")) for path in self.checkpoints()), default=0)

    def path(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step_{step:09}.msgpack"

    def load(self, *, best: bool = False, device: torch.device | str | None = None) -> Tree:
        """The newest good checkpoint, or with `best` the one with the lowest `val_loss`."""
        paths = self.checkpoints() + ([self.best] if best and self.best.exists() else [])
        for path in reversed(paths):
            try:
                return checkpoint.load(path, device=device)
            except checkpoint.CheckpointError as error:
                if path == paths[0]:
                    raise
                warn(f"{error}; using the checkpoint before it")
        raise ValueError(f"{self.folder} has no checkpoint yet")

    def _read(self, name: str) -> Row:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError, NotADirectoryError:
            cause = f"it has no {name}" if self.folder.exists() else "it does not exist"
            raise ValueError(f"{self.folder} holds no run: {cause}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.folder / name} is damaged: {error}") from None

    def require_new(self) -> None:
        log = self.folder / METRICS
        stillborn = log.exists() and not (log.stat().st_size or self.best.parent.exists())
        if self.exists() and not stillborn:
            raise ValueError(f"{self.folder} already holds a run: resume it, or use another folder")

    def note_launch(self) -> None:
        if launch := launch_name():
            write_text(self.folder / LAUNCH, launch)

    def was_restarted(self) -> bool:
        """Whether `torchrun` began this folder, and has now started its processes again."""
        again, path = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0", self.folder / LAUNCH
        return again and path.exists() and path.read_text() == launch_name()

    def require_same(self, config: Row, may_change: Collection[str]) -> None:
        """Refuse a config that differs from the stored one, and name the differences."""
        old, new = self.config(), json.loads(to_json(config))
        found = [
            difference
            for name in {**old, **new}
            if name not in may_change
            for difference in _differences(name, old.get(name), new.get(name))
        ]
        if found:
            raise ValueError(f"cannot resume {self.folder}: " + "; ".join(found[:4]))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the folder's one writer. The system frees the lock when its process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(f"another process is training in {self.folder}") from None
        try:
            for folder in (self.folder, self.best.parent):
                for leftover in folder.glob(f".*{PARTIAL}"):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def write(self, name: str, content: Row) -> None:
        write_text(self.folder / name, to_json(content, indent=2))

    def log(self, row: Row) -> None:
        with (self.folder / METRICS).open("a") as file:
            file.write(to_json(row))

    def save(self, state: Tree, keep: int | None) -> None:
        """Write a checkpoint, and only then delete all but the last `keep`."""
        with (self.folder / METRICS).open("a") as file:
            os.fsync(file.fileno())  # After a power cut, the log must reach the checkpoint.
        checkpoint.save(self.path(state["step"]), state)
        for path in self.checkpoints()[:-keep] if keep else ():
            path.unlink()

    def rewind(self, step: int, best_is_later: bool) -> None:
        """Drop the log's rows after `step`. Later checkpoints are set aside, never deleted."""
        rows = self.metrics()
        if later := [path for path in self.checkpoints() if path > self.path(step)]:
            aside = self.folder / f"set_aside_{len(list(self.folder.glob('set_aside_*'))) + 1}"
            aside.mkdir()
            write_text(aside / METRICS, "".join(map(to_json, rows)))
            for path in later + [self.best] * best_is_later:
                path.rename(aside / path.name)
            warn(f"moved the checkpoints after step {step:,} to {aside}")
        elif best_is_later:  # Written just before a kill, and about to be reached again.
            self.best.unlink()
        kept = (to_json(row) for row in rows if row["step"] <= step)
        write_text(self.folder / METRICS, "".join(kept))


def _differences(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(f"{name}/{key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{name} was {str(old)[:40]} and is now {str(new)[:40]}"
