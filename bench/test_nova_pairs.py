"""Nova on pairs, with default options but for the run's length, beside a run of one segment.

A step runs one segment, so the run of one segment gets the same training time by taking as many
steps. Every test file has another seed than the data that the defaults were chosen on.
"""

import pytest

import fnlab
from bench import commands, pair_tasks
from bench.test_nova import SUDOKU_STEPS

pytestmark = pytest.mark.long
ONE_SEGMENT = ("--max_segments", 1, "--eval_segments", 1)
# The data, more options, and the targets for exact answers and for seconds.
TASKS = {
    "mazes_15": ("mazes/15", (), 0.99, 180),
    "mazes_31": ("mazes/31", (), 0.85, 900),
    "sorting": (pair_tasks.sorting, (), 0.99, 180),
    "addition": (pair_tasks.addition, (), 0.99, 180),
    "sudoku_axial": ("sudoku_hard.txt", ("--mixer", "axial", "--num_steps", 5000), 0.5, 600),
}


@pytest.fixture
def data(real_data, tmp_path):
    """The training and the test data of a task. Without the latter, the run's split is scored."""

    def find(source):
        if callable(source):
            return source(tmp_path / "train.csv", 0), source(tmp_path / "test.csv", 1, 1000)
        path = real_data(source)
        return (path / "a.csv", path / "b.csv") if path.is_dir() else (path, None)

    return find


def solved(run, test):
    scores = fnlab.load_model(run.folder).evaluate(test) if test else run.summary()
    return scores["solved"]


@pytest.mark.parametrize("name", TASKS)
def test_pairs(name, data, first_run, report):
    source, options, target, seconds = TASKS[name]
    train, test = data(source)
    run, _ = first_run("nova", "--data", train, *options, target=f"<= {seconds}")
    report("solved", solved(run, test), f">= {target}")
    report("mean segments", run.summary()["mean_segments"])
    if name == "mazes_15":
        report("solved at 31x31", solved(run, data("mazes/31")[1]), ">= 0.5")


@pytest.mark.parametrize("name", [*TASKS, "sudoku_units"])
def test_one_segment(name, data, once, report, tmp_path):
    source, options = TASKS.get(name, ("sudoku_hard.txt", ("--num_steps", SUDOKU_STEPS)))[:2]
    train, test = data(source)
    run, _ = once(commands.train, "nova", tmp_path / "run", "--data", train, *options, *ONE_SEGMENT)
    report("solved", solved(run, test))
    if name == "mazes_15":
        report("solved at 31x31", solved(run, data("mazes/31")[1]))


def test_arc(first_run, real_data, report):
    run, _ = first_run("nova", "--data", real_data("arc"), "--num_steps", 2000)
    for score in ("solved", "cell_accuracy"):
        report(score, run.summary()[score])
