"""Each of Lightning's wrong results, and the right one that the mixin gives."""

import warnings

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from hooklog import HookLogWarning, InvalidLogError, KeyConflictError
from tests.adapters.lightning_kit import BEFORE_2, Base, data, fit, pl, trainer


def module(**hooks):
    """A module whose hooks run these functions. `train` and `val` take (self, batch, index)."""

    def training_step(self, batch, batch_idx):
        hooks["train"](self, batch, batch_idx)
        return self.w * 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        hooks["val"](self, batch, batch_idx)

    methods = {name: hook for name, hook in hooks.items() if name not in ("train", "val")}
    methods |= {"training_step": training_step} if "train" in hooks else {}
    methods |= {"validation_step": validation_step} if "val" in hooks else {}
    return type("Net", (Base,), methods)()


def seen_everywhere(run, key):
    """The last value of `key` in the logger, the monitors' metrics and the progress bar."""
    return (
        run.logger.of(key)[-1][1],
        run.callback_metrics[key].item(),
        run.progress_bar_metrics[key],
    )


def once_in_four(self, batch, index):
    if index == 0:
        self.log("rare", 7.0, prog_bar=True)


@pytest.mark.parametrize("every", [1, 3])
def test_a_step_value_of_one_batch_gives_one_row_at_its_own_step(every, tmp_path):
    run = fit(module(train=once_in_four), tmp_path, log_every_n_steps=every)
    assert run.logger.rows == [("rare", 0, 7.0)]
    assert seen_everywhere(run, "rare") == (7, 7, 7)


def test_an_evaluation_step_value_is_not_repeated_either(tmp_path):
    def val(self, batch, index):
        if index == 1:
            self.log("rare", 7.0, on_step=True, on_epoch=False)

    assert fit(module(val=val), tmp_path, validate=True).logger.rows == [("rare", 1, 7.0)]


def batch_mean(self, batch, index):
    self.log("loss", batch.mean(), prog_bar=True)
    self.log("top", batch.max(), reduce_fx="max")


def test_a_step_value_covers_all_batches_of_an_accumulated_step(tmp_path):
    run = fit(module(train=batch_mean), tmp_path, accumulate_grad_batches=2)
    assert run.logger.of("loss") == [(0, 1.5), (1, 5.5)]
    assert run.logger.of("top") == [(0, 3.0), (1, 7.0)]
    assert seen_everywhere(run, "loss") == (5.5, 5.5, 5.5)


def test_the_mean_of_many_tenths_is_a_tenth(tmp_path):
    def train(self, batch, index):
        for _ in range(500):
            self.log("x", 0.1, on_step=False, on_epoch=True, prog_bar=True)

    run = fit(module(train=train), tmp_path)
    assert seen_everywhere(run, "x") == (0.1, torch.tensor(0.1).item(), 0.1)


def test_a_large_sum_keeps_its_ones(tmp_path):
    def train(self, batch, index):
        options = {"on_step": False, "on_epoch": True, "reduce_fx": "sum", "prog_bar": True}
        self.log("tokens", 1.0 if index else 2.0**24, **options)

    run = trainer(tmp_path)
    run.fit(module(train=train), DataLoader(torch.zeros(11)))
    assert seen_everywhere(run, "tokens") == (16777226,) * 3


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
    with pytest.raises(KeyConflictError, match="another name") as caught:
        fit(module(**CLASHES[option]), tmp_path)
    assert caught.value.option == option


@pytest.mark.parametrize("names", [("x", "x_step"), ("x_epoch", "x")])
def test_a_name_at_both_levels_may_be_the_key_of_another(names, tmp_path):
    def train(self, batch, index):
        for number, name in enumerate(names):
            self.log(name, float(number), on_epoch=True)

    rows = fit(module(train=train), tmp_path, limit_train_batches=1).logger.rows
    assert rows == [
        (f"{name}_{level}", 0, number)
        for level in ("step", "epoch")
        for number, name in enumerate(names)
    ]


