import contextlib
import copy
import importlib
import os
import pickle
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torchmetrics
from packaging.version import Version

from hooklog import HookLogError, HookLogWarning, Rule, Validator
from hooklog._check.frameworks import LIGHTNING
from hooklog._preflight.run import LiveRun
from hooklog.adapters.lightning import HookLogMixin, Preflight
from tests.adapters.lightning_kit import Plain, data, pl, rules, trainer

Checkpoint, EarlyStopping = pl.callbacks.ModelCheckpoint, pl.callbacks.EarlyStopping
# By the clock, where that exists.
AT_ONCE = 1 if Version(pl.__version__) < Version("2.6") else {"hours": 0}


class Net(Plain):
    def __init__(self, plateau=None, prefix="val"):
        super().__init__()
        self.plateau, self.prefix = plateau, prefix

    def training_step(self, batch, batch_idx):
        self.log("last", batch.mean())
        self.log("loss", batch.mean(), on_epoch=True)
        return self(batch + torch.rand(()))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log(f"{self.prefix}/err", batch.mean())

    def on_validation_epoch_end(self):
        self.log("total", 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.plateau is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **self.plateau}}


class LogsAtTheEnd(Net):
    def on_train_end(self):
        self.log("best", 1.0)


@pytest.fixture
def fit(tmp_path):
    def fit(model, *callbacks, loaders=1, preflight=True, **options):
        """The trainer, Preflight's error if there is one, and its warnings."""
        saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
        callbacks = [*callbacks, *[Preflight()] * preflight]
        options = {"max_epochs": 2, "enable_checkpointing": saves, **options}
        run, error = trainer(tmp_path, callbacks=callbacks, **options), None
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            try:
                run.fit(model, data(), [data() for _ in range(loaders)] or None)
            except HookLogError as caught:
                assert run.global_step == 0
                error = caught
        return run, error, [str(it.message) for it in heard if it.category is HookLogWarning]

    return fit


def test_one_error_lists_all_that_is_certain_with_the_nearest_keys(fit):
    class Faulty(LogsAtTheEnd):
        def on_validation_end(self):
            self.log("score", 1.0)

    _, error, _ = fit(Faulty({"monitor": "los"}), Checkpoint(monitor="val_err"))
    assert [code for code, _ in error.problems] == ["HL001", "HL001", "HL006", "HL006"]
    assert "Did you mean `val/err`" in str(error)
    assert "Did you mean `loss`" in str(error)
    assert pickle.loads(pickle.dumps(error)).problems == error.problems


def test_it_speaks_before_a_hook_of_the_set_up_fails(fit):
    class Faulty(LogsAtTheEnd):
        def setup(self, stage):
            self.log("size", 1.0)

    assert len(fit(Faulty())[1].problems) == 2


class ByLoader(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log(f"err{dataloader_idx}", 1.0, add_dataloader_idx=False)


class Direct(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.logger.log_metrics({"score": 1.0})
        self.log("each", 1.0, on_step=True, on_epoch=False)


class Scored(Plain):
    def __init__(self):
        super().__init__()
        scores = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric()})
        self.train_scores, self.val_scores = scores.clone("train/"), scores.clone("val/")

    def training_step(self, batch, batch_idx):
        self.log_dict(self.train_scores(batch), on_epoch=True)
        return self(batch)

    def validation_step(self, batch, batch_idx):
        self.val_scores.update(batch)
        self.log_dict(self.val_scores)


class ByClass(Plain):
    """Its collection computes other keys than those of its members."""

    def __init__(self):
        super().__init__()
        accuracy = torchmetrics.Accuracy("multiclass", num_classes=2, average=None)
        self.scores = torchmetrics.MetricCollection([torchmetrics.ClasswiseWrapper(accuracy)])

    def validation_step(self, batch, batch_idx):
        self.log_dict(self.scores(batch.long() % 2, batch.long() % 2))


