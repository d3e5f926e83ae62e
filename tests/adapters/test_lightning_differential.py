"""Random modules and callbacks, run with the mixin and under plain Lightning."""

import random

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from hooklog.adapters.lightning import HookLogMixin
from tests.adapters.lightning_kit import Plain, pl, trainer

BATCH_HOOKS = ["on_{}_batch_start", "{}_step", "on_{}_batch_end"]
EPOCH_HOOKS = ["on_{}_start", "on_{}_epoch_start", "on_{}_epoch_end"]


def loader(size, batch_size):
    return DataLoader(torch.linspace(-1, 2, size), batch_size=batch_size)


def snapshot(metrics):
    return {key: float(value) for key, value in metrics.items()}


class Witness(pl.Callback):
    """Notes all that it can see in some hooks."""

    def __init__(self, hooks):
        self.seen = []
        for hook in hooks:
            setattr(
                self, hook, lambda run, module, *_, hook=hook, **__: self.note(hook, run, module)
            )

    def note(self, hook, run, module):
        place = hook, run.global_step, run.should_stop, len(run.callbacks), module.w.item()
        self.seen.append((place, snapshot(run.callback_metrics)))
        self.seen.append((place, snapshot(run.progress_bar_metrics)))
        self.seen.append((place, snapshot(run.logged_metrics)))
        self.seen.append(
            (place, dict(enumerate(it.param_groups[0]["lr"] for it in run.optimizers)))
        )


def hook_names(patterns):
    names = [
        pattern.format(stage) for pattern in patterns for stage in ("train", "validation", "test")
    ]
    return [name.replace("train_step", "training_step") for name in names]


def random_calls(rng):
    """Legal calls for which Lightning is right: each key has one hook, and is in every batch."""
    calls = {}
    for number in range(rng.randint(6, 14)):
        hook = rng.choice(hook_names(BATCH_HOOKS * 2 + EPOCH_HOOKS))
        options = {
            "prog_bar": rng.random() < 0.5,
            "logger": rng.choice([None, True, False]),
            "reduce_fx": rng.choice(["mean", "mean", "sum", torch.max, "min"]),
            "sync_dist": rng.random() < 0.3,
        }
        kind = rng.choice(["tensor", "float", "dict"])
        if hook in hook_names(BATCH_HOOKS):
            options["on_step"], options["on_epoch"] = rng.choice(
                [(None, None), (True, True), (True, False), (False, True)]
            )
            options["batch_size"] = rng.choice([None, None, 5])
            kind = rng.choice([kind, kind, "metric", "collection"])
        calls.setdefault(hook, []).append((f"key{number}", kind, options))
    return calls