def test_log_dict_logs_nothing_if_one_key_clashes(tmp_path):
    def on_train_batch_end(self, *_):
        with pytest.raises(KeyConflictError):
            self.log_dict({"good": 1.0, "retried": 1.0, "loss": 2.0})
        self.log_dict({})
        self.log("retried", 1.0, prog_bar=True)

    run = fit(module(train=batch_mean, on_train_batch_end=on_train_batch_end), tmp_path)
    assert {key for key, *_ in run.logger.rows} == {"loss", "top", "retried"}


def test_one_metric_object_in_two_stages_is_refused_before_the_first_step(tmp_path):
    def log(self, batch, index):
        self.mean(batch)
        self.log(f"mean_{self.training}", self.mean)

    model, run = module(train=log, val=log), trainer(tmp_path)
    model.mean = torchmetrics.MeanMetric()
    with pytest.raises(KeyConflictError, match="`mean`"):
        run.fit(model, data(), data())
    assert run.global_step == 0


def test_one_metric_object_for_two_loaders_gives_a_warning(tmp_path):
    def val(self, batch, index):
        self.mean(batch)
        self.log("mean", self.mean)

    model = module(val=val)
    model.mean = torchmetrics.MeanMetric()
    with pytest.warns(HookLogWarning, match="not reset between them"):
        trainer(tmp_path).validate(model, [data(), data()], verbose=False)


GRAPHS = [{"x": torch.ones(6), "y": torch.zeros(2)}, {"x": torch.ones(54), "y": torch.ones(2)}]


def test_an_ambiguous_batch_size_is_asked_for(tmp_path):
    def validate(**options):
        def val(self, batch, index):
            self.log("top", 1.0, reduce_fx="max")
            self.log("err", batch["y"].mean(), **options)

        loader = DataLoader(GRAPHS, batch_size=None)
        return trainer(tmp_path).validate(module(val=val), loader, verbose=False)

    with pytest.raises(InvalidLogError, match=r"(?s)`err`.*\[6, 2\].*Pass batch_size="):
        validate()
    assert validate(batch_size=2) == [{"top": 1.0, "err": 0.5}]
    for bad in (-1, "two", float("nan"), torch.ones(2)):
        with pytest.raises(InvalidLogError, match="batch_size must be a number"):
            validate(batch_size=bad)


def test_text_beside_the_tensors_leaves_the_batch_size_clear(tmp_path):
    loader = DataLoader([("a", 0.0), ("b", 0.0), ("c", 3.0)], batch_size=2)
    model = module(val=lambda self, batch, _: self.log("x", batch[1].mean()))
    assert trainer(tmp_path).validate(model, loader, verbose=False) == [{"x": 1.0}]


@pytest.mark.parametrize("hook", ["train", "val"])
def test_a_batch_whose_first_axis_is_not_the_loaders_gives_a_warning(hook, tmp_path):
    time_first = DataLoader(
        torch.ones(4, 5), batch_size=2, collate_fn=lambda it: torch.stack(it, 1)
    )
    model = module(**{hook: lambda self, *_: self.log("x", 1.0, on_epoch=True)})
    with pytest.raises(HookLogWarning, match=r"weighted by 5.*batch_size=2"):
        trainer(tmp_path).fit(model, time_first, time_first)


def test_monitors_decide_on_the_reduced_values(tmp_path):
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
        module(train=train, configure_optimizers=configure_optimizers),
        tmp_path,
        callbacks=[best, stop],
        enable_checkpointing=True,
        max_epochs=4,
        limit_train_batches=2,
        accumulate_grad_batches=2,
    )
    assert (best.best_model_score, stop.stopped_epoch) == (2.0, 2)
    assert run.optimizers[0].param_groups[0]["lr"] == 0.25


