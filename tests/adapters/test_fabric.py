import copy
import csv
from enum import Enum

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hooklog import (
    HookLogWarning,
    InvalidLogError,
    LogbookStateError,
    LoggingForbiddenError,
    NoActiveHookError,
    Registry,
    Rule,
)
from hooklog.adapters.fabric import attach
from hooklog.adapters.lightning import HookLogMixin
from hooklog.runs import RunRecorder
from tests.adapters.lightning_kit import Plain, Rows, data


def make_fabric(**options):
    return Fabric(accelerator="cpu", **{"loggers": Rows()} | options)


def csv_rows(logger):
    logger.save()
    with open(logger.experiment.metrics_file_path, newline="") as file:
        return [{key: float(it) for key, it in row.items() if it} for row in csv.DictReader(file)]


class Net(Plain):
    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True)

    def on_train_end(self):
        self.log("mean", -1.0, on_step=True)


class CheckedNet(HookLogMixin, Net):
    pass


def train(fabric, book):
    with book.epoch("train"):
        for index, batch in enumerate(data()):
            fabric.call("training_step", batch, index)
            book.end_step()


@pytest.mark.parametrize("model_class", [Net, CheckedNet])
@pytest.mark.parametrize("order", ["attach, setup", "attach, setup_module", "setup, attach"])
def test_a_modules_own_log_honours_its_options_and_its_hook(tmp_path, model_class, order):
    fabric = make_fabric(loggers=CSVLogger(tmp_path))
    for action in order.split(", "):
        if action == "attach":
            book = attach(fabric)
        else:
            getattr(fabric, action)(model_class())
    train(fabric, book)
    with pytest.raises(LoggingForbiddenError, match="on_train_end"):
        fabric.call("on_train_end")
    assert csv_rows(fabric.logger) == [{"mean": 3.5, "step": 3}]


def test_lightnings_options_become_the_logbooks():
    fabric = make_fabric()
    book, module = attach(fabric), fabric.setup(CheckedNet())
    with book.epoch("val"), module.hook("validation_step"):
        for value, size in ((1.0, 3), (5.0, 1)):
            module.log("mean", value, batch_size=size)
            module.log_dict({"val_top": value}, reduce_fx=torch.max, sync_dist=True)
            module.log("hidden", value, True, False)
        with pytest.raises(InvalidLogError):
            module.log_dict({"good": 1.0, "bad": torch.ones(2)})
    assert fabric.logger.rows == [("val/mean", 0, 2.0), ("val_top", 0, 5.0)]


def test_a_mixin_module_under_a_fabric_without_a_logbook_is_refused():
    fabric = make_fabric()
    fabric.setup(CheckedNet())
    with pytest.raises(LogbookStateError, match=r"attach\(fabric\)"):
        fabric.call("training_step", torch.ones(2), 0)


def test_a_module_that_overrides_log_is_warned_of_and_served_with_the_mixin():
    def log(self, name, value, **options):
        super(type(self), self).log(f"my_{name}", value, **options)

    fabric = make_fabric()
    attach(fabric)
    with pytest.warns(HookLogWarning, match="`Renaming` overrides log") as caught:
        fabric.setup(type("Renaming", (Net,), {"log": log})())
    assert [warning.filename for warning in caught] == [__file__]

    fabric = make_fabric()
    book = attach(fabric)
    fabric.setup(type("Renaming", (HookLogMixin, Net), {"log": log})())
    train(fabric, book)
    assert fabric.logger.rows == [("my_mean", 3, 3.5)]


