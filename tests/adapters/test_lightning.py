"""The mixin in real runs. test_lightning_processes.py runs this file on the other Lightnings."""

import copy
import inspect
import pickle
import warnings
from enum import Enum

import numpy as np
import pytest
import torch
import torchmetrics

from hooklog import (
    HookLogError,
    HookLogWarning,
    InvalidLogError,
    KeyConflictError,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    Record,
    Rule,
    UnknownHookError,
)
from hooklog.adapters.lightning import HookLogMixin, _private
from hooklog.adapters.lightning._installed import preset_of
from hooklog.runs import RunRecorder, compare_runs
from tests.adapters.lightning_kit import BEFORE_2, Base, Plain, data, fit, pl, rules, trainer

MEANS = [(0, 0.5), (1, 2.5), (2, 4.5), (3, 6.5)]
Misconfiguration = pl.utilities.exceptions.MisconfigurationException


class Busy(Plain):
    """Logs in all the ordinary ways."""

    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()
        both = {"low": torchmetrics.MinMetric(), "high": torchmetrics.MaxMetric()}
        self.extremes = torchmetrics.MetricCollection(both, prefix="val_", compute_groups=False)

    def training_step(self, batch, batch_idx):
        self.mean(batch)
        self.log("metric", self.mean, on_epoch=True)
        self.log("positional", batch.mean(), True, True, False, True, "max")
        self.log(name="loss", value=self(batch), on_epoch=True)
        self.log_dict({"first": batch[0], "number": np.float32(1.5)}, reduce_fx=torch.sum)
        self.log("hidden", 1.0, logger=False)
        return self(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dataloader_idx == 0:
            self.extremes.update(batch)
            self.log_dict(self.extremes)
        self.log("val", batch.mean(), on_step=True)


class CheckedBusy(HookLogMixin, Busy):
    pass


def test_legal_calls_give_what_lightning_gives_without_the_mixin(tmp_path):
    def outcome(model):
        run = trainer(tmp_path, max_epochs=2)
        run.fit(model, data(), [data(), data()])
        monitored = {key: float(value) for key, value in run.callback_metrics.items()}
        return run.logger.rows, monitored, run.progress_bar_metrics

    native, recorded = outcome(Busy()), CheckedBusy()
    recorded.hooklog_sinks = [lambda record: None]
    assert len(native[0]) > 40
    rows, *metrics = outcome(recorded)
    assert sorted(rows) == [(key, step, pytest.approx(it)) for key, step, it in sorted(native[0])]
    assert metrics == [pytest.approx(it) for it in native[1:]]


@pytest.mark.parametrize("method", ["log", "log_dict", "save_hyperparameters"])
def test_the_methods_keep_lightnings_signatures(method):
    def shape(cls):
        parameters = inspect.signature(getattr(cls, method)).parameters.values()
        # Left out, sync_dist differs from both True and False.
        return [(it.name, it.kind, it.name != "sync_dist" and it.default) for it in parameters]

    assert shape(Base) == shape(pl.LightningModule)


def test_a_hook_that_lightning_lets_log_always_may_for_the_epoch_alone():
    """The mixin relies on this when it leaves the epoch level of a call to Lightning."""
    rules = [rule for rule in _private.native_table(pl).values() if rule is not None]
    assert rules
    assert all(False in it["allowed_on_step"] and True in it["allowed_on_epoch"] for it in rules)


@pytest.mark.parametrize(
    ("version", "preset"),
    [("1.9.5", "lightning-1.9"), ("2.4.0rc1", "lightning-2.4"), ("2.60.0", "lightning")],
)
def test_the_default_preset_is_the_versions_own_or_else_the_newest(version, preset):
    assert preset_of(version) == preset


def test_without_a_registry_the_rules_are_those_of_the_installed_version():
    model = Base()
    of_another_version = "configure_model" if BEFORE_2 else "training_epoch_end"
    with model.hook(of_another_version), pytest.raises(UnknownHookError):
        model.log("x", 1.0)


def test_the_mixin_after_lightningmodule_is_refused_when_the_class_is_made():
    with pytest.raises(HookLogError, match=r"List it first: class Net\(HookLogMixin"):

        class Net(Plain, HookLogMixin):
            pass


def test_the_mixin_on_another_kind_of_class_is_refused():
    class Watcher(HookLogMixin, pl.Callback):
        pass

    with pytest.raises(HookLogError, match="not a LightningModule"):
        Watcher().log("x", 1.0)


def test_a_team_rule_is_enforced_for_callbacks_too(tmp_path):
    class Watcher(pl.Callback):
        def on_train_batch_end(self, *_):
            self.log("x", 1.0, on_step=True)

    model = Base()
    model.hooklog_registry = rules(on_train_batch_end=Rule.epoch_only())
    with pytest.raises(LevelNotAllowedError, match="on_train_batch_end"):
        fit(model, tmp_path, callbacks=[Watcher()])


def test_the_defaults_of_the_users_registry_replace_lightnings(tmp_path):
    class Net(Base):
        hooklog_registry = rules(training_step=Rule.epoch_default())

        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean())
            self.log_dict({"again": batch.mean()})
            return self(batch)

    assert fit(Net(), tmp_path).logger.rows == [("mean", 3, 3.5), ("again", 3, 3.5)]


