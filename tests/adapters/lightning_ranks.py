"""Scenarios for two ranks. One that may leave a rank stuck gets a pair of processes of its own.

Each rank writes what the scenario returned or raised to FOLDER/NAME/rank-N.json.
"""

import datetime
import gc
import json
import logging
import os
import pickle
import runpy
import sys
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from hooklog import HookLogError, HookLogWarning, Rule
from hooklog.adapters.fabric import attach
from hooklog.adapters.lightning import HookLogMixin, _early, _resume
from tests.adapters import fabric_kit
from tests.adapters import lightning_kit as kit
from tests.adapters import lightning_resuming as resuming

TWO = {"strategy": "ddp", "devices": 2}
EPOCH = {"on_step": False, "on_epoch": True}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def body_of(hook):
    """The function is the body of `hook` in a short fit."""

    def register(body):
        SCENARIOS[body.__name__] = partial(fit, hook=hook, body=body)
        return body

    return register


def fit(folder, hook, body, val_batches=((2, 2),), options=(), **attributes):
    """Train on two batches, and validate on `val_batches[loader][rank]`."""

    def method(self, *args):
        body(self, rank, *[it for it in args if isinstance(it, int)])
        return self(args[0]) if hook == "training_step" else None

    def read(run):
        seen.append({key: float(value) for key, value in run.callback_metrics.items()})

    class Reader(kit.pl.Callback):
        def on_train_batch_end(self, run, *_):
            read(run)

        def on_train_epoch_end(self, run, _):
            if run.is_global_zero:  # under plain Lightning this would hang
                run.callback_metrics.get("anything")

    class Monitor(kit.pl.callbacks.EarlyStopping):
        def on_train_epoch_end(self, run, _):
            read(run)

    seen, records, rank = [], [], dist.get_rank()
    model = type("Net", (kit.Base,), {hook: method, **attributes})()
    model.a, model.b = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    model.hooklog_sinks = [records.append]
    callbacks = [Reader(), Monitor("watched", check_on_train_epoch_end=True)]
    short = {kit.OWN_SAMPLER: False, "num_sanity_val_steps": 0, "limit_val_batches": 9}
    run = kit.trainer(folder, callbacks=callbacks, **TWO, **short, **dict(options))
    validation = [DataLoader(Stream(counts[rank])) for counts in val_batches]
    run.fit(model, DataLoader(torch.ones(2)), validation)
    return {
        "rows": sorted(run.logger.rows),
        "after_first_batch": seen[0],
        "monitored": seen[-1],
        "records": len(records),
    }


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.ones(self.length))


@body_of("training_step")
def uneven_sizes(self, rank, index):
    if index == 0:
        self.log("one", 1.0, batch_size=2 - rank, sync_dist=True, **EPOCH)


@body_of("training_step")
def choices(self, rank, index):
    for name, choice in {"synced": True, "default": None, "first": False}.items():
        self.log(
            name, rank + 1.0, on_epoch=True, **({} if choice is None else {"sync_dist": choice})
        )
    self.log_dict({"several": rank + 1.0}, reduce_fx="sum", **EPOCH)
    self.log("watched", rank + 1.0)
    if rank == 0:
        self.log("alone", 3.0, rank_zero_only=True, sync_dist=True, **EPOCH)


def in_rank_order(rank):
    return dict([("small", 1.0), ("large", 100.0)][:: 1 - 2 * rank])


@body_of("training_step")
def epoch_order(self, rank, index):
    self.log_dict(in_rank_order(rank), sync_dist=True, **EPOCH)


@body_of("training_step")
def step_order(self, rank, index):
    self.log_dict(in_rank_order(rank), sync_dist=True)


@body_of("on_train_epoch_end")
def epoch_end_order(self, rank):
    self.log_dict(in_rank_order(rank), sync_dist=True)


@body_of("validation_step")
def epoch_key_on_one_rank(self, rank, index):
    if rank == 1:
        self.log("rare", 4.0)
        self.log("hidden", 1.0, logger=False)


@body_of("training_step")
def step_key_on_one_rank(self, rank, index):
    if rank == 1 and index == 0:
        self.log("rare", 4.0, sync_dist=True)


