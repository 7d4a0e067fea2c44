import dataclasses

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fnlab
from fnlab import EarlyStopping, ReduceLROnPlateau, optim, tree
from fnlab.compile.stepper import Stepper
from fnlab.data import batches
from fnlab.loop.fitting import run

X = torch.linspace(-1, 1, 40).reshape(20, 2)
# The `val_loss` at steps 2, 4, 6 and so on.
SCORES = [5, 4, 4.5, 4.2, 3, 3.5, 3.6, 3.1, 3.7, 3.2, 2, 2.5]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("fnlab.loop.tracker.plot_losses", lambda *args: None)
    monkeypatch.setattr("fnlab.loop.ranking._plot", lambda *args: None)


def job(folder=None, lr=0.1, **options):
    def loss_fn(params, x, key):
        errors = (x * params["w"] - x.sin()).square()
        return errors.mean(), {"by_column": errors.mean(0)}

    def evaluate(params, opt_state):
        return {"val_loss": SCORES[int(opt_state["step"]) // 2 - 1], "size": params["w"].sum()}

    rule = optim.sgd(lr, momentum=0.5)
    defaults = {"num_steps": 24, "evaluate": evaluate, "log_every": 3, "eval_every": 2}
    options = defaults | {"save_every": 5, "output_dir": folder} | options
    data = options.pop("data", batches(X, 8))
    return fnlab.Job(*fnlab.make_step(loss_fn, rule), {"w": torch.zeros(2)}, data, **options)


def contents(folder):
    saved = fnlab.Run(folder)
    rows = [{n: x for n, x in row.items() if n != "seconds"} for row in saved.metrics()]
    summary = {n: x for n, x in saved.summary().items() if not n.endswith("seconds")}
    return rows, summary, saved.checkpoints()[-1].read_bytes(), saved.best.read_bytes()


def same(a, b):
    assert_close(a, b, atol=0, rtol=0)


class Averaging(fnlab.Callback):
    """Adds noise to the weights at each validation, and ends the run on their mean."""

    def on_validation(self, event):
        event.memory.setdefault("seen", []).append(event.params["w"].clone())
        event.params["w"].add_(0.01 * torch.randn(2))

    def on_end(self, event):
        seen = [*event.memory.pop("seen"), event.params["w"]]
        return {"w": torch.stack(seen).mean(0)}, event.opt_state


class At(fnlab.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_log(self, event):
        return self.action(event) if event.step == self.step else None


CALLBACKS = [Averaging(), ReduceLROnPlateau(2, factor=0.5), EarlyStopping(4)]


def test_early_stopping_ends_at_its_patience_with_the_best_parameters():
    result = run(job(callbacks=[EarlyStopping(3)]))
    assert (result.summary["step"], result.summary["best_step"]) == (16, 10)
    assert "val_loss has not improved in 3" in result.summary["stopped"]
    same(result.best_params, run(job(num_steps=10)).params)
    assert run(job(callbacks=[EarlyStopping(1, min_delta=1.5)])).summary["step"] == 4


def test_reduce_on_plateau_matches_torch_and_traces_once(monkeypatch):
    reference = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        reference, factor=0.5, patience=1, threshold=0, min_lr=0.02
    )
    expected, rates, steppers = [], [], []
    for score in SCORES:
        expected.append(reference.param_groups[0]["lr"])
        scheduler.step(score)

    class Rates(fnlab.Callback):
        def on_validation(self, event):
            rates.append(event.scalars["lr"])

    compile = Stepper.compile
    monkeypatch.setattr(Stepper, "compile", lambda *x: (steppers.append(x[0]), compile(*x))[1])
    result = run(job(callbacks=[ReduceLROnPlateau(2, factor=0.5, min_lr=0.02), Rates()]))
    assert rates == pytest.approx(expected)
    assert len(steppers) == 1
    assert result.params["w"] is steppers[0].state[0]["w"]


def test_every_rate_of_a_partition_is_lowered_with_its_floor():
    rates = {"a": optim.warmup_cosine(0.4, 1, 9, floor=0.2), "b": 0.1}
    rule = optim.partition({n: optim.sgd(x) for n, x in rates.items()}, lambda name, _: name)
    init, step = fnlab.make_step(lambda p, x, key: (p["a"] + p["b"], {}), rule)
    params = {"a": torch.zeros(()), "b": torch.zeros(())}
    options = {"num_steps": 3, "eval_every": 1, "evaluate": lambda *_: {"val_loss": 1}}
    callbacks = [ReduceLROnPlateau(1, factor=0.5)]
    result = fnlab.fit(init, step, params, [X], callbacks=callbacks, **options)
    moved = (rates["a"](torch.arange(3)) * torch.tensor([1, 1, 0.5])).sum()
    assert_close(result.params, {"a": -moved, "b": torch.tensor(-0.25)})


@pytest.mark.parametrize("crash", [6, 18])
def test_a_run_with_callbacks_resumes_to_the_bit(tmp_path, crash):
    whole = run(job(tmp_path / "whole", callbacks=CALLBACKS))
    assert whole.summary["step"] == 18
    same(fnlab.Run(tmp_path / "whole").load()["params"], whole.params)
    assert whole.summary["size"] == whole.params["w"].sum()
    with pytest.raises(ZeroDivisionError):
        run(job(tmp_path / "cut", callbacks=[At(crash, lambda _: 1 / 0), *CALLBACKS]))
    for _ in range(2):  # The second time, it has already stopped.
        resumed = run(job(tmp_path / "cut", callbacks=CALLBACKS, resume=True))
        assert contents(tmp_path / "cut") == contents(tmp_path / "whole")
        same((resumed.params, resumed.best_params), (whole.params, whole.best_params))
    assert not list(tmp_path.glob("cut/set_aside*/summary.json"))


def test_the_best_checkpoint_has_the_scored_weights_and_resumes_with_the_changed_ones(tmp_path):
    whole = run(job(tmp_path / "whole", callbacks=CALLBACKS))
    best = fnlab.Run(tmp_path / "whole").load(best=True)
    assert best["scores"]["size"] == best["params"]["w"].sum() == whole.best_params["w"].sum()
    branch = job(
        tmp_path / "branch", callbacks=CALLBACKS, resume=fnlab.Run(tmp_path / "whole").best
    )
    same(run(branch).params, whole.params)


def test_a_stopped_run_goes_on_exactly_once_nothing_stops_it(tmp_path):
    patient = [*CALLBACKS[:2], EarlyStopping(9)]
    run(job(tmp_path / "whole", callbacks=patient))
    stopping = [*CALLBACKS, At(3, lambda event: event.stop())]
    for resume in (False, True):
        result = run(job(tmp_path / "cut", callbacks=stopping, resume=resume))
        assert (result.summary["step"], result.summary["size"]) == (3, result.params["w"].sum())
    assert run(job(tmp_path / "cut", callbacks=CALLBACKS, resume=True)).summary["step"] == 18
    run(job(tmp_path / "cut", callbacks=patient, resume=True))
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_a_hyperparameter_that_a_callback_has_set_survives_a_resume(tmp_path):
    callbacks = [At(3, lambda event: (event.params, optim.set_hyper(event.opt_state, momentum=0)))]
    run(job(tmp_path, num_steps=6, callbacks=callbacks))
    resumed = run(job(tmp_path, callbacks=callbacks, resume=True))
    same(resumed.params, run(job(callbacks=callbacks)).params)


@pytest.mark.parametrize("chunk", [1, 2])
def test_members_of_a_sweep_stop_apart_and_resume(tmp_path, chunk):
    def make(lr):
        return job(lr=lr, monitor="size", mode="max")

    def sweep(folder, *more, resume=False):
        options = {"output_dir": folder, "chunk": chunk, "resume": resume}
        return fnlab.sweep(make, {"lr": [0.1, 2.0]}, callbacks=[*more, *callbacks], **options)

    callbacks = [ReduceLROnPlateau(1, factor=0.5), EarlyStopping(2), Averaging()]
    members = sweep(tmp_path / "whole")
    assert [x.name for x in members] == ["lr=2.0", "lr=0.1"]
    assert members[0].summary["step"] < 18 < members[1].summary["step"]
    with pytest.raises(ZeroDivisionError):
        sweep(tmp_path / "cut", At(18, lambda _: 1 / 0))
    sweep(tmp_path / "cut", resume=True)
    for member, in_memory in zip(members, sweep(None), strict=True):
        assert contents(tmp_path / "cut" / member.name) == contents(member.folder)
        alone = run(make(**member.values).with_callbacks(callbacks))
        assert_close(member.load()["params"], alone.params)
        assert_close(in_memory.load(best=True)["params"], alone.best_params)


def test_the_highest_score_can_be_the_best_and_a_resume_keeps_to_it(tmp_path):
    result = run(job(tmp_path, monitor="val_loss", mode="max"))
    assert (result.summary["best_step"], result.summary["best_val_loss"]) == (2, 5)
    same(result.best_params, fnlab.Run(tmp_path).load(best=True)["params"])
    with pytest.raises(ValueError, match="monitor was max val_loss"):
        run(job(tmp_path, resume=True))


@pytest.mark.parametrize(
    ("data", "epochs", "steps", "every"),
    [(batches(X, 4), 2.2, 11, 5), (batches(X, 6), 1, 4, 3), (DataLoader(X, 8), 2, 6, 3)],
)
def test_epochs_set_the_length_and_the_validations(data, epochs, steps, every):
    made = job(data=data, num_steps=0, num_epochs=epochs, eval_every=None)
    made = dataclasses.replace(made, seed=1)
    assert (made.num_steps, made.eval_every) == (steps, every)


def test_metrics_that_are_arrays_are_averaged_and_logged(tmp_path):
    def evaluate(params, opt_state):
        parts = [{"counts": torch.eye(2), "weight": 3}, {"counts": torch.ones(2, 2), "weight": 1}]
        return fnlab.train.average(parts)

    result = run(job(tmp_path, evaluate=evaluate, eval_every=12))
    assert result.summary["counts"] == [[1, 0.25], [0.25, 1]]
    for row in fnlab.Run(tmp_path).metrics():
        assert sum(row["by_column"]) / 2 == pytest.approx(row["loss"])


def returning(make):
    return {"callbacks": [At(3, make)]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_epochs": 2}, "either num_steps or num_epochs"),
        ({"num_epochs": 2, "num_steps": 0, "data": lambda i: X}, "data with a length"),
        ({"monitor": "size"}, "say which size is best"),
        ({"monitor": "acc", "mode": "max"}, "no acc to monitor: there are val_loss, size"),
        ({"callbacks": [EarlyStopping]}, "list of fnlab.Callback objects"),
        ({"callbacks": [EarlyStopping()], "evaluate": None}, "needs `evaluate`"),
        ({"callbacks": [EarlyStopping(monitor="by_column", mode="min")]}, "not a single number"),
        ({"callbacks": [ReduceLROnPlateau(min_lr=0.1)], "lr": lambda count: 0.1}, "named peak"),
        (returning(lambda event: True), r"call event.stop\(\)"),
        (returning(lambda event: ({"w": torch.ones(3)}, event.opt_state)), "differs at params/w"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        run(job(**options))


@pytest.mark.parametrize("method", ["on_epoch_end", "state_dict"])
def test_a_method_that_would_never_be_called_is_refused(method):
    with pytest.raises(ValueError, match=f"{method} would never be called"):
        type("Mine", (fnlab.Callback,), {method: lambda self: None})


@pytest.mark.compiled
def test_a_compiled_step_takes_a_changed_state():
    def reset(event):
        return tree.zeros_like(event.params), optim.set_hyper(event.opt_state, lr=0.0)

    result = run(job(num_steps=6, callbacks=[At(3, reset)]))
    same(result.params, {"w": torch.zeros(2)})


def test_a_system_takes_callbacks(tmp_path):
    options = {"width": 16, "context": 16, "num_steps": 50, "log_every": 2, "output_dir": tmp_path}
    callbacks = [At(4, lambda event: event.stop("enough"))]
    model = fnlab.train_model("nova", "abcdefg\n" * 500, callbacks=callbacks, **options)
    assert (model.summary["step"], model.summary["stopped"]) == (4, "enough")


def test_a_memory_that_is_assigned_is_kept():
    counts = []

    class Counting(fnlab.Callback):
        def on_validation(self, event):
            event.memory = {"count": event.memory.get("count", 0) + 1}
            event.memory |= {"step": event.step}
            counts.append(event.memory["count"])

    run(job(num_steps=6, callbacks=[Counting()]))
    assert counts == [1, 2, 3]


def test_a_name_in_place_of_the_patience_is_refused():
    with pytest.raises(ValueError, match="write monitor='val_loss'"):
        EarlyStopping("val_loss")


@pytest.mark.parametrize("score", [{"cat": 1.0}, "good", [[1.0], [1.0, 2.0]]])
def test_a_score_that_is_not_numbers_is_refused_by_name(score):
    with pytest.raises(ValueError, match="report must be a number or an array"):
        run(job(evaluate=lambda params, opt_state: {"report": score}))