def test_an_own_hook_has_its_own_rule_and_lightnings_hooks_inside_it_keep_theirs(tmp_path):
    Event = Enum("Event", {"ROLLOUT": "on_rollout_end"})

    class Net(Base):
        hooklog_registry = rules(on_rollout_end=Rule.epoch_only())

        def training_step(self, batch, batch_idx):
            with self.hook(Event.ROLLOUT):
                self.manual_backward(self(batch))
                self.log("reward", batch.mean())
                with pytest.raises(LevelNotAllowedError, match="on_rollout_end"):
                    self.log("reward", 1.0, on_step=True)
            with self.hook("on_rolout_end"), pytest.raises(UnknownHookError, match="on_rollout"):
                self.log("reward", 1.0)
            self.log("mean", batch.mean())

        def on_after_backward(self):
            self.log("inner", 1.0)

    model = Net()
    model.automatic_optimization = False
    logger = fit(model, tmp_path).logger
    assert [value for _, value in logger.of("reward")] == [3.5]
    assert logger.of("mean") == MEANS
    assert len(logger.of("inner")) == 4


def test_an_own_hook_may_log_steps_inside_a_hook_where_lightning_has_none(tmp_path):
    class Net(Base):
        hooklog_registry = rules(on_rollout=Rule.step_default())

        def on_train_epoch_start(self):
            for reward in (1.0, 3.0):
                with self.hook("on_rollout"):
                    self.log("steps", reward)
                    self.log("both", reward, on_epoch=True)

    run = fit(Net(), tmp_path, max_epochs=2)
    assert run.logger.of("steps") == run.logger.of("both_step") == [(0, 1), (0, 3), (4, 1), (4, 3)]
    assert run.logger.of("both_epoch") == [(3, 2.0), (7, 2.0)]
    assert run.logger.of("both") == []
    assert run.callback_metrics["both"] == 2.0


def test_each_hook_that_the_registry_opens_delivers_straight_to_the_loggers(tmp_path):
    hooks = ["setup", "on_fit_start", "on_sanity_check_end", "on_validation_end", "on_train_end"]
    hooks += ["on_fit_end", "teardown", "on_predict_start"]
    logging = {hook: lambda self, hook=hook, **_: self.log(hook, 1.0) for hook in hooks}
    model = type("Net", (Base,), logging)()
    model.hooklog_registry = rules(**dict.fromkeys(hooks, Rule.epoch_only()))
    table = dict(_private.native_table(pl))

    class Watcher(pl.Callback):
        def on_sanity_check_end(self, *_):
            self.log("on_sanity_check_end", 1.0)

    run = fit(model, tmp_path, validate=True, callbacks=[Watcher()])
    assert [(key, step) for key, step, _ in run.logger.rows] == list(
        zip(hooks, [0, 0, 0, 3, 4, 4, 4], strict=False)
    )
    assert run.callback_metrics["on_train_end"] == 1.0
    run.predict(model, data())
    assert len(run.logger.of("on_predict_start")) == 1
    assert _private.native_table(pl) == table