NO_SANITY_CHECK = {"num_sanity_val_steps": 0}


def stopper(key, **options):
    return lambda: (Net(), EarlyStopping(key, **options))


def plateau(key, **options):
    return lambda: (Net({"monitor": key, **options}),)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (stopper("val_err"), {}, "Did you mean `val/err`"),
        (stopper("val/err"), {"loaders": 2}, "`val/err/dataloader_idx_1`"),
        (stopper("val/err"), {"loaders": 2, "num_sanity_val_steps": 0}, "dataloader_idx_0"),
        (stopper("val/err/dataloader_idx_2"), {"loaders": 2}, "suffix"),
        (stopper("val/err/dataloader_idx_0"), {}, "suffix"),
        (stopper("val/err_epoch"), {}, "Did you mean `val/err`"),
        (stopper("val/err"), {"loaders": 0}, "no validation loader"),
        (stopper("val/err"), {"limit_val_batches": 0}, "limit_val_batches"),
        (
            stopper("val/err", check_on_train_epoch_end=True),
            {"check_val_every_n_epoch": 2},
            "before the first validation",
        ),
        (plateau("val/err"), {"check_val_every_n_epoch": 2}, "before the first validation"),
        (stopper("loss_epoch"), {"val_check_interval": 2}, "when a training epoch ends"),
        (plateau("loss_epoch", interval="step"), {}, "when a training epoch ends"),
        (
            lambda: (Net(), Checkpoint(monitor="loss_epoch")),
            {"val_check_interval": 2},
            "when a training epoch ends",
        ),
        (lambda: (Direct(), EarlyStopping("score")), {}, "straight to the logger"),
        (lambda: (Direct(), EarlyStopping("each")), {}, "a step value of the validation"),
        (
            lambda: (Direct(), EarlyStopping("each/dataloader_idx_0")),
            {"loaders": 2},
            "a step value of the validation",
        ),
        (lambda: (Scored(), EarlyStopping("val/mea")), NO_SANITY_CHECK, "mean `val/mean`"),
        (lambda: (Scored(), EarlyStopping("train/mea")), {}, "mean `train/mean`"),
        (plateau("val/err", interval="step"), {}, "before the first validation"),
        (
            plateau("val/err"),
            {"check_val_every_n_epoch": None, "val_check_interval": 6},
            "before the first validation",
        ),
        (lambda: (Net(), Checkpoint(monitor="val_err")), {}, "Did you mean `val/err`"),
    ],
)
def test_a_monitor_that_lightning_fails_on_later_is_refused_now(make, options, words, fit):
    assert words in str(fit(*make(), **options)[1])
    with pytest.raises(Exception, match=r"conditioned on metric|could not find the monitored key"):
        fit(*make(), preflight=False, **options)


