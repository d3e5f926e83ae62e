import copy
import csv
import json
import pickle
import random
from enum import Enum
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path

import pytest
import torch
import torchmetrics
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
    Stage,
)
from hooklog.adapters.fabric import attach
from hooklog.adapters.lightning import HookLogMixin
from hooklog.runs import RunRecorder
from tests.adapters.fabric_kit import STAGES, resume_from_batches
from tests.adapters.lightning_kit import Plain, Rows, data


def make_fabric(**options):
    return Fabric(accelerator="cpu", **{"loggers": Rows()} | options)


def csv_rows(logger):
    """Closing the logbook has the logger write its last rows."""
    with open(logger.experiment.metrics_file_path, newline="") as file:
        return [{key: float(it) for key, it in row.items() if it} for row in csv.DictReader(file)]


class Net(Plain):
    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True, batch_size=len(batch))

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
    book.close()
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


def test_an_epochs_mean_in_a_batch_asks_for_the_size_that_the_trainer_would_infer():
    fabric = make_fabric()
    book, module = attach(fabric), fabric.setup(CheckedNet())
    metric = torchmetrics.MeanMetric()
    with book.epoch("val"):
        with module.hook("validation_step"):
            with pytest.raises(InvalidLogError, match=r"(?s)`x`.*Pass batch_size="):
                module.log("x", 1.5)
            for batch in torch.arange(5.0).split(4):
                module.log("x", batch.mean(), batch_size=len(batch))
                metric.update(batch)
                module.log("metric", metric)
        with module.hook("on_validation_epoch_end"):
            module.log("once", 1.0)
    assert book.results("val") == {"x": 2.0, "metric": 2.0, "once": 1.0}


def test_a_window_gives_one_row_for_its_steps():
    fabric = make_fabric()
    with attach(fabric, window=2) as book:
        for batch in data():
            book.log("x", batch.mean(), hook="training_step")
            book.end_step()
    assert fabric.logger.rows == [("x", 1, 1.5), ("x", 3, 5.5)]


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
            book.move_to(epoch=0)
        with book.epoch("train"):
            for index in batches:
                fabric.call("training_step", list(data())[index], index)
                book.end_step()
            fabric.save(tmp_path / "last.ckpt", state | {"logbook": book.state_dict(sync=True)})
        return fabric.logger.rows

    run(range(2))
    assert b"hooklog." not in (tmp_path / "last.ckpt").read_bytes()
    assert run(range(2, 4)) == [("mean", 3, 3.5)]


@pytest.mark.parametrize("stages", [False, True])
@pytest.mark.parametrize(
    ("set_up", "reenter"), [(True, False), (True, True), (False, True), (False, False)]
)
def test_a_checkpoint_at_any_batch_resumes_to_the_uninterrupted_records(
    tmp_path, set_up, reenter, stages
):
    options = {"set_up": set_up, "reenter": reenter, "stages": stages}
    pairs = list(resume_from_batches(make_fabric, tmp_path, **options))
    assert len(pairs) == 5
    for resumed, uninterrupted in pairs:
        assert resumed == uninterrupted


@pytest.mark.parametrize("done", [2, 4])
def test_a_state_of_release_0_2_resumes_in_an_epoch_and_from_its_last_batch(done):
    stored = json.loads((Path(__file__).parent / "lightning-states/fabric-0.2.0.json").read_text())
    book = attach(fabric := make_fabric())
    book.load_state_dict(stored[str(done)])
    with book.epoch("train"):
        for batch in list(data())[done:]:
            book.log("mean", batch.mean(), on_step=False, on_epoch=True, hook="training_step")
            book.end_step()
    assert fabric.logger.rows == [("mean", 3, 3.5)]


