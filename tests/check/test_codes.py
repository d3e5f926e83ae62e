"""The codes at which Lightning does not raise, and the comments that silence a line."""

import pytest

from tests.check.harness import FAULT, HEAD, assert_as_marked, found, reports, skipped


def module_with(name):
    return {"net.py": f"{HEAD}class Net(L.LightningModule):\n    def {name}(self): ..."}


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_val_epoch_end", "on_validation_epoch_end"),
        ("on_training_epoch_end", "on_train_epoch_end"),
        ("on_train_begin", "on_train_start"),
        ("val_step", "validation_step"),
        ("validaton_step", "validation_step"),
        ("on_trian_epoch_end", "on_train_epoch_end"),
        ("configure_optimizer", "configure_optimizers"),
        ("on_epoch_end", "on_train_epoch_end"),
        ("test_step_end", "on_test_batch_end"),
    ],
)
def test_a_dead_hook_names_the_one_that_was_meant(name, meant, tmp_path):
    (report,) = reports(tmp_path, module_with(name))
    assert (report.code, report.place.line, report.hook) == ("HL004", 3, name)
    assert f"`{meant}`" in report.fix


@pytest.mark.parametrize(
    "name",
    [
        *("forward", "predict_dataloader", "on_predict_model_eval", "on_predict_model_train"),
        *("_val_step", "training_steps", "shared_step", "on_rollout_end", "save_checkpoint"),
        *("load_state_dict", "train", "configure_loss", "test_loader", "on_train_epoch_end_"),
    ],
)
@pytest.mark.parametrize("preset", ["lightning-1.9", "lightning"])
def test_other_methods_are_no_dead_hooks(name, preset, tmp_path):
    assert found(tmp_path, module_with(name), preset=preset) == []


def test_a_method_that_the_project_calls_is_alive(tmp_path):
    files = {
        "net.py": HEAD
        + """class Net(L.LightningModule):
    def validation_step(self): self.val_step()
    def val_step(self): ...
    def on_epoch_end(self): ...
    def on_epoch_start(self): super().on_epoch_start()  # HL004
    def on_train_epoch_end(self): self.training_epoch_end()
    def training_epoch_end(self): ...  # HL004
    if L.__version__ < "2":
        def training_step_end(self): ...
""",
        "loop.py": "model.on_epoch_end()",
    }
    assert_as_marked(tmp_path, files)


def test_a_base_from_elsewhere_may_call_any_method(tmp_path):
    code = """
    import keras
    class Both(L.Callback, keras.callbacks.Callback):
        def on_epoch_end(self): ...
    """
    assert_as_marked(tmp_path, code)


def test_a_data_module_cannot_log(tmp_path):
    code = """
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.log("size", 1)  # HL001
    class Chatty(L.LightningDataModule):
        def log(self, text): ...
        def setup(self, stage):
            self.log("ready")
    """
    assert_as_marked(tmp_path, code)


def test_an_epochs_decision_on_a_step_key_is_reported(tmp_path):
    code = """
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    class Net(L.LightningModule):
        def training_step(self, batch, batch_idx):
            self.log("last", batch[self.current_epoch])
            self.log("both", 1, on_epoch=True)
            self.log("latest", float(self.global_step))
    ModelCheckpoint(monitor="last")  # HL007
    EarlyStopping("both_step")  # HL007
    ModelCheckpoint(monitor="last", every_n_train_steps=10)
    ModelCheckpoint(monitor="last", save_top_k=-1)
    EarlyStopping("last", patience=10**9, check_finite=True)
    ModelCheckpoint(monitor="both")
    ModelCheckpoint(monitor="latest")
    ModelCheckpoint(monitor="step")
    ModelCheckpoint(monitor="both/dataloader_idx_1")
    """
    assert_as_marked(tmp_path, code)


def test_a_sync_that_only_one_rank_reaches_is_reported(tmp_path):
    code = """
    import torch.distributed as dist
    from lightning.pytorch.utilities import rank_zero_only
    class Net(L.LightningModule):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero and self.ready:
                self.log("a", 1, sync_dist=True)  # HL008
                self.log("b", 1, sync_dist=True, rank_zero_only=True)
                self.log("c", 1)
            if self.global_rank == 0 or self.everywhere:
                self.log("d", 1, sync_dist=True)
            if self.global_rank == 0:
                self.log("e", 1, sync_dist=True)
            else:
                self.log("e", 0, sync_dist=True)
            self.write()
            self.log("f", 1, sync_dist=True)
            if dist.get_rank() != 0:
                return
            self.log("g", 1, sync_dist=True)  # HL008
        @rank_zero_only
        def write(self):
            self.log_dict(self.values, sync_dist=True)  # HL008
    """
    assert_as_marked(tmp_path, code)


def test_under_the_mixin_a_sync_is_the_default_and_waits_for_no_rank(tmp_path):
    code = """
    from hooklog.adapters.lightning import HookLogMixin
    class Net(HookLogMixin, L.LightningModule):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("a", 1, sync_dist=True)
        def validation_step(self, batch):
            self.log("b", 1, sync_dist=True)
            self.log("b", 1)
            self.log("c", 1, sync_dist=False)
            self.log("c", 1)  # HL005
    class Plain(L.LightningModule):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("a", 1, sync_dist=True)
    class Mixed(HookLogMixin, Plain): ...
    class Chatty(L.LightningModule):
        def log(self, *args, **options): super().log(*args, **options)
    class PassedOn(HookLogMixin, Chatty):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("a", 1, sync_dist=True)  # HL008
    """
    assert_as_marked(tmp_path, code)