@pytest.mark.parametrize(
    ("key", "options"), [("val/err", {"loaders": 0}), ("val_err", {"fast_dev_run": True})]
)
def test_a_checkpoint_that_would_never_be_saved_is_refused(key, options, fit):
    assert key in str(fit(Net(), Checkpoint(monitor=key), **options)[1])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (stopper("val/err"), {"check_val_every_n_epoch": 2}),
        (stopper("val/err"), {"val_check_interval": 2}),
        (stopper("val/err"), {"fast_dev_run": True}),
        (stopper("val/err/dataloader_idx_1"), {"loaders": 2}),
        (stopper("total"), {"loaders": 2}),
        (lambda: (ByLoader(), EarlyStopping("err1")), {"loaders": 2}),
        (stopper("loss"), {"loaders": 0}),
        (stopper("loss_epoch"), {}),
        (stopper("loss_epoch"), {"check_val_every_n_epoch": 2}),
        (lambda: (Scored(), EarlyStopping("val/mean"), Checkpoint(monitor="train/mean")), {}),
        (lambda: (ByClass(), EarlyStopping("multiclassaccuracy_1")), {}),
        (lambda: (Net(), Checkpoint(filename="{epoch}-{step}-{val/err:.2f}")), {}),
        (plateau("val/err"), {}),
        (plateau("val/err", frequency=2), {"check_val_every_n_epoch": 2}),
        (plateau("val/err", interval="step", frequency=2), {"val_check_interval": 2}),
        (plateau("val/err", interval="step", frequency=3), {"accumulate_grad_batches": 2}),
        (plateau("last", interval="step"), {}),
        (stopper("val/err", check_on_train_epoch_end=False), {"val_check_interval": AT_ONCE}),
        (lambda: (Net(prefix="dev"), Checkpoint(monitor="dev/err")), {}),
        (lambda: (Net(), Checkpoint(monitor="step", mode="max")), {}),
        (lambda: (Net(), Checkpoint(monitor="last", every_n_train_steps=2)), {}),
        (lambda: (Net(), Checkpoint(monitor="unused", save_top_k=0)), {}),
        (lambda: (Net(), Checkpoint(monitor="last", save_top_k=-1)), {}),
        (
            lambda: (
                Net(),
                pl.callbacks.LambdaCallback(on_train_epoch_end=lambda _, net: net.log("own", 1.0)),
                EarlyStopping("own"),
            ),
            {},
        ),
    ],
)
def test_a_sound_run_goes_through_in_silence(make, options, fit):
    run, error, said = fit(*make(), **options)
    assert (error, said, run.state.finished) == (None, [], True)


class Unsure(Net):
    def on_train_end(self):
        if self.w < 0:
            self.log("best", 1.0)


class Later(Net):
    def on_test_end(self):
        self.log("score", 1.0)


class Misspelt(Net):
    def on_val_epoch_end(self):
        pass


class Computed(Plain):
    def validation_step(self, batch, batch_idx):
        self.log_dict(dict.fromkeys(["val_acc"], 1.0))


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: (Unsure(),), {}, "HL001"),
        (lambda: (Later(),), {}, "on_test_end"),
        (lambda: (Misspelt(),), {}, "HL004"),
        (stopper("last"), {}, "HL007"),
        (
            lambda: (Net(), EarlyStopping("total"), Checkpoint(monitor="total", mode="max")),
            {},
            "HL013",
        ),
        (lambda: (Net({"monitor": "total"}), EarlyStopping("total", mode="max")), {}, "HL013"),
        (lambda: (Net(), Checkpoint(filename="{val_err:.2f}")), {}, "filename uses `val_err`"),
        (lambda: (Net(), Checkpoint(monitor="val/err", save_last=True)), {"loaders": 0}, "loader"),
        (stopper("val_err", strict=False), {}, "HL006"),
        (stopper("val/err"), {"check_val_every_n_epoch": 3}, "ends before"),
        (lambda: (Computed(), EarlyStopping("val_ac", strict=False)), {}, "mean `val_acc`"),
    ],
)
def test_what_need_not_stop_the_run_is_one_warning(make, options, words, fit):
    run, error, (said,) = fit(*make(), **options)
    assert (error, run.state.finished) == (None, True)
    assert words in said


def test_a_call_that_a_context_or_a_generator_may_keep_from_raising_stops_nothing(fit):
    class Quiet(contextlib.suppress):
        pass

    class Guarded(Net):
        def on_train_end(self):
            with Quiet(Exception):
                self.log("best", 1.0)
            self.rows()

        def rows(self):
            yield self.log("row", 1.0)

    run, error, _ = fit(Guarded())
    assert (error, run.state.finished) == (None, True)


def test_a_test_run_is_refused_for_its_own_hooks(tmp_path):
    with pytest.raises(HookLogError, match="on_test_end"):
        trainer(tmp_path, callbacks=[Preflight()]).test(Later(), data())
    trainer(tmp_path, callbacks=[Preflight()]).test(LogsAtTheEnd(), data(), verbose=False)