def test_an_own_hook_after_the_run_reaches_the_loggers_file(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = Base()
    model.hooklog_registry = rules(on_export=Rule.epoch_only())
    run = fit(model, tmp_path, logger=pl.loggers.TensorBoardLogger(tmp_path))
    metric = torchmetrics.MeanMetric()
    metric.update(torch.tensor([1.0, 2.0]))
    with model.hook("on_export"):
        model.log("size", metric, prog_bar=True)
        model.log("hidden", 2, logger=False)
    events = EventAccumulator(run.logger.log_dir).Reload()
    assert [(event.step, event.value) for event in events.Scalars("size")] == [(4, 1.5)]
    assert "hidden" not in events.Tags()["scalars"]
    assert (run.progress_bar_metrics["size"], run.callback_metrics["hidden"]) == (1.5, 2)


def test_early_stopping_and_the_checkpoint_see_the_value_of_an_own_hook(tmp_path):
    class Net(Base):
        hooklog_registry = rules(on_score=Rule.epoch_only())

        def on_validation_epoch_end(self):
            with self.hook("on_score"):
                self.log("score", [3.0, 1.0, 2.0, 0.0][self.current_epoch])

    best = pl.callbacks.ModelCheckpoint(monitor="score")
    callbacks = [pl.callbacks.EarlyStopping("score", patience=1), best]
    options = {"max_epochs": 4, "callbacks": callbacks, "enable_checkpointing": True}
    run = fit(Net(), tmp_path, validate=True, **options)
    assert (run.current_epoch, best.best_model_score) == (3, 1.0)


@pytest.mark.parametrize(
    ("bad", "kind", "option"),
    [
        ({"bad": torch.ones(2)}, InvalidLogError, "value"),
        ({"bad": torch.tensor(1j)}, InvalidLogError, "value"),
        ({"bad": "text"}, InvalidLogError, "value"),
        ({"bad": np.ones(())}, InvalidLogError, "value"),
        ({"bad": torchmetrics.MeanMetric()}, InvalidLogError, "value"),
        ({"bad/dataloader_idx_0": 1.0}, InvalidLogError, "name"),
        ({3: 1.0}, InvalidLogError, "name"),
        ({"shown": 1.0}, KeyConflictError, "prog_bar"),
    ],
)
def test_a_bad_value_is_refused_with_a_typed_error_and_log_dict_logs_none(
    tmp_path, bad, kind, option
):
    class Net(Base):
        def training_step(self, batch, batch_idx):
            self.log("shown", 1.0, prog_bar=True)
            with pytest.raises(kind) as alone:
                self.log(*next(iter(bad.items())))
            with pytest.raises(kind) as together:
                self.log_dict({"good": 1.0, **bad})
            assert alone.value.option == together.value.option == option
            return self(batch)

    assert {key for key, *_ in fit(Net(), tmp_path).logger.rows} == {"shown"}


def test_a_dict_as_a_value_works_where_lightning_takes_it(tmp_path):
    class Net(Base):
        def on_train_epoch_end(self):
            self.log("parts", {"a": 1.0, "b": 2.0})

    model, records = Net(), []
    model.hooklog_sinks = [records.append]
    if BEFORE_2:
        fit(model, tmp_path)
        assert [record.values for record in records] == [{"parts/a": 1.0, "parts/b": 2.0}]
    else:
        with pytest.raises(InvalidLogError, match="parts"):
            fit(model, tmp_path)


def test_warn_mode_warns_once_at_the_users_line_and_loses_nothing(tmp_path):
    class Net(Base):
        hooklog_on_violation = "warn"

        def training_step(self, batch, batch_idx):
            self.log("nowhere", batch.mean(), on_step=False)
            self.log("twice", 1.0)
            self.log("twice", 2.0, prog_bar=True)
            self.log("reduced", 3.0, reduce_fx="median")
            self.log_dict({"text": "none", "good": 4.0})
            return self(batch)

        def on_train_epoch_end(self):
            self.log("level", 5.0, on_step=True)

        def on_train_end(self):
            self.log_dict({"late": 6.0, "later": 7.0})

        def on_fit_end(self):
            for metric in (torchmetrics.CatMetric(), torchmetrics.SumMetric()):
                metric.update(torch.tensor([3.0, 5.0]))
                self.log("metric", metric)

    model, records = Net(), []
    model.hooklog_sinks = [records.append]
    with pytest.warns(HookLogWarning) as caught:
        logger = fit(model, tmp_path).logger
    ours = [warning for warning in caught if warning.category is HookLogWarning]
    assert {warning.filename for warning in ours} == {__file__}
    assert len({warning.lineno for warning in ours}) == len(ours) == 7
    assert logger.of("nowhere") == MEANS
    assert logger.of("twice")[:2] == [(0, 2.0), (0, 1.0)]
    assert len(logger.of("reduced")) == len(logger.of("good")) == 4
    assert logger.rows[-4:-1] == [("level", 3, 5.0), ("late", 4, 6.0), ("later", 4, 7.0)]
    assert records[-1] == Record("summary", "train", 4, 4, 1, {"metric": 8.0})


def test_an_exception_leaves_no_current_hook_and_the_next_run_works(tmp_path):
    class Net(Base):
        hooklog_registry = rules(on_rollout=Rule.epoch_only())
        fails = True

        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean())
            with self.hook("on_rollout"):
                if self.fails:
                    raise ZeroDivisionError
            return self(batch)

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            with pytest.raises(NoActiveHookError):
                model.log("x", 1.0)
            return data()

    model, run = Net(), trainer(tmp_path)
    with pytest.raises(ZeroDivisionError):
        run.fit(model, data())
    with pytest.raises(NoActiveHookError, match=r"self\.hook"):
        model.log("x", 1.0)
    model.fails = False
    run = trainer(tmp_path)
    run.fit(model, datamodule=Data())
    assert run.logger.of("mean") == MEANS


