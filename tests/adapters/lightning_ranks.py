"""Scenarios for two ranks. One that may leave a rank stuck gets a pair of processes of its own.

Each rank writes what the scenario returned or raised to FOLDER/NAME/rank-N.json.
"""

import datetime
import gc
import json
import logging
import os
import sys
import threading
import time
import warnings
from functools import partial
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


def fit(folder, exact, hook, body, val_batches=(2, 2), callbacks=(), **attributes):
    def method(self, *args):
        body(self, dist.get_rank(), *[it for it in args if isinstance(it, int)])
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
    callbacks = [*callbacks, Reader(), Monitor("", check_on_train_epoch_end=True)]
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


def late_and_alone(self, rank, index):
    if rank == 1 and index == 1:
        self.log("rare", 4.0, on_step=True, on_epoch=False, sync_dist=True)


LATE_HOOKS = ["on_train_batch_start", "training_step", "on_train_batch_end", "validation_step"]
for _hook in LATE_HOOKS:
    SCENARIOS[f"late in {_hook}"] = partial(fit, exact=False, hook=_hook, body=late_and_alone)
in_both_modes("training_step")(late_and_alone)


def at_the_end_alone(self, rank):
    if rank == 1:
        self.log("rare", 4.0, sync_dist=True)


in_both_modes("on_train_epoch_end")(at_the_end_alone)
SCENARIOS["alone after validation"] = partial(
    fit, exact=False, hook="on_validation_epoch_end", body=at_the_end_alone
)


@scenario
def alone_before_the_users_collective(folder):
    def body(self, rank, index):
        late_and_alone(self, rank, index)
        self.all_gather(torch.ones(1))

    return fit(folder, False, "training_step", body)


@scenario
def read_on_one_rank(folder):
    def body(self, rank):
        self.log("rare", 1.0, sync_dist=True)
        if rank == 1:
            self.trainer.callback_metrics.get("rare")
        self.trainer.strategy.barrier()

    return fit(folder, False, "on_train_epoch_end", body)


@scenario
def slow_or_shifted_but_sound(folder):
    """Lightning pairs these calls by their order, whatever their batch."""

    def body(self, rank, index):
        if index == rank:
            time.sleep(0.6 * rank)
            self.log("x", 2.0 * rank, on_step=True, on_epoch=False, sync_dist=True, logger=False)
            values.append(self.trainer._results["validation_step.x"].value.item())

    values = []
    fit(folder, False, "validation_step", body)
    return values


@scenario
def sending_ahead(folder):
    """A send that has yet to be received counts like a collective, and is none."""

    def body(self, rank, index):
        sent = dist.isend(torch.ones(1), 1) if rank == 0 else None
        time.sleep(1.5 * index * (1 - rank))
        self.log("x", 2.0 * rank, sync_dist=True)
        sent.wait() if sent else dist.recv(torch.ones(1), 0)

    return fit(folder, False, "training_step", body)["monitored"]


@scenario
def collectives(folder):
    """How many collectives the same fit takes with the mixin and without."""

    def count(base):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, sync_dist=True)
            return self(batch)

        before = dist.group.WORLD._get_sequence_number_for_group()
        kit.fit(type("Net", (base,), {"training_step": training_step})(), folder, **TWO)
        return dist.group.WORLD._get_sequence_number_for_group() - before

    return count(kit.Plain), count(kit.Base)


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
    points = [("on_before_backward", 3), ("on_train_batch_end", 4), ("on_validation_batch_end", 2)]
    options = {"kind": resuming.Thorough, "max_epochs": 1, **TWO}
    whole = resuming.uninterrupted(folder, **options)
    resuming.killed_and_resumed("on_train_batch_start", 3, folder, **TWO)  # for a run on one rank
    return [(resuming.killed_and_resumed(*point, folder, **options), whole) for point in points]


@scenario
def own_trainer(folder):
    """The second rank alone runs a Trainer for one device, and saves in the middle of an epoch."""
    records = None
    if dist.get_rank() == 1:
        model, killer = resuming.Net(), resuming.Killer("on_train_batch_end", 2, folder / "a.ckpt")
        resuming.run(model, folder, killer, limit_val_batches=0)
        records = [record.values for record in model.records]
    dist.barrier()
    return records


@scenario
def slow_at_the_end(folder):
    """The first rank may exit and take the store with it, so the second has to let go of it."""

    def body(self, rank):
        (thread,) = (it for it in threading.enumerate() if it.name == "hooklog-peers")
        dist.barrier()
        if rank == 1:
            thread.join(10)
            alive.append(thread.is_alive())

    alive = []
    fit(folder, False, "on_train_end", body)
    return alive


class Failing(kit.pl.Callback):
    """Raises on `ranks` at the third call of `hook`, and saves as OnExceptionCheckpoint does."""

    def __init__(self, hook, ranks):
        self.left, self.ranks = 3, ranks
        setattr(self, hook, self.visit)

    def visit(self, run, *_, **__):
        self.left -= not run.sanity_checking
        if self.left == 0 and run.global_rank in self.ranks:
            raise resuming.KilledError

    def on_exception(self, run, *_):
        if len(self.ranks) == 1:  # Lightning's barrier after the save would wait for its timeout
            run.strategy.barrier = lambda *_: None
        run.save_checkpoint(Path(run.default_root_dir).parent / f"{self.name}.ckpt")


class Dying(Failing):
    def on_exception(self, run, *args):
        if run.is_global_zero:
            super().on_exception(run, *args)
        else:
            os._exit(0)


FAILURES = {
    "all in a batch": Failing("on_before_backward", [0, 1]),
    "all in validation": Failing("on_validation_batch_end", [0, 1]),
    "first alone": Failing("on_before_backward", [0]),
    "second alone": Failing("on_before_backward", [1]),
    "second dies": Dying("on_before_backward", [1]),
}


def fail(name, folder):
    model, FAILURES[name].name = resuming.Thorough(), name
    resuming.run(model, folder, FAILURES[name], max_epochs=1, **TWO)
    return model.records


def resume(name, folder):
    model, path = resuming.Thorough(), folder.parent / f"{name}.ckpt"
    resuming.run(model, folder, checkpoint=path, max_epochs=1, **TWO)
    return model.records


for _name in FAILURES:
    SCENARIOS[f"fail, {_name}"] = partial(fail, _name)
    SCENARIOS[f"resume, {_name}"] = partial(resume, _name)


def run_rank(rank, names, folder):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    store, timeout = f"file://{folder / names[0]}/store", datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    warnings.simplefilter("error", HookLogWarning)
    for name in names:
        try:
            outcome = SCENARIOS[name](folder / name)
        except (HookLogError, HookLogWarning, RuntimeError) as error:  # the last: its peer exited
            outcome = f"{type(error).__name__}: {error}"
        print(f"{rank} {name}: {outcome}\n", end="", flush=True)  # shows where a failed run stopped
        (folder / name / f"rank-{rank}.json").write_text(json.dumps(outcome))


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


def main(folder):
    logging.disable(logging.INFO)
    resuming.run(resuming.Net(), folder)  # so that each fork need not import what a fit does
    gc.freeze()
    for name in SCENARIOS:
        (folder / name).mkdir()
    marks = ("native", "late in", "alone after", "alone_before", "read_on_one_rank", "fail,")
    risky = [[name] for name in SCENARIOS if any(mark in name for mark in marks)]
    for names in [*risky, [name for name in SCENARIOS if [name] not in risky]]:
        torch.multiprocessing.start_processes(run_rank, (names, folder), 2, start_method="fork")
    spawn(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
