"""A Trainer does the same with the mixin as without, and the same again with diagnostics."""

import random
from copy import copy

import optuna
import pytest
import torch
from transformers import (
    EarlyStoppingCallback,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
)
from transformers.integrations import TensorBoardCallback

from hooklog import Registry
from tests.adapters import transformers_kit as kit
from tests.adapters.accelerate_kit import fresh_state

EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
IN_LOOP = ["on_step_begin", "on_substep_end", "on_step_end", "on_epoch_end", "on_evaluate"]
FLAGS = ["should_log", "should_evaluate", "should_save", "should_epoch_stop"]


@pytest.fixture(autouse=True)
def _fresh_state():
    with fresh_state():
        yield


class Diagnosing(kit.Plain):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.logbook.log("diagnostic", inputs["x"].mean(), on_epoch=True)
        return super().compute_loss(model, inputs, *args, **kwargs)


def diagnostics():
    def method(event):
        return lambda *_, logbook, **__: logbook.log(f"diagnostic_{event}", 1e6)

    rules = Registry.preset("transformers")
    allowed = [event for event in EVENTS if rules[event].allowed_on_epoch]
    return type("Diagnostics", (TrainerCallback,), {event: method(event) for event in allowed})()


def untimed(row, hide):
    timed = ("runtime", "per_second", "time")
    shown = {key: value for key, value in row.items() if not (hide and "diagnostic" in key)}
    return {key: None if key.endswith(timed) else value for key, value in shown.items()}


def is_ours_alone(row):
    return all("diagnostic" in key for key in row.keys() - {"epoch", "step"})


def hand_written(rng, trainer, seen, hide):
    """One callback of a kind that users write. Its class has a name of its own."""
    event, flag, at = rng.choice(IN_LOOP), rng.choice(FLAGS), rng.randrange(1, 7)

    def spy(name):
        def method(self, args, state, control, **kwargs):
            row = kwargs.get("logs") or kwargs.get("metrics") or {}
            if not (hide and name == "on_log" and is_ours_alone(row)):
                history = None if hide else len(state.log_history)
                given = (sorted(kwargs.keys() - {"logbook"}), untimed(row, hide), history)
                seen.append((name, state.global_step, state.epoch, dict(vars(control)), *given))

        return method

    def at_its_step(action):
        def method(self, args, state, control, **kwargs):
            return action(self, control) if state.global_step == at else None

        return method

    def replace_control(self, control):
        control = copy(control)
        setattr(control, flag, True)
        return control

    def evaluate_aside(self, control):
        trainer.evaluate(kit.rows(2), metric_key_prefix="aside")

    def closed_signature(
        self, args, state, control, model, processing_class, optimizer, lr_scheduler,
        train_dataloader, eval_dataloader,
    ):  # fmt: skip
        optimizer.param_groups[0]["weight_decay"] += 0.5

    def edit_metrics(self, args, state, control, metrics, **kwargs):
        for key in [key for key in metrics if key.endswith("loss")]:
            metrics[key] *= state.global_step

    kinds = [
        {name: spy(name) for name in EVENTS},
        {name: spy(name) for name in EVENTS},
        {event: at_its_step(lambda self, control: setattr(control, flag, True))},
        {event: at_its_step(lambda self, control: setattr(control, "should_training_stop", True))},
        {event: at_its_step(replace_control)},
        {event: at_its_step(lambda self, control: trainer.log({"own": torch.rand(()).item()}))},
        {"on_step_end": at_its_step(evaluate_aside)},
        {"on_step_end": closed_signature},
        {"on_evaluate": edit_metrics},
    ]
    return type(f"Callback{rng.random()}", (TrainerCallback,), rng.choice(kinds))()


def outcome(seed, folder, cls, hide):
    rng, seen = random.Random(seed), []
    strategy, named = rng.choice(["steps", "epoch"]), rng.random() < 0.3
    trainer = kit.build(
        folder / f"{cls.__name__}{hide}",
        cls,
        evals={"a": kit.rows(3), "b": kit.rows(2)} if named else None,
        metric_for_best_model="a_loss" if named else "loss",
        learning_rate=rng.choice([0.1, 3.0]),
        lr_scheduler_type=rng.choice(["linear", "reduce_lr_on_plateau"]),
        gradient_accumulation_steps=rng.choice([1, 3]),
        load_best_model_at_end=rng.random() < 0.5,
        eval_on_start=rng.random() < 0.3,
        logging_steps=rng.choice([1, 3]),
        eval_strategy=strategy,
        save_strategy=strategy,
        eval_steps=2,
        save_steps=2,
    )
    stock = [EarlyStoppingCallback(), PrinterCallback(), ProgressCallback(), TensorBoardCallback()]
    callbacks = [hand_written(rng, trainer, seen, hide) for _ in range(rng.randrange(2, 7))]
    callbacks += rng.sample(stock, rng.randrange(4))
    rng.shuffle(callbacks)
    place = rng.randrange(len(callbacks) + 1)
    if cls is Diagnosing:
        callbacks.insert(place, diagnostics())
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train()
    history = trainer.state.log_history
    assert any("diagnostic_step" in row for row in history) == (cls is Diagnosing)
    return {
        "weights": [weight.tolist() for weight in trainer.model.parameters()],
        "random state": torch.get_rng_state().tolist(),
        "best": (trainer.state.best_metric, trainer.state.best_global_step),
        "saved": sorted(path.name for path in folder.glob(f"{cls.__name__}{hide}/checkpoint*")),
        "rows": [untimed(row, hide) for row in history if not is_ours_alone(row)],
        "seen": seen,
    }


@pytest.mark.parametrize("seed", range(12))
def test_the_mixin_changes_nothing_when_nothing_is_logged(tmp_path, seed):
    assert outcome(seed, tmp_path, kit.Plain, False) == outcome(seed, tmp_path, Trainer, False)


@pytest.mark.parametrize("seed", range(100, 112))
def test_diagnostics_change_no_decision(tmp_path, seed):
    assert outcome(seed, tmp_path, Diagnosing, True) == outcome(seed, tmp_path, Trainer, True)


def search(folder, cls, objective=None, **options):
    def space(trial):
        rate = [1e-6, 0.1][trial.number]
        return {"learning_rate": trial.suggest_float("rate", rate, rate)}

    trainer = kit.build(folder, cls, **options)
    trainer.model_init = lambda: kit.Net()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    best = trainer.hyperparameter_search(space, objective, n_trials=2, backend="optuna")
    return best.hyperparameters["rate"], best.objective


@pytest.mark.parametrize(
    "options",
    [{}, {"eval_strategy": "epoch"}, {"metrics": lambda it: {"size": it.predictions.sum().item()}}],
)
def test_a_diagnostic_is_no_part_of_a_searchs_default_objective(tmp_path, options):
    found = search(tmp_path, Diagnosing, **options)
    assert found == search(tmp_path, Trainer, **options)
    assert found[0] == 0.1


def test_a_search_follows_a_logged_value_that_is_named(tmp_path):
    assert search(tmp_path, Diagnosing, lambda metrics: metrics["eval_diagnostic"])[1] == 7 / 3
    assert search(tmp_path, Diagnosing, metric_for_best_model="diagnostic")[1] == 7 / 3