def test_without_a_trainer_a_call_needs_an_open_hook_and_goes_to_the_sinks():
    model, records = Base(), []
    with pytest.raises(NoActiveHookError):
        model.log("x", 1.0)
    with model.hook("on_train_end"), pytest.raises(LoggingForbiddenError):
        model.log("x", 1.0)
    with model.hook("training_step"), pytest.warns(UserWarning, match="Trainer"):
        model.log("x", 1.0)
    model.hooklog_sinks = [records.append]
    with model.hook("training_step"):
        model.log("x", torch.tensor([2]))
    assert records == [Record("step", "train", 0, 0, 0, {"x": 2.0})]


class Recorded(Base):
    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), on_epoch=True)
        return self(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val", batch.mean(), on_step=True)

    def test_step(self, batch, batch_idx):
        self.log("test", batch.mean())


@pytest.mark.parametrize("has_logger", [True, False])
def test_sinks_get_a_record_of_each_row_that_lightning_delivers(tmp_path, has_logger):
    model, records = Recorded(), []
    model.hooklog_sinks = [records.append]
    options = {"log_every_n_steps": 2} | ({} if has_logger else {"logger": False})
    run = fit(model, tmp_path, validate=True, limit_val_batches=2, **options)
    run.test(model, data(), verbose=False)
    assert records == [
        Record("step", "train", 1, 1, 0, {"mean_step": 2.5}),
        Record("step", "train", 3, 3, 0, {"mean_step": 6.5}),
        Record("step", "val", 3, 0, 0, {"val_step": 0.5}),
        Record("step", "val", 3, 1, 0, {"val_step": 2.5}),
        Record("epoch", "val", 3, 1, 0, {"val_epoch": 1.5}),
        Record("epoch", "train", 3, 3, 0, {"mean_epoch": 3.5}),
        Record("epoch", "test", 4, 3, 1, {"test": 3.5}),
    ]
    assert len(run.loggers) == has_logger


def test_recorded_runs_can_be_compared_and_a_copy_of_the_module_shares_the_recorder(tmp_path):
    for name, batches in (("a", 4), ("b", 4), ("c", 3)):
        with RunRecorder(tmp_path / name) as recorder:
            model = Recorded()
            model.hooklog_sinks = [recorder]
            fit(copy.deepcopy(model), tmp_path, validate=True, limit_val_batches=batches)
    assert compare_runs(tmp_path / "a", tmp_path / "b").ok
    assert not compare_runs(tmp_path / "a", tmp_path / "c").ok


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_trained_module_keeps_its_rules(tmp_path, clone):
    model = Recorded()
    model.hooklog_registry = rules(test_step=Rule.forbidden("the team says so"))
    run = fit(model, tmp_path)
    with pytest.raises(LoggingForbiddenError, match="the team says so"):
        trainer(tmp_path).test(clone(model), data())
    assert fit(clone(model), tmp_path).logger.rows == run.logger.rows


class Configured(Recorded):
    def __init__(self, width=1, registry=None):
        super().__init__()
        self.save_hyperparameters()
        self.hooklog_registry = registry


def test_a_checkpoint_holds_nothing_of_hooklog_and_resumes(tmp_path):
    with pytest.warns(HookLogWarning, match=r"ignore=\['registry'\]"):
        model = Configured(width=3, registry=rules())
    assert model.hparams == model.hparams_initial == {"width": 3}
    fit(model, tmp_path).save_checkpoint(tmp_path / "last.ckpt")
    assert b"hooklog." not in (tmp_path / "last.ckpt").read_bytes()
    assert Configured.load_from_checkpoint(tmp_path / "last.ckpt").hparams.width == 3

    model, records = Configured(), []
    model.hooklog_sinks = [records.append]
    trainer(tmp_path, max_epochs=2).fit(model, data(), ckpt_path=tmp_path / "last.ckpt")
    assert records[-1] == Record("epoch", "train", 7, 7, 1, {"mean_epoch": 3.5})


def test_a_trained_module_still_converts_to_torchscript(tmp_path):
    model = Recorded()
    model.hooklog_registry = rules()
    _run = fit(model, tmp_path)  # before 2.0, the module holds its trainer weakly
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert model.to_torchscript()(torch.ones(2)) == model(torch.ones(2))


def test_a_compiled_module_logs_alike_and_is_not_compiled_again_at_each_step(tmp_path):
    class Net(Base):
        hooklog_registry = rules(on_rollout=Rule.epoch_only())

        def training_step(self, batch, batch_idx):
            loss = self(batch)
            self.log("mean", batch.mean())
            with self.hook("on_rollout"):
                self.log_dict({"reward": batch.mean()})
            return loss

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs = []
    try:
        logger = fit(torch.compile(Net(), backend=backend), tmp_path, max_epochs=3).logger
    finally:
        torch.compiler.reset()
    assert 1 <= len(graphs) <= 4
    assert logger.of("mean")[:4] == MEANS
    assert logger.of("reward") == [(3, 3.5), (7, 3.5), (11, 3.5)]


def test_a_base_class_that_overrides_log_gets_only_what_was_passed_after_one_notice(tmp_path):
    class Team(Plain):
        def log(self, name, value, **options):
            super().log(name, value, **{"on_step": False, "on_epoch": True, **options})

        def training_step(self, batch, batch_idx):
            self.log("team", batch.mean())
            self.log("mine", batch.mean(), on_step=True, on_epoch=False)
            self.log_dict({"several": batch.mean()})
            return self(batch)

    class Net(HookLogMixin, Team):
        pass

    model, records = Net(), []
    model.hooklog_sinks = [records.append]
    way_out = r"(?s)values are Lightning's.*class Net\(Team, HookLogMixin, LightningModule\)"
    with pytest.warns(HookLogWarning, match=way_out) as caught:
        rows = fit(model, tmp_path).logger.rows
    assert sum(it.category is HookLogWarning for it in caught) == 1
    assert [(key, it.step, value) for it in records for key, value in it.values.items()] == rows
    assert rows == fit(Team(), tmp_path).logger.rows
    assert ("team", 3, 3.5) in rows


def test_log_dict_leaves_a_value_to_the_users_own_log_before_judging_it(tmp_path):
    class Net(Base):
        def log(self, name, value, **options):
            if not isinstance(value, str):
                super().log(name, value, **options)

        def training_step(self, batch, batch_idx):
            self.log_dict({"mean": batch.mean(), "note": "text"})
            return self(batch)

    assert fit(Net(), tmp_path).logger.of("mean") == MEANS


def test_a_base_class_that_overrides_log_dict_alone_still_gets_its_calls(tmp_path):
    class Team(Plain):
        def log_dict(self, values, **options):
            super().log_dict({f"team/{name}": it for name, it in values.items()}, **options)

        def training_step(self, batch, batch_idx):
            self.log_dict({"mean": batch.mean()})
            return self(batch)

    assert fit(type("Net", (HookLogMixin, Team), {})(), tmp_path).logger.of("team/mean") == MEANS


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_the_tuners_trials_reach_no_sink(search, tmp_path):
    class Net(Base):
        lr, batch_size = 0.001, 2

        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean())
            trials.append(batch_idx)
            return self(batch)

        def train_dataloader(self):
            return data()

        validation_step = pl.LightningModule.validation_step

    trials, records, model, run = [], [], Net(), trainer(tmp_path)
    model.hooklog_sinks = [records.append]
    tuner = run.tuner if BEFORE_2 else pl.tuner.Tuner(run)
    limit = {"num_training": 3} if search == "lr_find" else {"max_trials": 1}
    getattr(tuner, search)(model, **limit)
    assert (bool(trials), records) == (True, [])


