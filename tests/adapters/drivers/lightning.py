"""Fit, test, predict and a failing run under Lightning's Trainer."""

import contextlib
import inspect
from collections import Counter

import torch

from hooklog import Registry
from hooklog.adapters.lightning import _private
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