def test_a_run_that_resumed_at_an_epochs_end_can_be_resumed_from_its_first_batch():
    def run(done):
        fabric, records = make_fabric(), []
        book = attach(fabric, registry=Registry.from_stages(STAGES), sinks=[records.append])
        if done:
            book.load_state_dict(states[done])
        fabric.call("start")
        for count, _ in enumerate(fabric.setup_dataloaders(data()), done // 4 * 4 + 1):
            if count > done:
                with book.hook("training_step"):
                    book.log("count", count, on_step=False, on_epoch=True)
                    states[count] = book.state_dict()
        fabric.call("finish")
        return [(record.epoch, record.values["count"]) for record in records]

    states = {}
    assert [run(0), run(4), run(5)] == [[(0, 2.5)], [(0, 2.5), (1, 6.5)], [(1, 6.5)]]


def test_only_a_state_from_after_the_last_training_batch_ends_its_epoch():
    def delivers_on_loading(state):
        fabric = make_fabric()
        attach(fabric).load_state_dict(state)
        return bool(fabric.logger.rows)

    fabric, states = make_fabric(), []
    book = attach(fabric)
    loader, val = fabric.setup_dataloaders(data(), data())
    next(kept := iter(val))  # a second iteration, which the training never takes to its end
    with book.epoch("train"):
        for batch in loader:
            states.append(book.state_dict())
            book.log("x", batch.mean(), on_step=False, on_epoch=True, hook="training_step")
            with book.epoch("val"):
                for _ in val:
                    book.end_step()
            book.end_step()
        states.append(book.state_dict())
    kept.close()
    assert [delivers_on_loading(state) for state in states] == [False] * 4 + [True]


def cycled(loader):
    while True:
        yield from loader


@pytest.mark.parametrize(
    ("size", "reads_ahead", "done"),
    [(3, False, 4), (3, False, 6), (10, False, 8), (10, False, 10), (4, True, 7)],
)
def test_a_loader_that_is_cycled_or_read_ahead_ends_no_epoch(size, reads_ahead, done):
    def run(first):
        book = attach(fabric := make_fabric())
        loader = fabric.setup_dataloaders(data())
        endless = cycled(loader)
        if first:
            book.load_state_dict(states[first])
            book.move_to(epoch=first // size)
        for epoch in range(first // size, 3):
            batches = pairwise(chain(loader, [None])) if reads_ahead else islice(endless, size)
            with book.epoch("train"):
                for count, _ in enumerate(batches, epoch * size + 1):
                    if count > first:
                        book.log("x", count, on_step=False, on_epoch=True, hook="training_step")
                        book.end_step()
                        states[count] = book.state_dict()
        return fabric.logger.rows

    states = {}
    whole = run(0)
    assert run(done) == [row for row in whole if row[1] >= done - 1]


def test_an_epoch_that_goes_on_after_it_was_delivered_on_loading_is_told_of():
    def train(batches):
        with book.epoch("train"):
            for _ in islice(cycled(fabric.setup_dataloaders(data())), batches):
                book.log("x", 1, on_epoch=True, hook="training_step")
                book.end_step()
                state = book.state_dict()
        return state

    book = attach(fabric := make_fabric())
    state = train(4)
    book = attach(fabric := make_fabric())
    book.load_state_dict(state)
    book.move_to(epoch=0)
    with pytest.warns(HookLogWarning, match="a second record"):
        train(2)


def test_a_run_that_resumed_at_an_epochs_end_still_tells_its_own_last_batch():
    state, means = None, []
    for epoch in range(3):
        book = attach(fabric := make_fabric())
        if state:
            book.load_state_dict(state)
            means += fabric.logger.rows
        with book.epoch("train"):
            for _ in fabric.setup_dataloaders(data()):
                book.log("x", epoch, on_step=False, on_epoch=True, hook="training_step")
                book.end_step()
                state = book.state_dict()
    assert means == [("x", 3, 0), ("x", 7, 1)]


def test_with_stages_a_state_from_an_epochs_start_does_not_end_that_epoch():
    book = attach(fabric := make_fabric(), registry=Registry.from_stages(STAGES))
    loader = fabric.setup_dataloaders(data())
    for _ in range(2):
        with book.hook("start"):
            book.log("lr", 1.0)
            state = book.state_dict()
        for batch in loader:
            fabric.call("training_step", batch)
        fabric.call("finish")
    attach(fabric := make_fabric(), registry=Registry.from_stages(STAGES)).load_state_dict(state)
    assert fabric.logger.rows == []


def test_processes_without_a_process_group_are_told_of_once():
    book = attach(make_fabric(devices=2, strategy="ddp"))
    book.summary("size", 1)  # which may come before the launch
    with pytest.warns(HookLogWarning, match="do not use torch.distributed") as told:
        for _ in range(2):
            book.log("x", 1, hook="training_step")
            book.end_step()
    assert len(told) == 1


def test_a_loader_gives_the_same_batches_and_pickles_without_hooklog():
    attach(fabric := make_fabric())
    loader, plain = fabric.setup_dataloaders(data()), make_fabric().setup_dataloaders(data())
    assert isinstance(loader, type(plain))
    assert b"hooklog" not in pickle.dumps(loader)
    for each in (loader, pickle.loads(pickle.dumps(loader))):
        assert [batch.tolist() for batch in each] == [batch.tolist() for batch in plain]


def test_neither_a_stream_nor_a_batch_sampler_is_asked_for_its_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([[0], [1]])

        def __len__(self):
            raise AssertionError

    attach(fabric := make_fabric())
    for options in ({"dataset": Stream()}, {"dataset": [5, 6], "batch_sampler": Stream()}):
        loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(**options))
        assert sum(1 for _ in loader) == 2


def test_earlier_patches_on_the_fabric_stay_in_force(tmp_path):
    def patch(name, method, *args, **kwargs):
        called.add(name)
        return method(*args, **kwargs)

    fabric, called, net = make_fabric(), set(), Net()
    calls = {"setup": [net], "setup_module": [Plain()], "setup_dataloaders": [data()]}
    calls["setup_optimizers"] = [torch.optim.SGD(net.parameters(), lr=0.1)]
    calls |= {"call": ["training_step", torch.ones(2), 0], "save": [tmp_path / "last.ckpt", {}]}
    for name in calls:
        setattr(fabric, name, partial(patch, name, getattr(fabric, name)))
    with attach(fabric):
        for name, arguments in calls.items():
            getattr(fabric, name)(*arguments)
    assert called == set(calls)
    assert fabric.logger.rows == [("mean", 0, 1.0)]


def test_with_stages_the_calls_mark_the_steps_and_the_epochs():
    stage = Stage(begin="on_train_epoch_start", step="training_step", end="on_train_epoch_end")
    fabric = make_fabric()
    attach(fabric, registry=Registry.from_stages({"train": stage}))
    fabric.setup(Net())
    for _ in range(2):
        fabric.call("on_train_epoch_start")
        for index, batch in enumerate(data()):
            fabric.call("training_step", batch, index)
        fabric.call("on_train_epoch_end")
    assert fabric.logger.rows == [("mean", 3, 3.5), ("mean", 7, 3.5)]


def test_a_fabric_and_its_logbook_can_be_pickled_for_a_spawned_process():
    original = make_fabric()
    fabric, book = pickle.loads(pickle.dumps((original, attach(original))))
    fabric.setup(Net())
    train(fabric, book)
    assert (fabric.logger.rows, original.logger.rows) == ([("mean", 3, 3.5)], [])


def test_a_deep_copy_of_a_module_logs_to_the_same_logbook(tmp_path):
    fabric, net = make_fabric(), Net()
    with RunRecorder(tmp_path) as recorder, attach(fabric, sinks=[recorder]) as book:
        fabric.setup(net)
        with book.hook("training_step"):
            copy.deepcopy(net).training_step(torch.ones(2), 0)
    assert fabric.logger.rows == [("mean", 0, 1.0)]


HOOKS = ["on_after_setup", "on_after_optimizer_step", "on_train_batch_end", "a_hook_with_no_rule"]


def outcome(seed, folder, mode):
    """A random loop, run `plain`, `attached` with nothing logged, or `logging` a diagnostic."""
    rng, seen = random.Random(seed), []
    torch.manual_seed(seed)

    def spy(name, hook):
        def method(self, *args, **kwargs):
            seen.append((name, hook, args, sorted(kwargs), net.w.item()))
            optimizer.param_groups[0]["lr"] *= 1 - name / 10
            if hook == "on_train_batch_end" and name % 2:
                fabric.log("own", net.w.item(), step=len(seen))
                fabric.call("a_hook_with_no_rule", name=name)

        return method

    class Diagnostic:
        def on_after_optimizer_step(self, **_):
            book.log("diagnostic", net.w, on_epoch=True)

    callbacks = [
        type("Spy", (), {hook: spy(n, hook) for hook in rng.sample(HOOKS, 3)})() for n in range(4)
    ]
    rng.shuffle(callbacks)
    callbacks.insert(rng.randrange(5), Diagnostic() if mode == "logging" else object())
    fabric = make_fabric(callbacks=callbacks, loggers=[Rows(), CSVLogger(folder / mode)])
    book = None if mode == "plain" else attach(fabric)
    net = Plain()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    if rng.random() < 0.5:
        model, stepper = fabric.setup(net, optimizer)
    else:
        model, stepper = fabric.setup_module(net), fabric.setup_optimizers(optimizer)
    state = {"model": model, "optimizer": stepper}
    fabric.save(folder / mode / "last.ckpt", state)
    for index in range(6):
        fabric.backward(model(torch.rand(2)))
        stepper.step()
        stepper.zero_grad()
        fabric.call("on_train_batch_end", None, index, batch_idx=index)
        if book:
            book.end_step()
        if rng.random() < 0.4:
            seen.append(rng.choice([fabric.save, fabric.load])(folder / mode / "last.ckpt", state))
    rows = [row for row in fabric.logger.rows if "diagnostic" not in row[0]]
    assert (rows != fabric.logger.rows) == (mode == "logging")
    return net.w.item(), torch.rand(()).item(), seen, rows


@pytest.mark.parametrize("seed", range(6))
def test_neither_the_logbook_nor_a_diagnostic_changes_a_run(tmp_path, seed):
    outcomes = [outcome(seed, tmp_path, mode) for mode in ("plain", "attached", "logging")]
    assert outcomes == outcomes[:1] * 3