@body_of("training_step")
def step_key_lost_on_one_rank(self, rank, index):
    if rank == 1 or index == 0:
        self.log("rare", 4.0 * rank, sync_dist=True)


@body_of("on_train_batch_end")
def late_and_alone(self, rank, index):
    if rank == 1 and index == 1:
        self.log("rare", 4.0, sync_dist=True)
    self.all_gather(torch.ones(1))


@body_of("on_train_epoch_end")
def at_the_end_alone(self, rank):
    if rank == 1:
        self.log("rare", 4.0)


@body_of("validation_step")
def metric_on_one_rank(self, rank, index):
    for name in ["b", "a"] if rank else ["a"]:
        getattr(self, name).update(1.0)
        self.log(name, getattr(self, name))


def val_mean(self, rank, index, loader=0):
    self.log("val", 3.0 * rank)


@scenario
def uneven_validation(folder):
    def val_steps(self, rank, index):
        self.log("val", 3.0 * rank, on_step=True)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        val_mean(self, self.global_rank, batch_idx)

    one = fit(folder, "validation_step", val_steps, [(3, 1)])
    counts = [(1, 0), (1, 3), (0, 1)]
    three = fit(folder, "on_train_start", lambda *_: None, counts, validation_step=validation_step)
    return one["rows"], three["monitored"]


@scenario
def collectives(folder):
    """How many collectives a fit takes with the mixin, and under Lightning with no value."""

    def count(base, keys):
        def training_step(self, batch, batch_idx):
            self.log_dict(dict.fromkeys(keys, 1.0), on_epoch=True, sync_dist=True)
            return self(batch)

        def on_train_end(self):
            self.log_dict(dict.fromkeys(keys, 1.0), sync_dist=True)

        hooks = {"training_step": training_step, "on_train_end": on_train_end}
        model = type("Net", (base,), hooks)()
        model.hooklog_registry = kit.rules(on_train_end=Rule.epoch_only())
        before = dist.group.WORLD._get_sequence_number_for_group()
        kit.fit(model, folder, **TWO)
        return dist.group.WORLD._get_sequence_number_for_group() - before

    return count(kit.Plain, ""), count(kit.Base, "ab")


@scenario
def best_checkpoint(folder):
    class Net(kit.Base):
        def validation_step(self, batch, batch_idx):
            self.log(
                "loss", [[1.0, 2.0, 3.0], [9.0, 4.0, 1.0]][self.global_rank][self.current_epoch]
            )

    best = kit.pl.callbacks.ModelCheckpoint(folder, "{epoch}", monitor="loss")
    options = {"callbacks": [best], "enable_checkpointing": True, "max_epochs": 3}
    kit.fit(Net(), folder, validate=True, **options, **TWO)
    return Path(best.best_model_path).name, best.best_model_score.item()