class Again(pl.callbacks.LearningRateFinder):
    """Searches between two epochs."""

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, running, module):
        if running.current_epoch == 1:
            self.lr_find(running, module)


@pytest.mark.parametrize(
    "finder", [pl.callbacks.LearningRateFinder, pl.callbacks.BatchSizeFinder, Again]
)
def test_a_finders_trials_leave_no_trace_in_the_run_after_them(finder, tmp_path):
    class Searched(Plain):
        lr, batch_size = 0.001, 2
        training_step = Recorded.training_step

        def train_dataloader(self):
            return data()

        val_dataloader = train_dataloader

    def rows_of(model):
        options = {"num_training_steps": 3, "update_attr": False}
        if finder is pl.callbacks.BatchSizeFinder:
            options = {"max_trials": 1}
        run = trainer(tmp_path, callbacks=[finder(**options)], max_epochs=3)
        run.fit(model)
        return run.logger.rows

    model, records = type("Net", (HookLogMixin, Searched), {})(), []
    model.hooklog_sinks = [records.append]
    wanted = rows_of(Searched())
    assert rows_of(model) == wanted != []
    assert [(key, it.step, value) for it in records for key, value in it.values.items()] == wanted


@pytest.mark.skipif(BEFORE_2, reason="Lightning 1.9's finder fails in validate() on Python 3.11")
def test_a_batch_size_finders_trials_before_a_validation_reach_no_sink(tmp_path):
    class Net(Recorded):
        batch_size = 2

        def val_dataloader(self):
            return data()

    def records_with(*callbacks):
        model, records = Net(), []
        model.hooklog_sinks = [records.append]
        trainer(tmp_path, callbacks=list(callbacks)).validate(model, verbose=False)
        return [(it.level, it.values) for it in records]

    assert records_with(pl.callbacks.BatchSizeFinder(max_trials=1)) == records_with() != []