def test_the_values_of_the_live_objects_decide(fit):
    class Optional(Net):
        def __init__(self, at_end):
            super().__init__()
            self.save_hyperparameters()

        def on_train_end(self):
            if self.hparams.at_end:
                self.log("best", 1.0)

    class Counted(Optional):
        def on_train_end(self):
            if self.hparams.at_end > 1:
                self.log("best", 1.0)

    assert fit(Optional(at_end=False))[1:] == (None, [])
    assert "HL001" in str(fit(Optional(at_end=True))[1])
    assert fit(Counted(at_end=1))[1:] == (None, [])
    assert "HL001" in str(fit(Counted(at_end=2))[1])


def test_a_flag_that_a_callback_changes_stops_nothing(fit):
    class Flagged(Net):
        noisy = True

        def on_train_end(self):
            if self.noisy:
                self.log("best", 1.0)

    class Hush(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.noisy = False

    assert fit(Flagged(), Hush())[1] is None


def test_a_key_that_a_part_of_the_model_logs_stops_nothing(fit):
    class Part:
        def report(self):
            self.write("extra", 1.0)

    class Whole(Net):
        def on_train_epoch_start(self):
            self.part.report()

    net = Whole()
    net.part = Part()
    net.part.write = net.log
    assert fit(net, EarlyStopping("extra"))[1:] == (None, [])


def test_a_method_put_back_on_the_instance_as_ddp_does_hides_no_typo(fit):
    net = Net()
    net.forward = net.forward
    assert "HL006" in str(fit(net, EarlyStopping("val_err"))[1])


def test_a_callback_that_calls_super_hides_no_typo(fit):
    class Polite(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            super().on_train_epoch_end(trainer, pl_module)

    assert "HL006" in str(fit(Net(), Polite(), EarlyStopping("val_err"))[1])


def test_the_mixins_registry_and_warn_mode_are_honoured(fit):
    class Mixed(HookLogMixin, LogsAtTheEnd):
        pass

    opened, lenient = Mixed(), Mixed()
    opened.hooklog_registry = rules(on_train_end=Rule.epoch_only())
    lenient.hooklog_on_violation = "warn"
    assert "HL001" in str(fit(Mixed())[1])
    assert fit(opened)[1:] == (None, [])
    _, error, said = fit(lenient)
    assert (error, "HL001" in said[0]) == (None, True)


def test_without_source_it_says_so_and_stops_nothing(fit):
    names = {"Plain": Plain, "__name__": "typed_in"}
    code = """class Typed(Plain):
        def validation_step(self, batch, batch_idx): self.log("val/err", 1.0)"""
    exec(code, names)
    _, error, (said,) = fit(names["Typed"](), Checkpoint(monitor="val/err"))
    assert error is None and "`Typed` has no source for `validation_step`" in said


class Sometimes(Net):
    def on_validation_epoch_end(self):
        if self.current_epoch >= 1:
            self.log("late", 1.0)
        if self.current_epoch >= 0:
            self.log("at_once", 1.0)
        if self.current_epoch >= 1:
            self.log("either", 1.0)
        else:
            self.log("either", 2.0)


def test_a_key_that_is_logged_only_under_a_condition_is_warned_of_before_the_first_step(
    fit, tmp_path
):
    with warnings.catch_warnings():
        warnings.simplefilter("error", HookLogWarning)
        run = trainer(tmp_path, callbacks=[Preflight(), EarlyStopping("late")], max_epochs=2)
        with pytest.raises(HookLogWarning, match=r"`late`, .* only under a condition"):
            run.fit(Sometimes(), data(), data())
    assert run.global_step == 0
    with pytest.raises(RuntimeError, match="conditioned on metric `late`"):
        fit(Sometimes(), EarlyStopping("late"), preflight=False)
    assert fit(Sometimes(), EarlyStopping("at_once"))[1:] == (None, [])  # the sanity check has it
    assert fit(Sometimes(), EarlyStopping("either"), **NO_SANITY_CHECK)[1:] == (None, [])


class Reader(pl.Callback):
    """Reads `key` in `hook`, and keeps what it got in the first epoch."""

    def __init__(self, hook, key):
        self.hook, self.key, self.got = hook, key, {}

    def read(self, hook, trainer):
        if hook == self.hook and not trainer.sanity_checking:
            self.got.setdefault("first", trainer.callback_metrics.get(self.key))

    def on_train_batch_end(self, trainer, *args):
        self.read("on_train_batch_end", trainer)

    def on_validation_epoch_end(self, trainer, module):
        self.read("on_validation_epoch_end", trainer)

    def on_validation_end(self, trainer, module):
        self.read("on_validation_end", trainer)

    def on_train_epoch_end(self, trainer, module):
        self.read("on_train_epoch_end", trainer)


class Summing(Net):
    def on_train_epoch_end(self):
        self.log("sum", 1.0)


@pytest.mark.parametrize(
    ("hook", "key", "words"),
    [
        ("on_validation_epoch_end", "total", "Read it in `on_validation_end`"),
        ("on_train_epoch_end", "sum", "which Summing.on_train_epoch_end logs later"),
        ("on_validation_end", "loss_epoch", "Read it in `on_train_epoch_end`"),
        ("on_train_batch_end", "loss_epoch", "gets its epoch value later"),
        ("on_validation_end", "val_err", "reads `val_err`, which nothing logs"),
        ("on_validation_end", "total", None),
        ("on_validation_epoch_end", "val/err", None),
        ("on_train_epoch_end", "total", None),
        ("on_train_epoch_end", "loss", None),
        ("on_train_batch_end", "last", None),
    ],
)
def test_a_read_is_warned_of_exactly_if_it_gets_nothing_at_first(hook, key, words, fit):
    reader = Reader(hook, key)
    _, error, said = fit(Summing(), reader)
    assert (error, len(said), reader.got["first"] is None) == (None, bool(words), bool(words))
    assert words is None or words in said[0]


def test_an_epochs_read_of_a_step_value_is_warned_of(fit):
    (said,) = fit(Net(), Reader("on_train_epoch_end", "last"))[2]
    assert "HL007" in said and "last batch" in said


class Accumulating(Plain):
    def __init__(self, metric=torchmetrics.MeanMetric):
        super().__init__()
        self.average = metric()

    def validation_step(self, batch, batch_idx):
        self.average.update(10.0 * self.current_epoch)

    def on_validation_epoch_end(self):
        self.log("average", self.average.compute())


class Resetting(Accumulating):
    def on_validation_start(self):
        self.average.reset()


class ResettingAll(Accumulating):
    def on_validation_start(self):
        for metric in self.children():
            metric.reset()


class LoggingTheObject(Accumulating):
    def on_validation_epoch_end(self):
        self.average.compute()
        self.log("average", self.average)


def test_a_metric_that_is_never_reset_is_warned_of(fit):
    run, _, (said,) = fit(Accumulating(), **NO_SANITY_CHECK)
    assert "HL012" in said and "`average.reset()`" in said
    assert [value for _, value in run.logger.of("average")] == [0, 5]


@pytest.mark.parametrize(
    "make",
    [Resetting, ResettingAll, LoggingTheObject, lambda: Accumulating(torchmetrics.MaxMetric)],
)
def test_one_that_is_reset_or_meant_to_accumulate_is_not(make, fit):
    run, _, said = fit(make(), **NO_SANITY_CHECK)
    assert (said, [value for _, value in run.logger.of("average")]) == ([], [0, 10])


def test_an_unknown_reduction_is_refused_before_the_first_step(fit):
    class Reducing(Plain):
        def validation_step(self, batch, batch_idx):
            self.log("m", batch.mean(), reduce_fx=torch.nanmean)

    assert "HL010" in str(fit(Reducing(), **NO_SANITY_CHECK)[1])


def test_it_works_under_the_mixin(fit):
    class Mixed(HookLogMixin, Net):
        pass

    assert fit(Mixed(), EarlyStopping("val/err"))[1:] == (None, [])
    assert "Did you mean `val/err`" in str(fit(Mixed(), EarlyStopping("val_err"))[1])


def test_a_sync_on_one_rank_is_a_fault_only_without_the_mixin():
    class Lone(Net):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.log("size", 1.0, sync_dist=True)

    class Mixed(HookLogMixin, Lone):
        pass

    def codes(module):
        run = LiveRun(LIGHTNING, Validator(rules()), module, [])
        return [finding.code for finding in run.findings(distributed=True)]

    assert (codes(Lone()), codes(Mixed())) == (["HL008"], [])


def test_unknown_arguments_are_refused():
    with pytest.raises(TypeError, match="strict"):
        Preflight(strict=True)


class WithoutOptimizer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return (self.w * batch).mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", batch.mean())

    def train_dataloader(self):
        return data()

    val_dataloader = train_dataloader


@pytest.mark.skipif(
    Version(pl.__version__) < Version("2.6"),
    reason="an older LightningCLI needs an older jsonargparse",
)
def test_lightning_cli_takes_it_from_yaml_beside_its_own_optimizer(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(
        "optimizer: SGD\n"
        "lr_scheduler: {class_path: ReduceLROnPlateau, init_args: {monitor: val_los}}\n"
        "trainer:\n"
        "  max_epochs: 1\n"
        "  callbacks:\n"
        "    - class_path: hooklog.adapters.lightning.Preflight\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "config.yaml"])
    with pytest.raises(HookLogError, match="Did you mean `val_loss`"):
        importlib.import_module(f"{pl.__name__}.cli").LightningCLI(WithoutOptimizer)


def test_the_results_of_a_run_do_not_change(fit):
    def results(preflight):
        torch.manual_seed(0)
        net = Net({"monitor": "val/err"})
        run = fit(net, preflight=preflight)[0]
        return net.w.item(), run.logger.rows, torch.rand(()).item()

    assert results(preflight=True) == results(preflight=False)


def test_it_is_a_callback_that_survives_copying_and_subclassing():
    class Mine(Preflight):
        pass

    for copied in (pickle.loads(pickle.dumps(Preflight())), copy.deepcopy(Mine())):
        assert isinstance(copied, Preflight) and isinstance(copied, pl.Callback)
    assert isinstance(copied, Mine)


@pytest.mark.parametrize(
    ("path", "tests"),
    [
        # The newest differs from `lightning.pytorch` in its name only.
        ("", "one_error or lightning_cli or copying"),
        (Path(sys.prefix, "lightning-1.9"), "not all_this_holds"),
    ],
    ids=["newest", "1.9"],
)
def test_all_this_holds_for_pytorch_lightning(path, tests, tmp_path):
    options = ["-q", "-k", tests, "-p", "no:cacheprovider", "--basetemp", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", __file__, *options],
        env=os.environ | {"LIGHTNING_PACKAGE": "pytorch_lightning", "PYTHONPATH": str(path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]


def test_a_monitor_that_a_hook_sets_later_does_not_stop_the_run(fit, tmp_path):
    # In a file of its own, since such a line counts for all the classes beside it.
    path = tmp_path / "late.py"
    path.write_text(
        "class Late(Net):\n"
        "    def on_train_epoch_start(self):\n"
        "        self.trainer.early_stopping_callback.monitor = 'val/err'\n"
    )
    late = runpy.run_path(str(path), {"Net": Net})["Late"]
    run, error, _ = fit(late(), EarlyStopping("to be set"))
    assert (error, run.state.finished) == (None, True)