@scenario
def repeats(folder):
    """The warnings before the first batch of a whole evaluation, a short one, and Fabric's."""

    class Net(kit.Base):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 0:
                note()

    def note():
        told.append([str(it.message) for it in caught if it.category is HookLogWarning])
        caught.clear()

    told, loader = [], DataLoader(torch.arange(5.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for limit in (1.0, 2):
            kit.trainer(folder, limit_val_batches=limit, **TWO).validate(
                Net(), loader, verbose=False
            )
        with attach(fabric := make_fabric()) as book:
            for stage in ("train", "val"):
                with book.epoch(stage):
                    next(iter(fabric.setup_dataloaders(loader)))
                    note()
    return told


def own_group():
    return [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]


@scenario
def groups(folder):
    group = own_group()
    run = fit(folder, "validation_step", val_mean, hooklog_group=group)
    kind = type("Net", (resuming.Net,), {"hooklog_group": group})
    path = resuming.saved_at("on_train_batch_start", 3, folder, kind, **TWO)
    (values,) = resuming.epoch_values(resuming.resumed(path, kind=kind, **TWO))
    return run["monitored"], run["records"], values["loss_epoch"]


@scenario
def group_of_one_call(folder):
    def body(self, rank, index):
        self.log("all", 3.0 * rank)
        self.log("own", 3.0 * rank, sync_dist=True, sync_dist_group=group)

    group = own_group()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        monitored = fit(folder, "validation_step", body)["monitored"]
    return monitored, [str(it.message) for it in caught if it.category is HookLogWarning]


@scenario
def delivered_at_once(folder):
    def body(self, rank):
        self.log("ranks", rank + 1.0, reduce_fx="sum", sync_dist=True)
        self.log("watched", rank + 1.0)
        self.log("weighted", 3.0 * rank, batch_size=2 - rank, sync_dist=True)
        self.log("watched", rank + 5.0, sync_dist=False)
        assert self.trainer.callback_metrics["watched"] == 5
        if rank == 0:
            with pytest.warns(HookLogWarning, match="the loggers get the first rank's"):
                self.log("first", 7.0)

    rules = kit.rules(on_train_end=Rule.epoch_only())
    return fit(folder, "on_train_end", body, hooklog_registry=rules)["rows"]


@scenario
def delivered_in_several_fits(folder):
    """One module logs a name with another reduction in each fit, and then in differing orders."""

    class Net(kit.Base):
        hooklog_registry = kit.rules(on_train_end=Rule.epoch_only())

        def on_train_end(self):
            self.log_dict(self.values, reduce_fx=self.reduction, sync_dist=True)

    def rows_of(values, reduction):
        model.values, model.reduction = values, reduction
        return [[key, value] for key, _, value in kit.fit(model, folder, **TWO).logger.rows]

    model, rank = Net(), dist.get_rank()
    rows = [rows_of({"x": rank + 1.0}, reduction) for reduction in ("sum", "max")]
    with pytest.warns(HookLogWarning, match="not reduced over all ranks"):
        return [*rows, rows_of(in_rank_order(rank), "mean")]


@scenario
def read_at_once(folder):
    """Reads in the hook that has logged the key, by the first rank alone before a collective."""

    def body(self, rank, *index):
        for name, how in {"mean": "mean", "sum": "sum", "max": "max"}.items():
            self.log(name, 3.0 * rank, reduce_fx=how, batch_size=2 - rank, sync_dist=True)
        self.log("watched", rank + sum(index))
        if rank == 0:
            seen.append({key: float(it) for key, it in self.trainer.callback_metrics.items()})
        dist.barrier()

    def metric(self, rank):
        self.a.update(1.0)
        self.log("a", self.a)
        assert "a" not in self.trainer.callback_metrics  # rather than the last epoch's

    def alone(self, rank):
        if rank == 0:
            self.log("rare", 4.0, sync_dist=True)
            with pytest.warns(HookLogWarning, match="another rank has not"):
                seen.append(float(self.trainer.callback_metrics["rare"]))
        dist.barrier()

    seen = []
    for hook in ("on_train_batch_end", "on_validation_epoch_end", "on_train_epoch_end"):
        fit(folder, hook, body)
    fit(folder, "training_step", body, automatic_optimization=False)
    fit(folder, "on_train_batch_end", body, options={"accumulate_grad_batches": 2})
    fit(folder, "on_train_epoch_end", metric, options={"max_epochs": 2})
    with mock.patch.object(_early, "_PATIENCE_SECONDS", 0.01):
        fit(folder, "on_validation_epoch_end", alone)
    return seen


@scenario
def resumed(folder):
    points = [("on_before_backward", 3), ("on_train_batch_end", 2), ("on_train_batch_start", 3)]
    savers = [resuming.Saver(*point, folder) for point in points]
    resuming.run(whole := resuming.Thorough(), folder, *savers, **TWO)
    paths = [it.path for it in savers]
    if dist.get_rank() == 0:
        resuming.with_stored_state(paths[0], "format-2-two-ranks")
    dist.barrier()
    paths.append(paths[0].with_suffix(".changed"))
    runs = [resuming.resumed(path, kind=resuming.Thorough, **TWO) for path in paths]
    return [resuming.epoch_values(records) for records in (whole.records, *runs)]


@scenario
def held_back(folder):
    options = {"kind": resuming.Rare, "log_every_n_steps": 4, **TWO}
    path = resuming.saved_at("on_train_batch_end", 2, folder, **options)
    return [record.values for record in resuming.resumed(path, **options)]


@scenario
def own_trainer(folder):
    """The second rank alone runs a Trainer for one device, and saves in the middle of an epoch."""
    values = None
    if dist.get_rank() == 1:
        model, saver = resuming.Net(), resuming.Saver("on_train_batch_end", 2, folder, kills=True)
        resuming.run(model, folder, saver)
        values = [record.values for record in model.records]
    dist.barrier()
    return values


def make_fabric(**options):
    (fabric := Fabric(accelerator="cpu", **TWO, **options)).launch()
    return fabric


@scenario
def fabric_means(folder):
    """The ranks differ in their order and in their weights."""
    rank, means = dist.get_rank(), []
    for group in (None, own_group()):
        with attach(fabric := make_fabric(), group=group) as book:
            net = fabric.setup(kit.Base())
            with book.epoch("train"), book.hook("on_train_epoch_end"):
                net.log_dict(in_rank_order(rank))
                net.log("weighted", 3.0 * rank, batch_size=2 - rank)
                net.log("first", 5.0 + rank, sync_dist=False)
            means.append(book.results("train"))
    return means


@scenario
def fabric_resumed(folder):
    resume = partial(fabric_kit.resume_from_batches, make_fabric, folder, counts=(3, 4))
    return [pair for reenter in (True, False) for pair in resume(reenter=reenter)]


@scenario
def fabric_example(folder):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fabric_digits.py"))
    with attach(fabric := make_fabric()) as book:
        example["fit"](fabric, book, *example["set_up"](fabric))
    return book.results("val")


class Failing(kit.pl.Callback):
    """Raises on `ranks` in the third batch, and saves as OnExceptionCheckpoint does."""

    def __init__(self, name, ranks):
        self.name, self.ranks = name, ranks

    def on_before_backward(self, run, *_):
        if run.global_step == 2 and run.global_rank in self.ranks:
            raise resuming.KilledError

    def on_exception(self, run, *_):
        if len(self.ranks) == 1:  # Lightning's barrier after the save would wait for its timeout
            run.strategy.barrier = lambda *_: None
            _resume._PATIENCE_AFTER_A_FAILURE = 0.1
        run.save_checkpoint(Path(run.default_root_dir).parent / f"{self.name}.ckpt")


def fail(name, ranks, folder):
    resuming.run(resuming.Thorough(), folder, Failing(name, ranks), **TWO)


def resume(name, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        records = resuming.resumed(folder.parent / f"{name}.ckpt", kind=resuming.Thorough, **TWO)
    told = [str(it.message) for it in caught if it.category is HookLogWarning]
    return resuming.epoch_values(records), told


for _name, _ranks in {"all": [0, 1], "first": [0]}.items():
    SCENARIOS[f"fail, {_name}"] = partial(fail, _name, _ranks)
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
    """As ddp_spawn, which pickles the module. Forking spares the ranks an import of Lightning."""
    model = Travelling()
    model.hooklog_registry = kit.rules(on_train_end=Rule.epoch_only())
    model.hooklog_sinks = [FileSink(folder / "spawned.jsonl")]
    copy = pickle.loads(pickle.dumps(model))
    resuming.run(copy, folder, strategy="ddp_fork", devices=2, limit_val_batches=0)


def other_package(folder):
    """A validation under the newest `pytorch_lightning`, beside `lightning`."""
    other = import_module("pytorch_lightning")

    class Net(HookLogMixin, other.LightningModule):
        hooklog_sinks = (FileSink(folder / "other.jsonl"),)

        def validation_step(self, batch, batch_idx):
            self.log("x", batch.mean())

    other.Trainer(accelerator="cpu", logger=False).validate(Net(), kit.data())


def main(folder, chosen):
    logging.disable(logging.INFO)
    resuming.run(resuming.Net(), folder)  # so that each fork need not import what a fit does
    import_module("sklearn.datasets")  # the example's
    gc.freeze()
    for name in chosen:
        (folder / name).mkdir()
    risky = [[name] for name in chosen if name.startswith("fail,")]
    for names in [*risky, [name for name in chosen if [name] not in risky]]:
        torch.multiprocessing.start_processes(run_rank, (names, folder), 2, start_method="fork")
    if len(chosen) == len(SCENARIOS):
        spawn(folder)
        other_package(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(SCENARIOS))