def test_a_real_progress_bar_shows_the_reduced_value(tmp_path, capsys):
    bar = pl.callbacks.TQDMProgressBar()
    options = {"callbacks": [bar], "enable_progress_bar": True, "accumulate_grad_batches": 2}
    fit(
        module(train=lambda self, batch, _: self.log("x", batch.mean(), True)),
        tmp_path,
        **options,
    )
    assert "x=5.5" in capsys.readouterr().out


def test_values_that_are_read_late_as_on_a_device_reach_their_readers_and_their_steps(tmp_path):
    class OnDevice(torch.Tensor):
        """The logbook reads a subclass's values only when it has to."""

    def train(self, batch, index):
        self.log("x", batch.mean().as_subclass(OnDevice), on_epoch=True)

    def on_train_batch_start(self, batch, index):
        if index == 3:
            read.append(self.trainer.callback_metrics["x"])

    read, model = [], module(train=train, on_train_batch_start=on_train_batch_start)
    rows = fit(model, tmp_path, log_every_n_steps=2).logger.rows
    assert rows == [("x_step", 1, 2.5), ("x_step", 3, 6.5), ("x_epoch", 3, 3.5)]
    assert read == [4.5]


def test_a_repeated_call_is_still_checked(tmp_path):
    def train(self, batch, index):
        self.log("x", batch[0])
        with pytest.raises(InvalidLogError, match="shape"):
            self.log("x", batch)
        with pytest.raises(KeyConflictError, match="prog_bar"):
            self.log("x", batch[0], prog_bar=True)

    assert fit(module(train=train), tmp_path).logger.of("x") == [(0, 0), (1, 2), (2, 4), (3, 6)]


def test_a_tensor_may_change_after_it_was_logged(tmp_path):
    def train(self, batch, index):
        value = torch.tensor(1.0, dtype=torch.float64)
        self.log("x", value, on_epoch=True)
        value += 1

    run = fit(module(train=train), tmp_path)
    assert run.callback_metrics["x_epoch"].item() == 1.0
    assert run.callback_metrics["x_epoch"].dtype == torch.float64


def test_monitors_get_float64_when_the_run_is_in_double_precision(tmp_path):
    model = module(train=lambda self, batch, _: self.log("x", batch[0]))
    assert fit(model, tmp_path, precision=64).callback_metrics["x"].dtype == torch.float64


def test_lightnings_warning_of_a_missing_logger_still_comes(tmp_path):
    model = module(train=lambda self, batch, _: self.log("x", batch.mean(), logger=True))
    with pytest.warns(UserWarning, match=r"self.log\('x', ..., logger=True\).* no logger"):
        run = fit(model, tmp_path, logger=False)
    assert run.callback_metrics == {"x": 6.5}


def test_a_key_of_a_callback_and_of_the_module_in_one_last_hook_has_one_mean(tmp_path):
    class First(pl.Callback):
        def on_train_epoch_end(self, *_):
            self.log("x", 1.0)

    model = module(on_train_epoch_end=lambda self: self.log("x", 3.0))
    assert fit(model, tmp_path, callbacks=[First()]).logger.rows == [("x", 3, 2.0)]


def test_an_epoch_that_a_hook_ends_early_has_its_mean_and_no_stray_step(tmp_path):
    def on_train_batch_start(self, batch, index):
        self.log("x", batch.mean(), on_epoch=True)
        return -1 if index == 2 else None

    rows = fit(module(on_train_batch_start=on_train_batch_start), tmp_path, max_epochs=2).logger
    assert rows.of("x_step") == [(0, 0.5), (1, 2.5), (2, 0.5), (3, 2.5)]
    assert rows.of("x_epoch") == [(1, 2.5), (3, 2.5)]


@pytest.mark.skipif(BEFORE_2, reason="barebones came with Lightning 2.0")
def test_a_barebones_trainer_still_logs_nothing(tmp_path):
    run = pl.Trainer(barebones=True, max_epochs=1, accelerator="cpu", default_root_dir=tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run.fit(module(train=batch_mean), data())
    assert run.callback_metrics == {}