def test_a_forward_that_sets_attributes_still_compiles_as_one_graph():
    class Net(Base):
        def forward(self, batch):
            self.last = batch * 2
            return self.last + 1

    model = Net()
    result = torch.compile(model.forward, backend="eager", fullgraph=True)(torch.ones(()))
    assert (result, model.last) == (3, 2)


REFUSED_CALLS = {
    "forbidden": ("on_train_end", lambda self: self.log("x", 1.0)),
    "level": ("on_train_epoch_end", lambda self: self.log("x", 1.0, on_step=True)),
    "no level": ("on_train_batch_end", lambda self: self.log("x", 1.0, on_step=False)),
    "name": ("on_train_start", lambda self: self.log("x/dataloader_idx_0", 1.0)),
    "value": ("on_train_start", lambda self: self.log_dict({"x": "text"})),
    "shape": ("on_train_start", lambda self: self.log("x", torch.ones(2))),
    "reduction": ("on_train_start", lambda self: self.log("x", 1.0, reduce_fx="median")),
    "metric": ("on_train_start", lambda self: self.log("x", torchmetrics.SumMetric())),
    "twice": ("on_train_start", lambda self: [self.log("x", 1.0, bar) for bar in (True, False)]),
    "in dict": ("on_train_end", lambda self: self.log_dict({"x": 1.0})),
}


