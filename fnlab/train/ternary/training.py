"""ARB's two kinds of job: ternary training, and float adapters on a frozen ternary model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.devices import find_device
from fnlab.core.files import to_json
from fnlab.core.tree import Tree
from fnlab.loop.console import say
from fnlab.loop.jobs import Job, Result
from fnlab.loop.run import Run
from fnlab.methods import ternary
from fnlab.methods.lora import lora_adapters
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import Init, Step, make_step
from fnlab.train.configs import read_config
from fnlab.train.jobs import job
from fnlab.train.optimizers import optimizer, schedule
from fnlab.train.ternary.options import TernaryOptions, chosen_parts
from fnlab.train.ternary.weights import (
    as_floats,
    load_weights,
    network,
    packed_method,
    stored_weights,
)
from fnlab.train.text.chat_task import text_task
from fnlab.train.text.task import TextTask, saved_tokenizer

# These act on the ternary weights or choose their tokenizer, so fine-tuning has no use for them.
NOT_FOR_FINETUNING = (
    "tokenizer",
    "vocab_size",
    "rule",
    "accum_threshold",
    "scale_gain",
    "loss_steering",
    "backend",
)
MAX_WEIGHTS_TO_SAMPLE = 10**7  # Sampling unpacks every weight at once.


def ternary_job(options: TernaryOptions) -> Job:
    """Read the text, and build ARB and its job."""
    ternary.check_backend(options.backend, find_device(options.device))
    if options.base:
        return _finetuning_job(options, Path(options.base).expanduser())
    task = text_task(options, options.ctx)
    say(task)
    options = replace(options, parts=chosen_parts(options.parts))
    options = task.with_length(options, batch_size=12, num_steps=1200, max_epochs=4)
    shape = {"vocab_size": task.tokenizer.vocab_size, "separator": task.tokenizer.separator}
    shape |= {"context": options.ctx} | options.given("width", "layers", "parts", "arch", "remat")
    apply = network(shape)
    params = apply.module.ternary_params()
    updater = ternary.updater(
        schedule(options),
        threshold=options.accum_threshold,
        is_table=apply.module.is_table,
        is_embedding=apply.module.is_embedding,
        **options.given("rule", "scale_gain", "weight_decay", "loss_steering", "seed"),
    )
    init, step = ternary.make_step(
        lambda weights, rows, key: apply(weights, rows, method="loss"),
        updater,
        gradient=accumulate(options.accum),
        **options.given("backend", "precision"),
    )
    audit = ternary.audit(params, init(params, random.key(0)))
    say(audit)
    sizes = {"ternary_weights": audit.ternary_weights, "state_bytes": audit.state_bytes}
    return _job(options, task, apply, init, step, params, sizes)


def _finetuning_job(options: TernaryOptions, base: Path) -> Job:
    if options.origin and (resumed := Run(options.origin)).has_checkpoint():
        config, weights = resumed.config(), stored_weights(resumed.load(best=True))
    else:
        config, weights = read_config(base, "ternary"), load_weights(base)
        if "adapters" in weights:
            raise ValueError(f"{base} has adapters already: finetune the ternary run it came from")
    model, frozen = config["model"], weights["params"]
    shape = {name: model[name] for name in ("width", "layers", "parts")} | {"ctx": model["context"]}
    shape["arch"] = model.get("arch")
    for name, value in options.given(*shape, *NOT_FOR_FINETUNING).items():
        if value != getattr(TernaryOptions, name) and to_json(value) != to_json(shape.get(name)):
            raise ValueError(f"finetune keeps the base as it is, so it takes no --{name}")
    task = text_task(options, model["context"], saved_tokenizer(config))
    say(task)
    options = replace(options, base=str(base.absolute()), **shape)
    options = task.with_length(options, batch_size=12, num_steps=400, max_epochs=4)
    apply = network(model | options.given("remat"))
    adapters = lora_adapters(ternary.unpack(frozen), options.lora_rank, random.key(options.seed))

    def loss_fn(adapters: Tree, rows: Tensor, key: Tensor, frozen: Tree) -> tuple[Any, ...]:
        floats = as_floats({"params": frozen, "adapters": adapters})
        loss, metrics = apply(floats, rows, method="loss")
        return loss, metrics, frozen

    init, step = make_step(
        loss_fn,
        optimizer(options),
        model_state=frozen,  # So each checkpoint holds the base, and the run needs no other file.
        gradient=accumulate(options.accum),
        precision=options.precision,
    )
    sizes = {"ternary_weights": ternary.count(frozen)}
    return _job(options, task, apply, init, step, adapters, sizes)


def _job(
    options: TernaryOptions,
    task: TextTask,
    apply: Any,
    init: Init,
    step: Step,
    params: Tree,
    sizes: dict[str, int],
) -> Job:
    losses, decode = (packed_method(apply, name, "auto") for name in ("losses", "decode"))

    def validate(params: Tree, opt_state: Tree) -> dict[str, float]:
        weights = stored_weights({"params": params, "opt_state": opt_state})
        return task.final_scores(losses, as_floats(weights, lazily=True))

    def predict(params: Tree, rows: Tensor) -> object:
        return decode(as_floats({"params": params}), rows[:, :-1])

    def finish(result: Result) -> dict[str, Any]:
        assert options.output_dir
        best = tree.to(Run(options.output_dir).load_healthy(best=True), find_device(options.device))
        if sizes["ternary_weights"] < MAX_WEIGHTS_TO_SAMPLE:
            task.show_sample(decode, as_floats(stored_weights(best)))
        was_validated = best["step"] == result.summary.get("best_step")
        scores = best["scores"] if was_validated else validate(best["params"], best["opt_state"])
        return scores | sizes

    return job(
        "ternary",
        options,
        init,
        step,
        params,
        task.batches(options),
        {"model": asdict(apply.module.config)} | task.described,
        num_params=None if options.base else sizes["ternary_weights"],
        evaluate=validate,
        finish=finish,
        predict=None if options.base else predict,
    )
