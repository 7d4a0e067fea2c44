"""Options, side-by-side timing, and the table of figures that ends a benchmark run."""

import itertools
import statistics
from pathlib import Path

import pytest
import torch

import fnlab
from bench import commands
from bench.figures import Figure, table
from fnlab.perf.timing import seconds_per_call

FIGURES = []


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long quality benchmarks")
    parser.addoption("--real-data", type=Path, help="the folder that docs/performance.md describes")
    parser.addoption("--figures", type=Path, help="a file to append each figure to when measured")
    parser.addoption(
        "--other-python",
        type=Path,
        help="the Python of an environment with another fnlab, whose steps to time against these",
    )
    parser.addoption("--statsforecast-python", type=Path, help="A Python with statsforecast.")
    parser.addoption(
        "--patchtst-python",
        type=Path,
        help="the Python of an environment with neuralforecast, to compare the forecaster with",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "other_python: a benchmark that needs --other-python")


def pytest_report_header():
    return f"torch {torch.__version__}, threads: {torch.get_num_threads()}"


def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker, option in (("long", "--long"), ("other_python", "--other-python")):
            if item.get_closest_marker(marker) and not config.getoption(option):
                item.add_marker(pytest.mark.skip(reason=f"needs {option}"))


@pytest.fixture(autouse=True)
def fresh_torch_compile():
    """After a few models have used one function, `torch.compile` would run it eagerly."""
    torch.compiler.reset()


@pytest.fixture(scope="session")
def real_data(request):
    """Gives the path of a data set by name, or skips."""

    def find(name):
        folder = request.config.getoption("--real-data")
        if folder is None or not (folder / name).exists():
            pytest.skip(f"needs {name} in --real-data")
        return (folder / name).absolute()

    return find


@pytest.fixture
def report(request, benchmark, capsys):
    """Prints a figure at once, and adds it to the closing table. `figures.meets` reads targets."""

    def add(name, value, target=""):
        figure = Figure(request.node.name.removeprefix("test_"), name, value, target)
        line = " | ".join(filter(None, figure.cells()))
        with capsys.disabled():
            print(f"\n{line}", end=" ", flush=True)
        if path := request.config.getoption("--figures"):
            with path.open("a", encoding="utf-8") as file:
                print(line, file=file)
        FIGURES.append(figure)
        benchmark.extra_info[name] = value

    return add


@pytest.fixture
def first_run(once, report, tmp_path):
    """Trains a system as on a new machine, and reports its times. Gives the run and its seconds."""

    def train(name, *args, target=""):
        with commands.empty_caches() as env:
            run, seconds = once(lambda: commands.train(name, tmp_path / "first", *args, **env))
        report("precision", commands.precision_of(run.config()))
        report("whole process with empty caches, s", seconds, target)
        report("compiling, s", run.summary()["compile_seconds"], "< 45")
        report("training, s", run.summary()["train_seconds"])
        return run, seconds

    return train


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
            seconds_per_call(fn, device, 1, seconds / 5)
        for _, (name, fn) in itertools.product(range(5), fns.items()):
            times[name].append(seconds_per_call(fn, device, 1, seconds / 5))
        return {name: statistics.median(values) for name, values in times.items()}

    def run(fns, seconds=3.0):
        medians = once(measure, fns, seconds)
        for name, value in medians.items():
            report(f"{name}, ms", 1e3 * value)
        return medians

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for line in table(FIGURES):
        terminalreporter.line(line)
