"""What the checker cannot judge is counted, with a reason."""

import pytest

from tests.check.harness import FAULT, HEAD, found, result, skipped

NET = HEAD + "class Net(L.LightningModule):\n    def training_step(self, batch):\n        "


@pytest.mark.parametrize(
    ("code", "what", "words"),
    [
        (NET + "self.log('x', 1, on_step=self.flag)", "call", "`on_step` is not known"),
        (NET + "pass\n    def unused(self): self.log('x', 1)", "call", "no hook seems"),
        (NET + "pass\ndef write(it): it.module.log_dict(it.values)", "call", "no hook seems"),
        (NET + "self.log('x', " + "1 + " * 2000 + "1)", "class", "nests too deeply"),
        (FAULT + "L.Fabric().setup(Net())", "class", "Fabric"),
        (FAULT.replace("lightning", "library"), "class", "base class is not in the project"),
        ("import keras\nclass A(keras.callbacks.Callback): ...", "class", "Keras"),
        ("import keras\nkeras.callbacks.EarlyStopping('x')", "monitor", "Keras"),
        (
            "import transformers\ntransformers.TrainingArguments(metric_for_best_model='f1')",
            "monitor",
            "Transformers",
        ),
        ("import keras\nkeras.callbacks.EarlyStopping()", "monitor", "Keras"),
        ("import keras\nkeras.callbacks.ModelCheckpoint(save_best_only=True)", "monitor", "Keras"),
        ("import trl\ntrl.SFTConfig(load_best_model_at_end=True)", "monitor", "Transformers"),
        ("import ignite\nignite.handlers.Checkpoint(score_name='f1')", "monitor", "Ignite"),
        (HEAD + "class Stop(L.callbacks.EarlyStopping): ...\nStop(monitor=x)", "monitor", "own"),
        (HEAD + "def plan(it): return {'scheduler': it, 'monitor': it.key}", "monitor", "run time"),
        (HEAD + "def write(module, key): module.log(key, 1)", "call", "no hook seems"),
        (HEAD + "L.pytorch.callbacks.ModelCheckpoint(**config)", "monitor", "run time"),
        (HEAD + "L.pytorch.callbacks.EarlyStopping('x')", "monitor", "outside the project"),
        (HEAD + "L.callbacks.EarlyStopping('x', strict=False)", "monitor", "outside the project"),
        ("from lightning.callbacks import EarlyStopping as Stop\nStop(key)", "monitor", "run time"),
        (HEAD + "functools.partial(L.callbacks.EarlyStopping, patience=3)", "monitor", "run time"),
        (HEAD + "import library\nlibrary.Best(monitor=config.key)", "monitor", "run time"),
        (HEAD + "def stop(kind, key): return kind(monitor=key)", "monitor", "run time"),
        (HEAD + "scheduler['monitor'] = config.key", "monitor", "run time"),
        ("import transformers\ntransformers.EarlyStoppingCallback(3)", "monitor", "Transformers"),
        (
            NET + "self.automatic_optimization = flag; return {'scheduler': it, 'monitor': 'x'}",
            "monitor",
            "step its schedulers",
        ),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_each_skip_has_its_reason(code, what, words, tmp_path):
    first = skipped(tmp_path, {"net.py": code})[0]
    assert (first[0], words in first[2]) == (what, True)
    assert found(tmp_path, {}) == []


@pytest.mark.parametrize(
    "line",
    [
        "self.log('x', 1, on_step=self.flag, on_epoch=True)",
        "np.log(batch), batch.log(), math.log(8, 2), logger.log(10, 'text')",
        "wandb.log({'x': 1}, 2), self.logger.experiment.log('x', 1)",
        "L.pytorch.callbacks.ModelCheckpoint(save_last=True)",
    ],
)
def test_what_cannot_be_faulty_is_not_skipped(line, tmp_path):
    assert skipped(tmp_path, {"net.py": "import math, wandb\n" + NET + line}) == []


def test_the_monitors_of_a_release_before_the_oldest_preset_are_skipped(tmp_path):
    code = NET + "self.log('x', 1)\nL.callbacks.EarlyStopping('y')"
    assert found(tmp_path, {"net.py": code, "requirements.txt": "lightning==1.2"}) == []
    assert [(what, "before" in why) for what, _, why in skipped(tmp_path, {})] == [("monitor", 1)]


def test_a_subclass_of_a_monitor_is_skipped_in_a_file_with_no_other_sign_of_one(tmp_path):
    own = HEAD + "class Stop(L.callbacks.EarlyStopping): ..."
    files = {"setup.cfg": "", "own.py": own, "train.py": "import own\n\n\nown.Stop()"}
    assert [(what, line) for what, line, _ in skipped(tmp_path, files)] == [("monitor", 4)]


def test_a_setting_that_is_named_like_a_monitor_means_nothing_without_lightning(tmp_path):
    code = "import screen\nscreen.grab(monitor=number), screen.grab(monitor='left')"
    assert skipped(tmp_path, {"grab.py": code, "grab.yaml": "monitor: ${name}"}) == []


def test_a_monitor_of_transformers_in_yaml_is_skipped(tmp_path):
    files = {"train.py": "import transformers", "run.yaml": "metric_for_best_model: f1"}
    assert [what for what, _, _ in skipped(tmp_path, files | {"setup.cfg": ""})] == ["monitor"]


def test_a_call_counts_once_however_many_hooks_and_classes_reach_it(tmp_path):
    code = NET + "self.log_dict({'a': 1, 'b': 2})\n    validation_step = training_step\n"
    judged = result(
        tmp_path, {"net.py": code, "sub.py": "import net\nclass A(net.Net): ..."}
    ).judged
    assert sorted(what for what, _ in judged) == ["call", "class", "class"]
