"""Ranks the members of a sweep, and reports them as a table, a summary and a plot."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.loop.console import say, table
from fnlab.loop.grid import plain
from fnlab.loop.health import FAULT
from fnlab.loop.monitor import Monitor
from fnlab.loop.plots import figure
from fnlab.loop.run import SUMMARY, Row, Run
from fnlab.loop.tracker import Tracker
from fnlab.optim.evaluation import eval_params

TRAINING_LOSS = "last_100_loss"  # Ranks a sweep that has no other score.
MAX_LABELLED_CURVES = 10
MAX_EXTRA_COLUMNS = 3
# Entries of a summary that end in one of these get no extra column in the table.
NOT_SHOWN = ("step", "seconds", "params", "_100_loss", "bytes", "weights", "val_loss", "windows")


@dataclass(frozen=True)
class Member:
    """One run of a sweep.

    Attributes:
        name: Its values as text, such as `"lr=0.1,seed=0"`, which also names its folder.
        values: The arguments that `make` was called with.
        folder: Its run's folder, if the sweep has an `output_dir`.
        summary: As in its `summary.json`. It is empty if the steps stopped being finite.
        error: How it diverged, if it did.
    """

    name: str
    values: dict[str, Any]
    folder: Path | None
    summary: Row = field(default_factory=dict)
    error: str | None = None
    _state: Tree = field(default=None, repr=False)
    # For each score in order of preference, the settings that decide what it measures.
    _definitions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    _monitor: Monitor = field(default_factory=Monitor, repr=False)
    _best: Tree = field(default=None, repr=False)

    def load(self, *, best: bool = False) -> Tree:
        """Return its last state, on the CPU, as a dict with the keys `params` and `opt_state`.

        As in a `Result`, the `params` of a schedule-free optimizer are its evaluation weights.

        Args:
            best: Prefer the state with the best score. Without a folder, that has only `params`.
        """
        if best and self._best is not None:
            return {"params": self._best}
        state = self._state if self.folder is None else Run(self.folder).load(best=best)
        return state | {"params": eval_params(state["params"], state["opt_state"])}

    def with_outcome(self, tracker: Tracker, knobs: Iterable[tuple[str, float]]) -> Member:
        """Return this member with the results of its run, whose loss read these `knob` values."""
        params, opt_state = tracker.state
        summary = tracker.result.summary if tracker.result and not tracker.failure else {}
        definitions = dict(tracker.job.score_definitions or {tracker.job.monitor: {}})
        # A penalty or a dropout rate changes the training loss of the very same weights.
        loss_settings = dict(next(iter(definitions.values())))
        for name, value in knobs:
            loss_settings[f"the knob {name}"] = [*loss_settings.get(f"the knob {name}", ()), value]
        definitions.setdefault(TRAINING_LOSS, loss_settings)
        state = {"params": params, "opt_state": opt_state}
        return dataclasses.replace(
            self,
            summary=summary,
            error=_divergence(tracker, summary),
            _state=None if self.folder else tree.to(state, "cpu"),
            _definitions=definitions,
            _monitor=tracker.validation.monitor,
            _best=None if self.folder else tracker.validation.best_params,
        )


def _divergence(tracker: Tracker, summary: Row) -> str | None:
    """Say how a run diverged, if it did."""
    if tracker.failure:
        return str(tracker.failure)
    if not math.isfinite(val_loss := tracker.validation.scores.get("val_loss", 0)):
        return f"its val_loss is {val_loss}"
    return summary.get(FAULT)


def rank_members(members: list[Member]) -> list[Member]:
    """Return the members in the order in which `report` lists them."""
    return [member for group in _ranked_groups(members) for member in group]


def report(members: list[Member], run: Run | None) -> list[Member]:
    """Rank the members, print their table, and write the summary and the plot to `run`, if given.

    They are ranked by a score that means the same for all of them. If there is none, they are
    ranked only within the groups for which it does.
    """
    score, groups = _ranking_score(members), _ranked_groups(members)
    differing = _differing_settings(members, score)
    ranked = [member for group in groups for member in group]
    _print_table(groups, score)
    if differing:
        say(
            f"Members cannot be ranked across {' or '.join(differing)}, which changes what {score} "
            "measures. Each is ranked only among those that share its value."
        )
    if run:
        entries = [
            {
                "name": member.name,
                "values": {key: plain(value) for key, value in member.values.items()},
                "error": member.error,
                **member.summary,
            }
            for member in ranked
        ]
        _plot(run, ranked, "loss" if score == TRAINING_LOSS else ranked[0]._monitor.name)
        ranking: Row = {"ranked_by": score}
        if differing:
            ranking = {"ranked_by": None, "not_comparable_across": differing, "groups_by": score}
        run.write(SUMMARY, ranking | {"members": entries})
    return ranked


def _ranked_groups(members: list[Member]) -> list[list[Member]]:
    """Group the members that can be compared, and sort each group with its best member first."""
    score = _ranking_score(members)
    differing = _differing_settings(members, score)

    def order(member: Member) -> tuple[bool, float, str]:
        value = member.summary.get(score)
        is_valid = value is not None and math.isfinite(value)
        sign = member._monitor.sign if score == member._monitor.name else 1
        place = sign * member.summary[score] if is_valid else math.inf
        return bool(member.error), place, member.name

    groups: dict[tuple[str, ...], list[Member]] = {}
    for member in sorted(members, key=order):
        settings = tuple(_setting(member, score, name) for name in differing)
        groups.setdefault(settings, []).append(member)
    return [groups[key] for key in sorted(groups, key=lambda k: (bool(groups[k][0].error), k))]


def _ranking_score(members: list[Member]) -> str:
    """Choose the score whose definition differs least, and among equals the most preferred."""
    names = dict.fromkeys(name for member in members for name in member._definitions)
    measured = [
        name
        for name in names
        if name != TRAINING_LOSS and any(x.summary.get(name) is not None for x in members)
    ]

    def drawbacks(name: str) -> tuple[int, int]:
        missing = sum(name not in x.summary for x in members if not x.error)
        return len(_differing_settings(members, name)), missing

    return min(measured, key=drawbacks, default=TRAINING_LOSS)


def _differing_settings(members: list[Member], score: str) -> list[str]:
    """Name the settings that decide what `score` measures, and in which the members differ."""
    names = sorted({name for member in members for name in member._definitions.get(score, {})})
    return [name for name in names if len({_setting(x, score, name) for x in members}) > 1]


def _setting(member: Member, score: str, name: str) -> str:
    """Return a setting as text that can be compared. It may be any object, such as a function."""
    return json.dumps(member._definitions.get(score, {}).get(name), default=str)


def _print_table(groups: list[list[Member]], score: str) -> None:
    floats = [name for name, x in groups[0][0].summary.items() if isinstance(x, float)]
    extras = [name for name in floats if name != score and not name.endswith(NOT_SHOWN)]
    columns = [score, *extras[:MAX_EXTRA_COLUMNS]]
    if len({x.summary["step"] for group in groups for x in group if not x.error}) > 1:
        columns.append("step")  # A member may lead only because it has trained for longer.
    rank_title = "rank in group" if len(groups) > 1 else "rank"
    table(
        [
            {rank_title: place, "member": unquote(member.name)}
            | {name: "diverged" if member.error else member.summary.get(name) for name in columns}
            for group in groups
            for place, member in enumerate(group, 1)
        ]
    )


def _plot(run: Run, members: list[Member], score: str) -> None:
    with figure(run.folder / "sweep.png", 8.4, 4.2) as drawn:
        axes = drawn.subplots()
        for place, member in reversed(list(enumerate(members))):  # The best is drawn on top.
            logged = Run(run.folder / member.name).metrics()
            rows = [row for row in logged if row.get(score) is not None]
            label = f"{unquote(member.name)} (diverged)" if member.error else unquote(member.name)
            labelled = place < MAX_LABELLED_CURVES
            style = {"label": label, "color": f"C{place}"} if labelled else {"color": "0.8"}
            axes.plot([x["step"] for x in rows], [x[score] for x in rows], ".-", **style)
        # Limit the axis, so that a member whose loss has exploded does not flatten the others.
        if curves := [line.get_ydata() for line in axes.lines if len(line.get_ydata())]:
            low = min(min(curve) for curve in curves)
            median_start = sorted(curve[0] for curve in curves)[len(curves) // 2]
            top = low + 4 * (median_start - low)
            if low < top < axes.get_ylim()[1]:
                axes.set_ylim(low - 0.05 * (top - low), top)
        axes.set(xlabel="step", ylabel=score)
        axes.grid(alpha=0.3)
        drawn.legend(loc="outside right upper", fontsize=8, reverse=True)
