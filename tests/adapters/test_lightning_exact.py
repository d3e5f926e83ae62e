"""Each of Lightning's wrong results: right under `hooklog_exact`, and announced without it."""

import contextlib
import warnings

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from hooklog import HookLogWarning, InvalidLogError, KeyConflictError, Registry
from hooklog.testing import assert_conforms
from tests.adapters.drivers import lightning as driver
from tests.adapters.lightning_kit import BEFORE_2, Base, data, fit, pl, trainer


def module(exact, **hooks):
    """A module whose hooks run these functions. `train` and `val` take (self, batch, index)."""

    def training_step(self, batch, batch_idx):
        hooks["train"](self, batch, batch_idx)
        return self.w * 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        hooks["val"](self, batch, batch_idx)

    methods = {name: hook for name, hook in hooks.items() if name not in ("train", "val")}
    methods |= {"training_step": training_step} if "train" in hooks else {}
    methods |= {"validation_step": validation_step} if "val" in hooks else {}
    return type("Net", (Base,), {"hooklog_exact": exact, **methods})()


def seen_everywhere(run, key):
    """The last value of `key` in the logger, the monitors' metrics and the progress bar."""
    return (
        run.logger.of(key)[-1][1],
        run.callback_metrics[key].item(),
        run.progress_bar_metrics[key],
    )


@contextlib.contextmanager
def announced(text):
    """Without the switch, a warning names it. Here it is raised, so the run stops at it."""
    with pytest.raises(HookLogWarning, match=f"(?s){text}.*hooklog_exact = True"):
        yield


def once_in_four(self, batch, index):
    if index == 0:
        self.log("rare", 7.0, prog_bar=True)


@pytest.mark.parametrize("every", [1, 3])
def test_a_step_value_of_one_batch_gives_one_row_at_its_own_step(every, tmp_path):
    run = fit(module(True, train=once_in_four), tmp_path, log_every_n_steps=every)
    assert run.logger.rows == [("rare", 0, 7.0)]
    assert seen_everywhere(run, "rare") == (7, 7, 7)


def test_lightnings_repeated_row_is_announced_before_it_is_written(tmp_path):
    run = trainer(tmp_path)
    with announced("`rare` is not logged in every step"):
        run.fit(module(False, train=once_in_four), data())
    assert run.logger.rows == [("rare", 0, 7.0)]


def test_an_evaluation_step_value_is_not_repeated_either(tmp_path):
    def val(self, batch, index):
        if index == 1:
            self.log("rare", 7.0, on_step=True, on_epoch=False)

    assert fit(module(True, val=val), tmp_path, validate=True).logger.rows == [("rare", 1, 7.0)]
    with announced("not logged in every step"):
        fit(module(False, val=val), tmp_path, validate=True)


def batch_mean(self, batch, index):
    self.log("loss", batch.mean(), prog_bar=True)
    self.log("top", batch.max(), reduce_fx="max")


def test_a_step_value_covers_all_batches_of_an_accumulated_step(tmp_path):
    run = fit(module(True, train=batch_mean), tmp_path, accumulate_grad_batches=2)
    assert run.logger.of("loss") == [(0, 1.5), (1, 5.5)]
    assert run.logger.of("top") == [(0, 3.0), (1, 7.0)]
    assert seen_everywhere(run, "loss") == (5.5, 5.5, 5.5)


def test_accumulation_is_announced_before_the_first_step_at_the_users_line(tmp_path):
    with pytest.warns(HookLogWarning, match="(?s)accumulation.*hooklog_exact = True") as caught:
        run = fit(module(False, train=batch_mean), tmp_path, accumulate_grad_batches=2)
    assert [it.filename for it in caught if it.category is HookLogWarning] == [__file__]
    assert run.logger.of("loss") == [(0, 2.5), (1, 6.5)]


def test_the_mean_of_many_tenths_is_a_tenth(tmp_path):
    def train(self, batch, index):
        for _ in range(5_000):
            self.log("x", 0.1, on_step=False, on_epoch=True, prog_bar=True)

    run = fit(module(True, train=train), tmp_path)
    assert seen_everywhere(run, "x") == (0.1, torch.tensor(0.1).item(), 0.1)