class Scripted(Plain):
    def __init__(self, calls):
        super().__init__()
        self.calls, self.count = calls, 0
        self.metrics = torch.nn.ModuleDict()
        for name, kind, _ in (call for some in calls.values() for call in some):
            for index in range(3):
                both = {"low": torchmetrics.MinMetric(), "mean": torchmetrics.MeanMetric()}
                if kind == "collection":
                    metric = torchmetrics.MetricCollection(both, prefix=name, compute_groups=False)
                    self.metrics[f"{name}_{index}"] = metric
                elif kind == "metric":
                    self.metrics[f"{name}_{index}"] = both["mean"]

    def play(self, hook, index=0):
        for name, kind, options in self.calls.get(hook, ()):
            self.count += 1
            value = torch.tensor(float(self.count**2 % 23 + 1))
            if kind in ("metric", "collection"):
                metric = self.metrics[f"{name}_{index}"]
                metric(value)
                self.log_dict(metric if kind == "collection" else {name: metric}, **options)
            elif kind == "dict":
                self.log_dict({name: value, f"{name}/half": value / 2}, **options)
            else:
                self.log(name, value if kind == "tensor" else value.item(), **options)

    def training_step(self, batch, batch_idx):
        self.play("training_step")
        return self(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.play("validation_step", dataloader_idx)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.play("test_step", dataloader_idx)


def _playing(hook):
    def on_batch_start(self, batch, batch_idx, dataloader_idx=0):
        self.play(hook, dataloader_idx)

    def on_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.play(hook, dataloader_idx)

    if "_batch_" not in hook:
        return lambda self: self.play(hook)
    if "train" in hook:
        return lambda self, *_: self.play(hook)
    return on_batch_start if hook.endswith("start") else on_batch_end


for _hook in hook_names(BATCH_HOOKS[::2] + EPOCH_HOOKS):
    setattr(Scripted, _hook, _playing(_hook))


def with_mixin(base):
    return type(base.__name__, (HookLogMixin, base), {})


def assert_close(got, wanted):
    assert len(got) == len(wanted)
    for (place, values), (wanted_place, wanted_values) in zip(got, wanted, strict=True):
        assert (place, values) == (wanted_place, pytest.approx(wanted_values, rel=1e-5))


def by_row(rows):
    found = {}
    for key, step, value in rows:
        found.setdefault(key, []).append(((key, step), {"value": value}))
    return [row for key in sorted(found) for row in found[key]]


@pytest.mark.parametrize("seed", (1, 3, 4, 5, 6, 9))
def test_where_lightning_is_right_the_mixin_gives_its_names_steps_and_values(seed, tmp_path):
    def outcome(model_class):
        rng = random.Random(seed)
        model = model_class(random_calls(rng))
        ends = ["on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_test_end"]
        witness = Witness([*ends, "on_train_epoch_end", "on_validation_epoch_end", "on_train_end"])
        run = trainer(
            tmp_path,
            max_epochs=2,
            callbacks=[witness],
            log_every_n_steps=rng.choice([1, 1, 3]),
            val_check_interval=rng.choice([1.0, 1.0, 2]),
            num_sanity_val_steps=rng.choice([0, 2]),
        )
        loaders = [loader(5, 2), loader(4, 3), loader(2, 2)][: rng.randint(1, 3)]
        run.fit(model, loader(11, 3), loaders)
        results = run.test(model, loaders, verbose=False)
        return by_row(run.logger.rows), witness.seen, list(enumerate(results))

    wanted = outcome(Scripted)
    assert wanted[0]
    for got, expected in zip(outcome(with_mixin(Scripted)), wanted, strict=True):
        assert_close(got, expected)


class Learner(Plain):
    """Logs what the monitors decide on. With `diagnostics`, it logs more in each kind of hook."""

    def __init__(self, logs, diagnostics=False):
        super().__init__()
        self.logs, self.diagnostics = logs, diagnostics

    def training_step(self, batch, batch_idx):
        self.note("noise", batch.sum(), on_step=False, on_epoch=True)
        return self(batch + torch.rand(()))

    def validation_step(self, batch, batch_idx):
        self.note("val_noise", batch.sum())
        if self.logs:
            self.log("score", (self.w * 8).round().sub(5).abs())

    def on_validation_epoch_end(self):
        self.note("late_noise", 1.0)

    def note(self, name, value, **options):
        if self.diagnostics:
            self.log(name, value, **options)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        steps = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        schedule = {"scheduler": plateau, "monitor": "score"} if self.logs else steps
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Meddler(pl.Callback):
    def on_train_batch_end(self, run, module, *_):
        module.w.data += torch.rand(()) / 100
        run.should_stop |= run.global_step == 11


class Nester(pl.Callback):
    def on_validation_epoch_end(self, run, module):
        if not run.sanity_checking:
            self.inner = trainer(run.default_root_dir)
            self.inner.test(Plain(), loader(2, 2), verbose=False)


def random_callbacks(rng, folder, logs):
    stock = pl.callbacks
    hooks = [name for name in vars(pl.Callback) if name.startswith(("on_train", "on_validation"))]
    monitor = {"monitor": "score"} if logs else {}
    choices = [
        stock.ModelCheckpoint(folder / "best", **monitor),
        stock.ModelCheckpoint(folder / "steps", every_n_train_steps=3),
        stock.LearningRateMonitor(),
        stock.GradientAccumulationScheduler({1: 2}),
        stock.Timer(),
        Meddler(),
        Nester(),
        Witness(rng.sample(hooks, 5)),
        *([stock.EarlyStopping("score", patience=1)] if logs else []),
    ]
    return [*rng.sample(choices, rng.randint(2, len(choices))), Witness(["on_train_epoch_end"])]


def training(model, seed, folder):
    """The weights, the decisions, the random stream, and what the callbacks and loggers saw."""
    torch.manual_seed(seed)
    callbacks = random_callbacks(random.Random(seed), folder, model.logs)
    run = trainer(folder, max_epochs=4, callbacks=callbacks, enable_checkpointing=True)
    run.fit(model, loader(8, 2), loader(4, 2))
    seen = [
        (place, {key: value for key, value in values.items() if "noise" not in str(key)})
        for witness in callbacks
        for place, values in getattr(witness, "seen", ())
    ]
    return {
        "weight": model.w.item(),
        "steps": run.global_step,
        "random": torch.rand(()).item(),
        "callbacks": [type(it) for it in run.callbacks],
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt")),
        "rows": [row for row in run.logger.rows if "noise" not in row[0]],
        "seen": seen,
    }


@pytest.mark.parametrize("seed", range(2))
def test_the_mixin_changes_nothing_in_a_run_that_logs_nothing(seed, tmp_path):
    wanted = training(Learner(logs=False), seed, tmp_path / "plain")
    assert training(with_mixin(Learner)(logs=False), seed, tmp_path / "ours") == wanted


@pytest.mark.parametrize("seed", range(4, 6))
def test_logging_diagnostics_changes_no_decision(seed, tmp_path):
    wanted = training(Learner(logs=True), seed, tmp_path / "plain")
    model = with_mixin(Learner)(logs=True, diagnostics=True)
    assert training(model, seed, tmp_path / "ours") == wanted
