"""Finding a system by its name. This module loads without torch."""

import pkgutil
lazy from importlib.metadata import entry_points

from fnlab.train.system import System

BUILT_IN = {
    "agent": "fnlab.train.agent:SYSTEM",
    "forecast": "fnlab.train.forecasting:SYSTEM",
    "iris": "fnlab.train.iris:SYSTEM",
    "nova": "fnlab.train.nova:SYSTEM",
    "ternary": "fnlab.train.ternary:SYSTEM",
}
ENTRY_POINTS = "fnlab.systems"  # The group under which another package announces a system.


def system_names() -> list[str]:
    """The names of the built-in systems, and then of those that installed packages announce."""
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names - BUILT_IN.keys())]


def find_system(system: str | System) -> System:
    """The system of this name. A system itself is returned as it is."""
    if not isinstance(system, str):
        if isinstance(system, type) or not hasattr(system, "job"):
            found = "a class" if isinstance(system, type) else f"a {type(system).__name__}"
            raise ValueError(f"give a system by its name or as an instance of System, not {found}")
        return system
    if system in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[system])
    if system not in system_names():
        names = ", ".join(system_names())
        raise ValueError(f"there is no system {system[:40]}: there are {names}")
    return entry_points(group=ENTRY_POINTS)[system].load()