class AfterStep:
    def on_after_optimizer_step(self, strategy, optimizer):
        self.book.log("lr", optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize("together", [True, False])
def test_the_hook_that_an_optimizer_fires_is_opened_too(together):
    callback, net = AfterStep(), torch.nn.Linear(1, 1)
    fabric = make_fabric(callbacks=callback)
    book = callback.book = attach(fabric)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    optimizer = fabric.setup(net, optimizer)[1] if together else fabric.setup_optimizers(optimizer)
    optimizer.step()
    book.end_step(7)
    assert fabric.logger.rows == [("lr", 7, 0.5)]


def test_attaching_twice_too_late_or_to_something_else_is_refused():
    fabric = make_fabric(callbacks=AfterStep())
    fabric.setup(torch.nn.Linear(1, 1))
    with pytest.raises(LogbookStateError, match=r"before fabric\.setup"):
        attach(fabric)
    attach(fabric := make_fabric())
    with pytest.raises(LogbookStateError, match="already"):
        attach(fabric)
    for other in (Net(), Fabric, None):
        with pytest.raises(InvalidLogError, match="takes a Fabric"):
            attach(other)


def test_own_hooks_nest_and_an_exception_leaves_none_open():
    Event = Enum("Event", {"ROLLOUT": "on_rollout_end"})

    class Callback:
        def on_train_batch_end(self):
            fabric.call(Event.ROLLOUT, reward=2.0)
            raise ZeroDivisionError

        def on_rollout_end(self, reward):
            book.log("reward", reward)

    registry = Registry.preset("fabric")
    registry.register(Event.ROLLOUT, Rule.epoch_only())
    fabric = make_fabric(callbacks=Callback())
    with pytest.raises(ZeroDivisionError), attach(fabric, registry=registry) as book:
        fabric.call("on_train_batch_end")
    assert book.validator.current is None
    assert fabric.logger.rows == [("reward", 0, 2.0)]


def test_warn_mode_warns_at_the_users_line_and_the_value_reaches_the_loggers():
    fabric, records = make_fabric(), []
    attach(fabric, on_violation="warn", sinks=[records.append])
    fabric.setup(Net())
    with pytest.warns(HookLogWarning, match="on_train_end") as caught:
        fabric.call("on_train_end")
    assert [warning.filename for warning in caught] == [__file__]
    assert fabric.logger.rows == [("mean", 0, -1.0)]
    assert [record.level for record in records] == ["summary"]


def test_tensorboard_gets_each_point_at_its_step_and_fabrics_own_log_is_unchanged(tmp_path):
    fabric = make_fabric(loggers=TensorBoardLogger(tmp_path))
    book = attach(fabric)
    for value in (1.0, 2.0, 3.0):
        book.log("loss", value, hook="training_step")
        book.end_step()
    fabric.log("native", 4.0, step=9)
    fabric.logger.finalize("success")
    events = EventAccumulator(fabric.logger.log_dir).Reload()
    assert [(it.step, it.value) for it in events.Scalars("loss")] == [(0, 1), (1, 2), (2, 3)]
    assert [(it.step, it.value) for it in events.Scalars("native")] == [(9, 4)]


def test_a_key_named_step_is_not_overwritten_by_the_csv_loggers_axis(tmp_path):
    fabric = make_fabric(loggers=CSVLogger(tmp_path))
    with attach(fabric) as book:
        book.log("step", 0.25, hook="training_step")
    assert csv_rows(fabric.logger) == [{"train/step": 0.25, "step": 0}]


def test_two_fabrics_in_one_process_never_meet():
    attached, plain = make_fabric(), make_fabric()
    book = attach(attached)
    plain.setup(Net())
    plain.call("on_train_end")
    assert plain.logger.rows == [("mean", None, -1.0)]
    with pytest.raises(NoActiveHookError):
        book.log("x", 1.0)


def test_a_checkpoint_holds_nothing_of_hooklog_and_resumes_in_mid_epoch(tmp_path):
    def run(batches):
        fabric = make_fabric()
        book = attach(fabric)
        state = {"model": fabric.setup(Net()), "logbook": None}
        if batches.start:
            fabric.load(tmp_path / "last.ckpt", state)
            book.load_state_dict(state["logbook"])
        with book.epoch("train"):
            for index in batches:
                fabric.call("training_step", list(data())[index], index)
                book.end_step()
            fabric.save(tmp_path / "last.ckpt", state | {"logbook": book.state_dict(sync=True)})
        return fabric.logger.rows

    run(range(2))
    assert b"hooklog." not in (tmp_path / "last.ckpt").read_bytes()
    assert run(range(2, 4)) == [("mean", 3, 3.5)]


def test_a_deep_copy_of_a_module_logs_to_the_same_logbook(tmp_path):
    fabric, net = make_fabric(), Net()
    with RunRecorder(tmp_path) as recorder, attach(fabric, sinks=[recorder]) as book:
        fabric.setup(net)
        with book.hook("training_step"):
            copy.deepcopy(net).training_step(torch.ones(2), 0)
    assert fabric.logger.rows == [("mean", 0, 1.0)]
