"""Options, side-by-side timing, and the table of figures that ends a benchmark run."""

import itertools
import statistics
from pathlib import Path

import pytest

import fnlab
from fnlab.perf.timing import seconds_a_call

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long quality benchmarks")
    parser.addoption("--real-data", type=Path, help="the folder that docs/performance.md describes")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))


@pytest.fixture
def real_data(request):
    """Gives the path of a data set by name, or skips."""

    def find(name):
        folder = request.config.getoption("--real-data")
        if folder is None or not (folder / name).exists():
            pytest.skip(f"needs {name} in --real-data")
        return folder / name

    return find


@pytest.fixture
def report(request, benchmark):
    """Adds a figure, with its target, to the closing table."""

    def add(name, value, target=""):
        shown = f"{value:.4g}" if isinstance(value, float) else str(value)
        ROWS.append((request.node.name.removeprefix("test_"), name, shown, target))
        benchmark.extra_info[name] = value

    return add


@pytest.fixture
def once(benchmark):
    """Runs a long job a single time, as the benchmark."""
    return lambda fn, *args: benchmark.pedantic(fn, args, rounds=1)


@pytest.fixture
def race(once, report):
    """Median seconds a call of each function. They take turns, so that drift hits all alike."""

    def measure(fns, seconds):
        times, device = {name: [] for name in fns}, fnlab.find_device()
        for fn in fns.values():  # Compile, and warm up.
            fn()
            seconds_a_call(fn, device, 1, seconds / 5)
        for _, (name, fn) in itertools.product(range(5), fns.items()):
            times[name].append(seconds_a_call(fn, device, 1, seconds / 5))
        return {name: statistics.median(values) for name, values in times.items()}

    def run(fns, seconds=3.0):
        medians = once(measure, fns, seconds)
        for name, value in medians.items():
            report(f"{name}, ms", 1e3 * value)
        return medians

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    rows = [("benchmark", "figure", "measured", "target"), *ROWS]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        terminalreporter.line("  ".join(map(str.ljust, row, widths, strict=True)))