@pytest.mark.parametrize("case", REFUSED_CALLS)
def test_a_refusal_is_also_the_error_that_lightning_raises_there(case, tmp_path):
    hook, call = REFUSED_CALLS[case]
    errors = []
    for base in (Plain, Base):
        with pytest.raises((ValueError, Misconfiguration)) as caught:
            fit(type("Net", (base,), {hook: lambda self, *_: call(self)})(), tmp_path)
        errors.append(caught.value)
    lightnings, ours = errors
    for error in (ours, pickle.loads(pickle.dumps(ours))):
        assert isinstance(error, HookLogError)
        assert isinstance(error, type(lightnings))
        assert (str(error), vars(error)) == (str(ours), vars(ours))


@pytest.mark.parametrize(
    "option",
    [
        {"prog_bar": True},
        {"logger": False},
        {"on_epoch": True},
        {"reduce_fx": "max"},
        {"add_dataloader_idx": False},
    ],
)
def test_the_error_for_one_key_with_two_sets_of_options_names_the_option(option, tmp_path):
    class Net(Base):
        def training_step(self, batch, batch_idx):
            self.log("x", 1.0)
            self.log("x", 1.0, **option)

    (name,) = option
    with pytest.raises(KeyConflictError, match=f"Pass the same {name} in both"):
        fit(Net(), tmp_path)


@pytest.mark.parametrize("method", ["predict", "test"])
def test_values_logged_after_a_nested_trainer_reach_the_outer_one(method, tmp_path):
    class Net(Recorded):
        hooklog_registry = rules(on_score=Rule.epoch_only())

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return batch

        def on_validation_epoch_end(self):
            for _ in range(2):
                inner.append(trainer(tmp_path))
                getattr(inner[-1], method)(self, data())
            self.log("score", 1.0)
            self.log_dict({"several": 2.0})
            with self.hook("on_score"):
                self.log("own", 3.0)

    inner = []
    options = {"validate": True, "max_epochs": 2, "num_sanity_val_steps": 0}
    run = fit(Net(), tmp_path, **options)
    assert run.logger.of("score") == [(3, 1.0), (7, 1.0)]
    assert (len(run.logger.of("several")), len(run.logger.of("own"))) == (2, 2)
    assert run.logger.of("mean_epoch") == [(3, 3.5), (7, 3.5)]
    assert run.callback_metrics["score"] == 1.0
    expected = [("test", 0, 3.5)] if method == "test" else []
    assert [it.logger.rows for it in inner] == [expected] * 4


def test_sinks_follow_the_axis_that_the_key_step_sets(tmp_path):
    class Net(Base):
        def on_train_epoch_end(self):
            self.log_dict({"m": 1.0, "step": float(self.current_epoch)})

    model, records = Net(), []
    model.hooklog_sinks = [records.append]
    assert fit(model, tmp_path, max_epochs=2).logger.rows == [("m", 0, 1.0), ("m", 1, 1.0)]
    assert [(it.step, it.values) for it in records] == [(0, {"m": 1.0}), (1, {"m": 1.0})]


def test_a_value_delivered_at_once_puts_no_float64_into_a_checkpoint(tmp_path):
    class Net(Base):
        hooklog_registry = rules(on_validation_end=Rule.epoch_only())

        def on_validation_end(self):
            self.log("score", 0.1)

    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="score")
    run = fit(Net(), tmp_path, validate=True, callbacks=[best], enable_checkpointing=True)
    assert best.best_model_score.dtype == torch.float32
    assert run.logger.of("score") == [(3, 0.1)]


def test_the_trainer_is_lightnings_own_again_after_the_run_and_in_a_copy(tmp_path):
    class Copier(pl.Callback):
        def on_train_epoch_end(self, running, module):
            copies.append(copy.copy(running._logger_connector))

    copies, native = [], type(trainer(tmp_path)._logger_connector)
    run = fit(Recorded(), tmp_path, callbacks=[Copier()])
    assert type(run._logger_connector) is type(copies[0]) is native
    assert run.callback_metrics["mean_epoch"] == 3.5
    run = fit(Base(), tmp_path)
    assert pickle.loads(pickle.dumps(run)).global_step == 4
