"""How a sweep ends: its members in order, as a table, a summary and a plot."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from fnlab.core import tree
from fnlab.core.files import to_json
from fnlab.core.tree import Tree
from fnlab.loop.console import say, table
from fnlab.loop.grid import plain
from fnlab.loop.plots import figure
from fnlab.loop.record import Record
from fnlab.loop.run import SUMMARY, Row, Run

NAMED_CURVES = 10
BOOKKEEPING = ("step", "seconds", "params", "_100_loss", "bytes", "weights", "val_loss", "windows")


@dataclass(frozen=True)
class Member:
    """One run of a sweep. One that diverged has an `error`, and an empty `summary`."""

    name: str
    values: dict[str, Any]
    folder: Any
    summary: Row = field(default_factory=dict)
    error: str | None = None
    _state: Tree = field(default=None, repr=False)
    _definitions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)

    def load(self) -> Tree:
        """Its last `params` and `opt_state`, under those keys."""
        return self._state if self.folder is None else Run(self.folder).load()

    def ended(self, record: Record) -> Member:
        state = dict(zip(("params", "opt_state"), record.state, strict=True))
        return dataclasses.replace(
            self,
            summary=record.result.summary if record.result else {},
            error=str(record.failure) if record.failure else None,
            _state=None if self.folder else tree.to(state, "cpu"),
            _definitions=record.job.score_definitions or {},
        )


def report(members: list[Member], run: Run | None) -> list[Member]:
    """Rank by a score that means the same for every member.

    If there is none, members are ranked only within the groups for which it does.
    """
    score = _ranking_score(members)
    differing = _differing_settings(members, score)

    def order(member: Member) -> tuple[float, str]:
        value = member.summary.get(score)
        return value if value is not None and math.isfinite(value) else math.inf, member.name

    groups: dict[str, list[Member]] = {}
    for member in members:
        settings = [member._definitions.get(score, {}).get(name) for name in differing]
        groups.setdefault(to_json(settings), []).append(member)
    ranked = [x for key in sorted(groups) for x in enumerate(sorted(groups[key], key=order), 1)]
    members = [member for _, member in ranked]
    others = (n for n, x in members[0].summary.items() if isinstance(x, float) and n != score)
    columns = [score, *[name for name in others if not name.endswith(BOOKKEEPING)][:3]]
    table(
        [
            {"rank in group" if differing else "rank": place, "member": unquote(x.name)}
            | {name: "diverged" if x.error else x.summary.get(name) for name in columns}
            for place, x in ranked
        ]
    )
    if differing:
        say(
            f"Members cannot be ranked across {' or '.join(differing)}, which changes what {score} "
            "measures. Each is ranked only among those that share its value."
        )
    if run:
        entries = [
            {
                "name": x.name,
                "values": {key: plain(v) for key, v in x.values.items()},
                "error": x.error,
                **x.summary,
            }
            for x in members
        ]
        _plot(
            run,
            members,
            "loss" if score == "last_100_loss" else "val_loss",
        )
        ranking: Row = {"ranked_by": score}
        if differing:
            ranking = {"ranked_by": None, "not_comparable_across": differing, "groups_by": score}
        run.write(SUMMARY, ranking | {"members": entries})
    return members


def _ranking_score(members: list[Member]) -> str:
    """The preferred score of those that differ least in meaning, or else the last losses."""
    names = [*members[0]._definitions] or ["val_loss"]
    measured = [n for n in names if any(x.summary.get(n) is not None for x in members)]
    if not measured:
        return "last_100_loss"
    return min(measured, key=lambda name: len(_differing_settings(members, name)))


def _differing_settings(members: list[Member], score: str) -> list[str]:
    """The settings that decide what `score` measures, and in which the members differ."""
    definitions = [member._definitions.get(score, {}) for member in members]
    names = sorted({name for definition in definitions for name in definition})
    return [name for name in names if len({to_json(x.get(name)) for x in definitions}) > 1]


def _plot(run: Run, members: list[Member], score: str) -> None:
    with figure(run.folder / "sweep.png", 8.4, 4.2) as drawn:
        axes = drawn.subplots()
        for place, member in reversed(list(enumerate(members))):
            rows = [row for row in Run(member.folder).metrics() if row.get(score) is not None]
            named = {
                "label": unquote(member.name) + " (diverged)" * bool(member.error),
                "color": f"C{place}",
            }
            style = named if place < NAMED_CURVES else {"color": "0.8"}
            axes.plot([x["step"] for x in rows], [x[score] for x in rows], ".-", **style)
        # A member that has exploded must not flatten the others.
        ends = sorted(line.get_ydata()[0] for line in axes.lines if len(line.get_ydata()))
        low = min((min(line.get_ydata(), default=math.inf) for line in axes.lines), default=0)
        if ends and axes.get_ylim()[1] > (top := low + 4 * (ends[len(ends) // 2] - low)) > low:
            axes.set_ylim(low - 0.05 * (top - low), top)
        axes.set(xlabel="step", ylabel=score)
        axes.grid(alpha=0.3)
        drawn.legend(loc="outside right upper", fontsize=8, reverse=True)
