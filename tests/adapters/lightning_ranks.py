"""Scenarios for two ranks, run one after the other by one pair of processes.

Each rank writes what every scenario returned or raised to FOLDER/rank-N.json.
"""

import datetime
import json
import logging
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader

from hooklog import HookLogError, HookLogWarning, Rule
from tests.adapters import lightning_kit as kit
from tests.adapters import lightning_resuming as resuming

TWO = {"strategy": "ddp", "devices": 2}
EPOCH = {"on_step": False, "on_epoch": True, "sync_dist": True}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def in_both_modes(hook):
    """The function is the body of `hook` in a short fit, once with the switch and once without."""

    def register(body):
        for exact in (False, True):
            name = f"{body.__name__}, {'exact' if exact else 'native'}"
            SCENARIOS[name] = lambda folder, exact=exact: fit(folder, exact, hook, body)
        return body

    return register


def fit(folder, exact, hook, body, val_batches=(2, 2), **attributes):
    def method(self, *args):
        body(self, dist.get_rank(), *args[1:2])
        return self(args[0]) if hook == "training_step" else None

    class Reader(kit.pl.Callback):
        def on_train_batch_end(self, run, *_):
            seen.append({key: float(value) for key, value in run.callback_metrics.items()})

        def on_train_epoch_end(self, run, _):
            if exact and run.is_global_zero:  # under plain Lightning this would hang
                run.callback_metrics.get("anything")

    class Monitor(kit.pl.callbacks.EarlyStopping):
        def on_train_epoch_end(self, run, _):
            seen.append({key: float(value) for key, value in run.callback_metrics.items()})

    seen, records = [], []
    model = type("Net", (kit.Base,), {hook: method, "hooklog_exact": exact, **attributes})()
    model.a, model.b = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    model.hooklog_sinks = [records.append]
    own_data = {"replace_sampler_ddp" if kit.BEFORE_2 else "use_distributed_sampler": False}
    callbacks = [Reader(), Monitor("", check_on_train_epoch_end=True)]
    run = kit.trainer(folder, callbacks=callbacks, num_sanity_val_steps=0, **TWO, **own_data)
    validation = DataLoader(torch.ones(val_batches[dist.get_rank()]))
    run.fit(model, DataLoader(torch.ones(2)), validation)
    return {
        "rows": sorted(run.logger.rows),
        "after_first_batch": seen[0],
        "monitored": seen[-1],
        "records": len(records),
    }


@in_both_modes("training_step")
def uneven_sizes(self, rank, index):
    if index == 0:
        self.log("one", 1.0, batch_size=2 - rank, **EPOCH)


@in_both_modes("training_step")
def sound(self, rank, index):
    self.log("mean", float(rank), on_epoch=True, sync_dist=True)
    self.log("sum", 1.0, reduce_fx="sum", **EPOCH)
    self.log("own", rank + 5.0, on_step=False, on_epoch=True)
    if rank == 0:
        self.log("first", 3.0, rank_zero_only=True, sync_dist=True)


def in_rank_order(rank):
    return dict([("small", 1.0), ("large", 100.0)][:: 1 - 2 * rank])


@in_both_modes("training_step")
def epoch_order(self, rank, index):
    self.log_dict(in_rank_order(rank), **EPOCH)


@in_both_modes("training_step")
def step_order(self, rank, index):
    self.log_dict(in_rank_order(rank), sync_dist=True)


@in_both_modes("on_train_epoch_end")
def epoch_end_order(self, rank):
    self.log_dict(in_rank_order(rank), sync_dist=True)


@in_both_modes("validation_step")
def epoch_key_on_one_rank(self, rank, index):
    if rank == 1:
        self.log("rare", 4.0, sync_dist=True)


@in_both_modes("training_step")
def step_key_on_one_rank(self, rank, index):
    if rank == 1 and index == 0:
        self.log("rare", 4.0, sync_dist=True)


@in_both_modes("training_step")
def step_key_lost_on_one_rank(self, rank, index):
    if rank == 1 or index == 0:
        self.log("rare", 4.0 * rank, sync_dist=True)