def test_the_drift_of_a_long_epochs_mean_is_announced_in_its_first_batch(tmp_path):
    def train(self, batch, index):
        self.log("x", 0.1, on_epoch=True)

    run = trainer(tmp_path)
    with announced("float32"):
        run.fit(module(False, train=train), DataLoader(torch.zeros(1_000_000)))
    assert run.global_step == 0
    trainer(tmp_path, max_steps=2).fit(module(False, train=train), DataLoader(torch.zeros(10**6)))


def test_a_large_sum_keeps_its_ones(tmp_path):
    def train(self, batch, index):
        options = {"on_step": False, "on_epoch": True, "reduce_fx": "sum", "prog_bar": True}
        self.log("tokens", 1.0 if index else 2.0**24, **options)

    run = trainer(tmp_path)
    run.fit(module(True, train=train), DataLoader(torch.zeros(11)))
    assert seen_everywhere(run, "tokens") == (16777226,) * 3
    with announced("too large a sum"):
        trainer(tmp_path).fit(module(False, train=train), DataLoader(torch.zeros(11)))


CLASHES = {
    "hook": {
        "train": lambda self, *_: self.log("x", 1.0),
        "on_train_batch_end": lambda self, *_: self.log("x", 2.0),
    },
    "name": {
        "train": lambda self, *_: (self.log("x", 1.0, on_epoch=True), self.log("x_step", 2.0))
    },
}


@pytest.mark.parametrize("option", CLASHES)
def test_two_series_under_one_key_are_refused(option, tmp_path):
    with pytest.raises(KeyConflictError, match="both write to") as caught:
        fit(module(True, **CLASHES[option]), tmp_path)
    assert caught.value.option == option
    with announced("both write to"):
        fit(module(False, **CLASHES[option]), tmp_path)


def test_log_dict_logs_nothing_if_one_key_clashes(tmp_path):
    def on_train_batch_end(self, *_):
        with pytest.raises(KeyConflictError):
            self.log_dict({"good": 1.0, "retried": 1.0, "loss": 2.0})
        with pytest.raises(KeyConflictError):
            self.log_dict({"x": 1.0, "x_step": 2.0}, on_epoch=True)
        self.log_dict({})
        self.log("retried", 1.0, prog_bar=True)

    run = fit(module(True, train=batch_mean, on_train_batch_end=on_train_batch_end), tmp_path)
    assert {key for key, *_ in run.logger.rows} == {"loss", "top", "retried"}


def test_one_metric_object_in_two_stages_is_refused_before_the_first_step(tmp_path):
    def log(self, batch, index):
        self.mean(batch)
        self.log(f"mean_{self.training}", self.mean)

    for exact, outcome in ((True, pytest.raises(KeyConflictError)), (False, announced("`mean`"))):
        model, run = module(exact, train=log, val=log), trainer(tmp_path)
        model.mean = torchmetrics.MeanMetric()
        with outcome:
            run.fit(model, data(), data())
        assert run.global_step == 0


@pytest.mark.parametrize("exact", [False, True])
def test_one_metric_object_for_two_loaders_gives_a_warning(exact, tmp_path):
    def val(self, batch, index):
        self.mean(batch)
        self.log("mean", self.mean)

    model = module(exact, val=val)
    model.mean = torchmetrics.MeanMetric()
    with pytest.warns(HookLogWarning, match="not reset between them"):
        trainer(tmp_path).validate(model, [data(), data()], verbose=False)


GRAPHS = [{"x": torch.ones(6), "y": torch.zeros(2)}, {"x": torch.ones(54), "y": torch.ones(2)}]


def test_an_ambiguous_batch_size_is_asked_for(tmp_path):
    def validate(exact, **options):
        def val(self, batch, index):
            self.log("top", 1.0, reduce_fx="max")
            self.log("err", batch["y"].mean(), **options)

        loader = DataLoader(GRAPHS, batch_size=None)
        return trainer(tmp_path).validate(module(exact, val=val), loader, verbose=False)

    with pytest.raises(InvalidLogError, match=r"(?s)`err`.*\[6, 2\].*Pass batch_size="):
        validate(True)
    with announced("Pass batch_size="):
        validate(False)
    assert validate(True, batch_size=2) == [{"top": 1.0, "err": 0.5}]
    for bad in (-1, "two", float("nan"), torch.ones(2)):
        with pytest.raises(InvalidLogError, match="batch_size must be a number"):
            validate(True, batch_size=bad)