def test_a_comment_that_may_be_for_preflight_is_not_called_unused(tmp_path):
    code = """
    class Net(L.LightningModule):
        def validation_step(self, batch):
            if batch: self.log("a", 1)  # hooklog: ignore[HL006]
    L.callbacks.EarlyStopping("a")  # hooklog: ignore[HL006]  # HL011
    """
    assert_as_marked(tmp_path, code)


def test_a_comment_silences_its_code_on_any_step_of_the_path(tmp_path):
    code = """
    class Net(L.LightningModule):
        def on_train_end(self):
            self.log("a", 1)  # hooklog: ignore[HL001]
            self.log(
                "b", 1,
            )  # noqa  # hooklog: ignore[HL012, HL001] as it is caught further up
            self.log("c", 1)  # hooklog: ignore[HL002]  # HL001  # HL011
            self.log("# hooklog: ignore[HL001]", 1)  # HL001
            self.write()  # hooklog: ignore
        def write(self):
            self.log("d", 1)
        def on_epoch_end(self):  # hooklog: ignore[HL004]
            pass
    """
    assert_as_marked(tmp_path, code)


def test_a_key_named_after_a_dead_hook_does_not_revive_it(tmp_path):
    code = """
    class Net(L.LightningModule):
        def on_batch_end(self):  # HL004
            self.log("on_batch_end", 1)
    """
    assert_as_marked(tmp_path, code)


def test_a_module_that_fabric_runs_may_log_anywhere(tmp_path):
    assert found(tmp_path, {"net.py": FAULT + "L.Fabric().setup(Net())"}) == []


OLD_STEP = """class Net(L.LightningModule):
    def training_step(self, batch, i, optimizer_idx, **more): ..."""


def test_a_signature_of_lightning_1_is_reported_only_for_lightning_2(tmp_path):
    (report,) = reports(tmp_path, {"net.py": HEAD + OLD_STEP}, ignore=[])
    assert (report.code, report.fix) == (
        "HL009",
        "Write `def training_step(self, batch, batch_idx)`.",
    )
    assert "`training_step(batch, i, optimizer_idx, **more)`" in report.message
    assert found(tmp_path, {"requirements.txt": "pytorch-lightning==1.9.5"}, ignore=[]) == []


def test_a_hook_that_the_project_calls_itself_may_have_any_signature(tmp_path):
    files = {"net.py": HEAD + OLD_STEP, "loop.py": "net.training_step(batch, 0, 1)"}
    assert found(tmp_path, files, ignore=[]) == []
    ((what, _, reason),) = skipped(tmp_path, files, ignore=[])
    assert (what, "cannot call `training_step`" in reason) == ("class", True)


def test_lightning_1_takes_a_dict_and_further_options(tmp_path):
    code = """
    class Net(L.LightningModule):
        def training_step(self, batch):
            self.log("parts", {"a": 1}, sync_dist_op="mean")
            self.log("done")  # HL010
    """
    assert_as_marked(tmp_path, code, preset="lightning-1.5")


def test_a_base_from_elsewhere_may_have_its_own_log(tmp_path):
    code = """
    import library
    class Net(library.Chatty, L.LightningModule):
        def training_step(self, batch):
            self.log("done")
    """
    assert_as_marked(tmp_path, code)


@pytest.mark.parametrize(
    "comment",
    [
        "ignore HL002",
        "ignore[HL002",
        "ignore[]",
        "ignore(HL002)",
        "ignore=HL001",
        "ignroe[HL001]",
        "disable",
        "ignore[HL01]",
        "ignore[E501]",
    ],
)
def test_a_malformed_or_unknown_ignore_is_reported_and_silences_nothing(comment, tmp_path):
    code = FAULT.rstrip() + f"  # hooklog: {comment}"
    assert [code for _, _, code in found(tmp_path, {"net.py": code})] == ["HL001", "HL011"]


def test_an_ignore_that_silences_nothing_is_reported(tmp_path):
    code = """
    class Net(L.LightningModule):
        def training_step(self, batch):
            self.log("a", 1)  # hooklog: ignore  # HL011
            self.log("b", 1)  # hooklog: we log here
        def on_train_end(self):
            self.log("c", 1)  # hooklog: ignore[HL001, HL002]  # HL011
            self.log("d", 1)  # hooklog: ignore[HL001]
    """
    assert_as_marked(tmp_path, code)
    assert_as_marked(tmp_path, code, select=["HL011"])


def test_an_ignore_is_not_called_unused_where_something_was_skipped(tmp_path):
    code = """
    class Net(L.LightningModule):
        def on_train_epoch_end(self):
            self.log("a", 1, on_step=self.flag)  # hooklog: ignore[HL002]
    """
    assert_as_marked(tmp_path, code)


def test_a_comment_that_names_a_dead_hook_does_not_revive_it(tmp_path):
    code = """
    class Net(L.LightningModule):
        '''Some call self.on_epoch_end() by hand.'''
        def on_epoch_end(self):  # HL004
            pass  # model.on_epoch_end()
    """
    assert_as_marked(tmp_path, code)


def test_a_dead_hook_is_not_kept_alive_by_its_name_in_an_unrelated_class(tmp_path):
    net = """import lightning as L
class Net(L.LightningModule):
    def on_epoch_end(self): pass  # HL004
    def val_step(self, batch): pass  # HL004
    def train_step(self, batch): pass
"""
    loader = """class Loader:
    def __init__(self, stage):
        self.on_epoch_end()
        val_step = getattr(self, f"{stage}_step")
"""
    child = """from net import Net
class Child(Net):
    def forward(self, batch): self.train_step(batch)
"""
    assert_as_marked(tmp_path, {"net.py": net, "loader.py": loader, "child.py": child})