@in_both_modes("validation_step")
def metric_on_one_rank(self, rank, index):
    for name in ["b", "a"] if rank else ["a"]:
        getattr(self, name).update(1.0)
        self.log(name, getattr(self, name))


def val_mean(self, rank, index):
    self.log("val", 3.0 * rank, sync_dist=True)


@scenario
def uneven_validation(folder):
    def val_steps(self, rank, index):
        self.log("val", 3.0 * rank, on_step=True, sync_dist=True)

    native = fit(folder, False, "validation_step", val_mean, val_batches=(1, 3))
    exact = fit(folder, True, "validation_step", val_steps, val_batches=(3, 1))
    return native["monitored"], exact["rows"]


@scenario
def groups(folder):
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    runs = [fit(folder, exact, "validation_step", val_mean, hooklog_group=own) for exact in (0, 1)]
    return [(run["monitored"], run["records"]) for run in runs]


@scenario
def delivered_at_once(folder):
    def body(self, rank):
        self.log("ranks", rank + 1.0, reduce_fx="sum", sync_dist=True)

    rules = kit.rules(on_train_end=Rule.epoch_only())
    return fit(folder, False, "on_train_end", body, hooklog_registry=rules)["rows"]


@scenario
def resumed(folder):
    points = [("on_train_batch_start", 3), ("on_train_batch_end", 4), ("on_train_epoch_end", 1)]
    options = {"limit_val_batches": 0, **TWO}
    whole = resuming.uninterrupted(folder, **options)
    pairs = [(resuming.killed_and_resumed(*point, folder, **options), whole) for point in points]
    in_validation = resuming.killed_and_resumed("on_validation_batch_end", 2, folder, **TWO)
    return [*pairs, (in_validation, resuming.uninterrupted(folder, **TWO))]


class SavingOnException(kit.pl.Callback):
    def on_exception(self, run, *_):
        run.save_checkpoint(Path(run.default_root_dir, "exception.ckpt"))


@scenario
def resumed_from_an_exception(folder):
    """Its checkpoint starts no collective, so it holds the first rank's values alone."""

    class Failing(SavingOnException):
        def on_train_batch_start(self, run, module, batch, batch_idx):
            if batch_idx == 2:
                raise resuming.KilledError

    resuming.run(resuming.Net(), folder, Failing(), **TWO)
    resuming.run(resuming.Net(), folder, checkpoint=folder / "exception.ckpt", **TWO)


@scenario
def resumed_from_an_exception_in_validation(folder):
    class Failing(SavingOnException):
        def on_validation_batch_end(self, run, *_):
            if not run.sanity_checking:
                raise resuming.KilledError

    first, second = resuming.Net(), resuming.Net()
    resuming.run(first, folder, Failing(), **TWO)
    resuming.run(second, folder, checkpoint=folder / "exception.ckpt", **TWO)
    return first.records + second.records, resuming.uninterrupted(folder, **TWO)


def run_rank(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    logging.disable(logging.INFO)
    warnings.simplefilter("error", HookLogWarning)
    outcomes = {}
    for name, function in SCENARIOS.items():
        try:
            outcomes[name] = function(folder)
        except (HookLogError, HookLogWarning) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
        print(f"{rank} {name}: {outcomes[name]}\n", end="")  # shows where a failed run stopped
    (folder / f"rank-{rank}.json").write_text(json.dumps(outcomes))


class FileSink:
    def __init__(self, path):
        self.path = path

    def __call__(self, record):
        with self.path.open("a") as file:
            print(json.dumps(record.values), file=file)


class Travelling(resuming.Net):
    def on_train_end(self):
        self.log("late", 1.0)


def spawn(folder):
    """Lightning's own launcher, which pickles the module with its rules and sinks."""
    model = Travelling()
    model.hooklog_registry = kit.rules(on_train_end=Rule.epoch_only())
    model.hooklog_sinks = [FileSink(folder / "spawned.jsonl")]
    options = {"strategy": "ddp_spawn", "devices": 2, "max_epochs": 1, "limit_val_batches": 0}
    resuming.run(model, folder, **options)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, [Path(sys.argv[1])], 2, start_method="fork")
    spawn(Path(sys.argv[1]))
