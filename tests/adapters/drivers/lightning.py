"""Fit, test, predict and a failing run under Lightning's Trainer."""

import contextlib
import inspect
from collections import Counter

import torch

from hooklog import Registry
from hooklog.adapters.lightning import HookLogMixin, _private
from tests.adapters import lightning_kit as kit
from tests.adapters.lightning_kit import PRESET, pl

UNREACHABLE = dict.fromkeys(["state_dict", "load_state_dict"], "it runs as the hook that calls it")
BATCHES = 4


def framework_hooks():
    hooks = pl.core.hooks
    classes = (pl.Callback, hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks)
    methods = {name for cls in classes for name, it in vars(cls).items() if callable(it)}
    if PRESET == "lightning-1.9":  # whose preset is Lightning's table alone; both are refused
        methods -= {"predict_dataloader", "on_predict_model_eval"}
    return {*_private.native_table(pl), *(name for name in methods if name[0] != "_")}


class Net(kit.Base):
    def train_dataloader(self):
        return kit.data()

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def run(probe, folder):
    batches = Counter()

    def visit(hook, module, log):
        trainer = module.trainer
        if trainer.sanity_checking and probe.registry[hook].allowed_on_step:
            return  # the documented limit: Lightning delivers nothing of its sanity check
        stage = trainer.state.stage
        batches[stage] += hook.endswith("_batch_start")
        step = batches[stage] - 1
        last = (trainer.current_epoch + 1) * BATCHES - 1
        axis = trainer.global_step if trainer.testing else last
        # Lightning runs clip_gradients as its caller, so its rule applies where the user says so.
        with module.hook(hook) if hook == "clip_gradients" else contextlib.nullcontext():
            probe(hook, log, step=(step, step), epoch=(trainer.current_epoch, axis))

    def method(hook):
        def probed(self, *args, **kwargs):
            visit(hook, self, self.log)
            return getattr(Net, hook)(self, *args, **kwargs)

        probed.__signature__ = inspect.signature(getattr(Net, hook))  # Lightning reads it
        return probed

    def handler(hook):
        return lambda self, trainer, module, *args, **kwargs: visit(hook, module, self.log)

    def net(hooks):
        return type("Probed", (Net,), {hook: method(hook) for hook in hooks})()

    hooks = set(Registry.preset(PRESET)) - set(UNREACHABLE)
    own = {hook for hook in hooks if hasattr(Net, hook)}
    callback = type("Probing", (pl.Callback,), {hook: handler(hook) for hook in hooks - own})()

    # Lightning refuses a module that has both configure_model and configure_sharded_model.
    module = net(own - {"configure_sharded_model"})
    trainer = kit.trainer(folder, max_epochs=2, callbacks=[callback])
    trainer.fit(module)
    trainer.save_checkpoint(folder / "last.ckpt")
    trainer.test(module, ckpt_path=folder / "last.ckpt", verbose=False)
    trainer.predict(module)
    with contextlib.suppress(TypeError):
        trainer.predict(net({"configure_sharded_model"}), torch.utils.data.DataLoader(["text"]))
    return trainer.logger.rows


def train(trial):
    saved = []

    class Trained(kit.Plain):
        def training_step(self, batch, batch_idx):
            if trial.uses_hooklog:
                trial.log(self.log, batch)
            return self(batch / 64)

        def on_train_batch_end(self, *_):
            if not kit.BEFORE_2_5:
                self.save()

        # Earlier versions would train on the batch of that checkpoint again.
        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.save()
            return batch

        def on_train_epoch_end(self):
            self.save()

        def save(self):
            if self.global_step == trial.save_at and not saved:
                saved.append(self.trainer.save_checkpoint(path))

    def witness(name):
        def noting(hook):
            return lambda *_, **__: trial.saw(f"{name} {hook}")

        hooks = [hook for hook in vars(pl.Callback) if hook.startswith("on_")]
        return type(name, (pl.Callback,), {hook: noting(hook) for hook in hooks})()

    bases = (HookLogMixin, Trained) if trial.uses_hooklog else (Trained,)
    model, path = type("Net", bases, {"hooklog_sinks": [trial.sink]})(), trial.folder / "last.ckpt"
    options, samples = {}, torch.tensor(trial.samples)
    if torch.distributed.is_initialized():
        options = {"strategy": "ddp", "devices": 2, kit.OWN_SAMPLER: False}
        samples = samples[torch.distributed.get_rank() :: 2]
    callbacks = [witness("First"), witness("Second")]
    trainer = kit.trainer(trial.folder, max_epochs=trial.epochs, callbacks=callbacks, **options)
    loader = GoingOn(samples.split(trial.batch_size), trainer)
    trainer.fit(model, loader, ckpt_path=path if trial.resumes else None)
    return [model.w.item()]


class GoingOn(torch.utils.data.DataLoader):
    """Gives the batch that Lightning counts as the next, where a resumed loader would restart."""

    def __init__(self, batches, trainer):
        super().__init__(batches, batch_size=None)
        self.progress = trainer.fit_loop.epoch_loop.batch_progress

    def __iter__(self):
        while self.progress.current.ready < len(self.dataset):
            yield self.dataset[self.progress.current.ready]
