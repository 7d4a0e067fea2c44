"""A run's folder: its config, log, checkpoints and summary."""

import filecmp
import itertools
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from fnlab import checkpoint
from fnlab.core.files import PARTIAL_WRITES, to_json, write_text
from fnlab.core.tree import Tree
from fnlab.distributed.launch import launch_name
from fnlab.loop import outputs
from fnlab.loop.console import warn
from fnlab.loop.health import recorded_fault
from fnlab.loop.jobs import DivergedError
from fnlab.optim.evaluation import eval_params

CONFIG, METRICS, SUMMARY = "config.json", "metrics.jsonl", "summary.json"
LAUNCH = ".launch"  # Names the `torchrun` launch that last wrote the folder.

Row = dict[str, Any]


class Run:
    """The folder of a training run, as `fit` and the commands write it. It may have been moved.

    Args:
        folder: The run's `output_dir`. Nothing is read until a method is called.

    Attributes:
        folder: That folder, as a `Path`.
        best: The path of the checkpoint with the best score, which may not exist. The score is
            `val_loss`, unless the run was given another `monitor`.

    Example:
        >>> run = Run("runs/first")
        >>> run.path(500).as_posix()
        'runs/first/checkpoints/step_000000500.msgpack'
        >>> params = run.load(best=True)["params"]  # doctest: +SKIP
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.best = self.folder / "checkpoints" / "best.msgpack"

    def exists(self) -> bool:
        """Whether the folder has any of a run's files."""
        return bool(self._files())

    def has_checkpoint(self) -> bool:
        """Whether the folder has a numbered checkpoint or a best one."""
        return bool(self.checkpoints()) or self.best.exists()

    def config(self) -> Row:
        """Read `config.json`, which has the run's options.

        Raises:
            ValueError: If the file is missing or damaged.
        """
        return self._read(CONFIG)

    def summary(self) -> Row:
        """Read `summary.json`, which has the scores of a finished run.

        Raises:
            ValueError: If the file is missing or damaged.
        """
        return self._read(SUMMARY)

    def metrics(self) -> list[Row]:
        """Read the rows of `metrics.jsonl`, without a last row that a kill has cut short.

        Returns:
            A dict for each row, with `step`, `seconds`, `loss` and the other metrics.

        Raises:
            ValueError: If an earlier row is damaged.
        """
        path = self.folder / METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            rows = [json.loads(line) for line in lines]
            if not all(isinstance(row, dict) and {"step", "seconds"} <= row.keys() for row in rows):
                raise ValueError("a row lacks its step or its seconds")
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}): mend or delete it") from None
        return rows

    def checkpoints(self) -> list[Path]:
        """List the numbered checkpoints, oldest first."""
        return sorted(self.folder.glob("checkpoints/step_" + "[0-9]" * 9 + ".msgpack"))

    def last_step(self) -> int:
        """Return the step of the newest numbered checkpoint, or 0 if there is none."""
        return max((int(path.stem.removeprefix("step_")) for path in self.checkpoints()), default=0)

    def path(self, step: int) -> Path:
        """Return the path of the checkpoint of a step, which may not exist."""
        return self.folder / "checkpoints" / f"step_{step:09}.msgpack"

    def load(self, *, best: bool = False, device: torch.device | str | None = None) -> Tree:
        """Load the newest checkpoint that is not damaged, even if the run had diverged by then.

        Args:
            best: Prefer the checkpoint with the best score.
            device: Where to put the tensors. By default, on the CPU.

        Returns:
            A dict whose keys include `params`, `opt_state` and `step`.

        Raises:
            ValueError: If the folder has no checkpoint that can be read.
        """
        return self.find(best=best, device=device)[1]

    def find(
        self, *, best: bool = False, device: torch.device | str | None = None
    ) -> tuple[Path, Tree]:
        """Return the path and the content of the checkpoint that `load` chooses."""
        paths = self.checkpoints()[::-1]
        if self.best.exists():
            paths.insert(0 if best else len(paths), self.best)  # Otherwise it is the last resort.
        for path in paths:
            try:
                return path, checkpoint.load(path, device=device)
            except checkpoint.CheckpointError as error:
                if path == paths[-1]:
                    raise
                warn(f"{error}; using the checkpoint before it")
        raise ValueError(f"{self.folder} has no checkpoint yet")

    def load_healthy(self, *, best: bool = False) -> Tree:
        """Load a checkpoint as `load` does, but never one that had diverged.

        If the checkpoint had diverged or was worse than the run's start, the last healthy one is
        used instead, with a warning. Without `check_health`, a run is judged by its losses.

        Args:
            best: Prefer the checkpoint with the best score.

        Returns:
            A dict whose keys include `params`, `opt_state` and `step`. The `params` are the
            weights to evaluate, which `optim.eval_params` gives.

        Raises:
            DivergedError: If no checkpoint is healthy.
        """
        chosen = self.load()
        trouble = f"{self.folder} had diverged at step {chosen['step']:,}"
        latest_fault = recorded_fault(chosen)
        if best and self.best.exists():
            chosen = self.load(best=True)
        if chosen_fault := recorded_fault(chosen):
            candidates = (_last_healthy(self.checkpoints()), _last_healthy([self.best]))
            healthy = [found[1] for found in candidates if found]
            if not healthy:
                raise DivergedError(
                    f"{trouble} ({latest_fault or chosen_fault}), and has no healthy checkpoint: "
                    "train again with a lower --lr"
                )
            chosen = max(healthy, key=lambda saved: saved["step"])
        if latest_fault:
            step = chosen["step"]
            warn(f"{trouble} ({latest_fault}); using its healthy checkpoint of step {step:,}")
        return chosen | {"params": eval_params(chosen["params"], chosen["opt_state"])}

    def _files(self) -> list[Path]:
        named = [self.folder / CONFIG, self.folder / METRICS, self.folder / SUMMARY, self.best]
        return [path for path in named if path.exists(follow_symlinks=False)] + self.checkpoints()

    def _read(self, name: str) -> Row:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError, NotADirectoryError:
            cause = f"it has no {name}" if self.folder.exists() else "it does not exist"
            raise ValueError(f"{self.folder} holds no run: {cause}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.folder / name} is damaged: {error}") from None

    def require_new(self) -> None:
        """Refuse a folder that holds a run, unless that run failed before it wrote anything."""
        self._require_own_files()
        config = self.folder / CONFIG
        unstarted = self._files() == [config, self.folder / METRICS] and self._log_is_empty()
        if self.exists() and not (unstarted and outputs.is_ours(config)):
            raise ValueError(f"{self.folder} already holds a run: resume it, or use another folder")

    def _require_own_files(self) -> None:
        """Refuse a folder in which a file of the user's has a name that a run needs."""
        files, summary = self._files(), self.folder / SUMMARY
        if files and not self._has_own_config():
            foreign = files[0]
        elif summary in files and not self._keys(SUMMARY) & {"checkpoint", "ranked_by"}:
            foreign = summary
        else:
            return
        raise ValueError(
            f"{foreign} is damaged or belongs to no run of fnlab, and training would replace it: "
            "move it, or use another folder"
        )

    def _has_own_config(self) -> bool:
        """Whether a run wrote the config, going by the ledger or else by the other files."""
        if outputs.is_ours(self.folder / CONFIG):
            return True
        keys = self._keys(CONFIG)
        if "sweep" in keys:
            return any(self.folder.glob(f"*=*/{CONFIG}"))
        if not {"seed", "num_steps"} <= keys:
            return False
        return self.has_checkpoint() or self._log_is_empty() or bool(self.metrics())

    def _log_is_empty(self) -> bool:
        log = self.folder / METRICS
        return log.is_file() and not log.stat().st_size

    def _keys(self, name: str) -> set[str]:
        try:
            return set(self._read(name))
        except ValueError, IsADirectoryError:
            return set()

    def note_launch(self) -> None:
        """Record which `torchrun` launch is writing the folder, for `was_restarted`."""
        if launch := launch_name():
            write_text(self.folder / LAUNCH, launch)

    def was_restarted(self) -> bool:
        """Whether `torchrun` began this folder, and has now started its processes again."""
        again, path = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0", self.folder / LAUNCH
        return again and path.exists() and path.read_text() == launch_name()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder against other writers. A process that is killed frees it too."""
        self._require_own_files()
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(f"another process is training in {self.folder}") from None
        try:
            for folder in (self.folder, self.best.parent):
                for leftover in folder.glob(PARTIAL_WRITES):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def write(self, name: str, content: Row) -> None:
        """Write the config or the summary as JSON."""
        path, text = self.folder / name, to_json(content, indent=2)
        if name == CONFIG:
            if path.exists():
                outputs.claim_old_results(self.folder)
            outputs.claim(path, text.encode())
        write_text(path, text)

    def log(self, row: Row) -> None:
        """Append a row to the log."""
        with (self.folder / METRICS).open("a") as file:
            file.write(to_json(row))

    def save(self, state: Tree, keep: int | None) -> None:
        """Write a checkpoint, and only then delete all but the last `keep` and the last healthy."""
        with (self.folder / METRICS).open("a") as file:
            os.fsync(file.fileno())  # After a power cut, the log must not end before it.
        checkpoint.save(self.path(state["step"]), state)
        old = self.checkpoints()[:-keep] if keep else []
        healthy = _last_healthy(self.checkpoints()) if old and recorded_fault(state) else None
        for path in old:
            if not healthy or path != healthy[0]:
                path.unlink()

    def rewind(self, step: int, source: Path | None, outdated: Collection[Path]) -> None:
        """Take the folder back to `step`, whose checkpoint is `source`.

        Nothing is deleted. Later checkpoints and the `outdated` files are moved to a new folder,
        which also gets the log as it stood.
        """
        rows, current = self.metrics(), self.path(step)
        kept = [row for row in rows if row["step"] <= step]
        moved = [path for path in self.checkpoints() if path > current] + list(outdated)
        if current.exists() and not (source and filecmp.cmp(source, current, shallow=False)):
            moved.append(current)
        if moved or kept != rows:
            names = (self.folder / f"set_aside_{number}" for number in itertools.count(1))
            aside = next(path for path in names if not path.exists())
            aside.mkdir()
            write_text(aside / METRICS, "".join(map(to_json, rows)))
            for path in moved:
                path.rename(aside / path.name)
            warn(f"The results that going on from step {step:,} replaces are kept in {aside}")
        write_text(self.folder / METRICS, "".join(map(to_json, kept)))


def _last_healthy(paths: list[Path]) -> tuple[Path, Tree] | None:
    """Return the path and content of the last checkpoint in `paths` that is whole and healthy."""
    for path in reversed(paths):
        with suppress(checkpoint.CheckpointError, FileNotFoundError):
            if not recorded_fault(saved := checkpoint.load(path)):
                return path, saved
    return None