def test_text_beside_the_tensors_leaves_the_batch_size_clear(tmp_path):
    loader = DataLoader([("a", 0.0), ("b", 0.0), ("c", 3.0)], batch_size=2)
    model = module(True, val=lambda self, batch, _: self.log("x", batch[1].mean()))
    assert trainer(tmp_path).validate(model, loader, verbose=False) == [{"x": 1.0}]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("hook", ["train", "val"])
def test_a_batch_whose_first_axis_is_not_the_loaders_gives_a_warning(exact, hook, tmp_path):
    time_first = DataLoader(
        torch.ones(4, 5), batch_size=2, collate_fn=lambda it: torch.stack(it, 1)
    )
    model = module(exact, **{hook: lambda self, *_: self.log("x", 1.0, on_epoch=True)})
    with pytest.raises(HookLogWarning, match=r"weighted by 5.*batch_size=2"):
        trainer(tmp_path).fit(model, time_first, time_first)


def test_monitors_decide_on_the_exact_values(tmp_path):
    """The last batch of each step says 4, 3, 2, 1, and the step's mean says 2, 3, 4, 5."""

    def train(self, batch, index):
        epoch = self.current_epoch
        self.log("score", [3.0 * epoch, 4.0 - epoch][index])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="score", save_on_train_epoch_end=True)
    stop = pl.callbacks.EarlyStopping("score", patience=2, check_on_train_epoch_end=True)
    run = fit(
        module(True, train=train, configure_optimizers=configure_optimizers),
        tmp_path,
        callbacks=[best, stop],
        enable_checkpointing=True,
        max_epochs=4,
        limit_train_batches=2,
        accumulate_grad_batches=2,
    )
    assert (best.best_model_score, stop.stopped_epoch) == (2.0, 2)
    assert run.optimizers[0].param_groups[0]["lr"] == 0.25


def test_a_real_progress_bar_shows_the_exact_value(tmp_path, capsys):
    bar = pl.callbacks.TQDMProgressBar()
    options = {"callbacks": [bar], "enable_progress_bar": True, "accumulate_grad_batches": 2}
    fit(
        module(True, train=lambda self, batch, _: self.log("x", batch.mean(), True)),
        tmp_path,
        **options,
    )
    assert "x=5.5" in capsys.readouterr().out


def test_a_tensor_may_change_after_it_was_logged(tmp_path):
    def train(self, batch, index):
        value = torch.tensor(1.0, dtype=torch.float64)
        self.log("x", value, on_epoch=True)
        value += 1

    run = fit(module(True, train=train), tmp_path)
    assert run.callback_metrics["x_epoch"].item() == 1.0
    assert run.callback_metrics["x_epoch"].dtype == torch.float64


def test_monitors_get_float64_when_the_run_is_in_double_precision(tmp_path):
    model = module(True, train=lambda self, batch, _: self.log("x", batch[0]))
    assert fit(model, tmp_path, precision=64).callback_metrics["x"].dtype == torch.float64


def test_the_switch_may_be_set_in_setup(tmp_path):
    model = module(False, train=once_in_four)
    model.setup = lambda stage: setattr(model, "hooklog_exact", True)
    assert fit(model, tmp_path).logger.rows == [("rare", 0, 7.0)]


@pytest.mark.skipif(BEFORE_2, reason="barebones came with Lightning 2.0")
def test_a_barebones_trainer_still_logs_nothing(tmp_path):
    run = pl.Trainer(barebones=True, max_epochs=1, accelerator="cpu", default_root_dir=tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run.fit(module(True, train=batch_mean), data())
    assert run.callback_metrics == {}


def test_exact_mode_passes_the_conformance_suite(tmp_path, monkeypatch):
    monkeypatch.setattr(Base, "hooklog_exact", True, raising=False)
    rules = Registry.preset(driver.PRESET)
    assert_conforms(
        rules, lambda probe: driver.run(probe, tmp_path), unreachable=driver.UNREACHABLE
    )
