"""HL006 in a small project: a model, some helpers, and a script with a misspelt monitor."""

import pytest

from tests.check.harness import HEAD, assert_as_marked, found, reports, skipped

MODEL = f"""{HEAD}import library, timm, wandb
class Net(L.LightningModule):
    def training_step(self, batch): ...
    def validation_step(self, batch):
        self.log("val_loss", 1)
"""
HELPERS = """\
import library
from net import Net
MODELS = {"net": Net}
def build(config):
    return Net(config) if config.new else Net.load_from_checkpoint(config.path)
def borrow(config):
    return library.Net()
"""
SCRIPT = """\
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from sklearn.preprocessing import StandardScaler
import helpers, lightning as L, library, net, torch
def main(config):
    key = "val/loss"
    best = ModelCheckpoint(monitor=key)
    {}
"""
FIT = "L.Trainer(callbacks=[best]).fit({})"
PLAIN = FIT.format("net.Net()")


def said(folder, lines, more=""):
    files = {"net.py": MODEL + more, "helpers.py": HELPERS, "train.py": SCRIPT.format(lines)}
    found = reports(folder, files, "train.py")
    return [(it.code, it.place.line, "`val_loss`" in it.message) for it in found]


@pytest.mark.parametrize(
    "lines",
    [
        PLAIN,
        FIT.format("helpers.build(config)"),
        FIT.format("helpers.MODELS[config.name](config)"),
        FIT.format("torch.compile(net.Net().to('cuda'))"),
        FIT.format("net.Net(), **config"),
        "self.model = net.Net(); " + FIT.format("model=self.model"),
        FIT.format("config") + "\nmain(net.Net())",
        "scaler = StandardScaler(); scaler.fit(config.data); " + PLAIN,
        "L.Trainer(callbacks=[best, *config]).fit(net.Net())",
        "L.Trainer(callbacks=[best] if config else None).fit(net.Net())",
        "used = [best]; used += [LearningRateMonitor()]; L.Trainer(callbacks=used).fit(net.Net())",
    ],
)
def test_the_model_and_the_callbacks_are_followed_to_where_they_are_made(lines, tmp_path):
    assert said(tmp_path, lines) == [("HL006", 6, True)]


@pytest.mark.parametrize(
    "lines",
    [
        FIT.format("library.instantiate(config) or net.Net()"),
        FIT.format("helpers.borrow(config) or net.Net()"),
        "net.Net(); " + FIT.format("config"),
        "net.Net(); " + FIT.format("**config"),
        "best.monitor = 'val_loss'; " + PLAIN,
        "L.Trainer(callbacks=[best, library.Evaluator()]).fit(net.Net())",
        "L.Trainer(**{'callbacks': [best, library.Evaluator()]}).fit(net.Net())",
        "used = [best]; used.append(library.Evaluator()); L.Trainer(callbacks=used).fit(net.Net())",
        "run = L.Trainer(callbacks=[best]); run.callbacks += [library.Eval()]; run.fit(net.Net())",
        "library.Trainer(callbacks=[best]).fit(net.Net())",
        "library.run(net.Net(), [ModelCheckpoint(monitor=key), library.Evaluator()])",
    ],
)
def test_a_model_or_a_callback_that_cannot_be_read_may_log_the_key(lines, tmp_path):
    assert said(tmp_path, lines) == []


@pytest.mark.parametrize(
    ("more", "speaks"),
    [
        ("        self.log_dict(self.metrics(batch))", False),
        ("        self.log(f'val/{batch.name}', 1)", False),
        ("    def called_from_outside(self): self.log('val/loss', 1)", False),
        ("    def configure_callbacks(self): return [library.Evaluator()]", False),
        ("    def on_train_end(self): library.score(self, 'val')", False),
        ("    def on_train_end(self): library.Scores(self).run()", False),
        ("    def prepare(self): library.score(nets=[self])", False),
        ("    def prepare(self): library.score(self.trainer.lightning_module)", False),
        ("    def prepare(self): library.parts.net = self", False),
        ("    def prepare(self): self.is_wide = hasattr(self, 'width')", True),
        ("    @library.validated()\n    def __init__(self): ...", True),
        ("        self.log(f'test/{batch.name}', 1)", True),
        ("        wandb.log({'image': batch}, step=1); self.logger.watch(self)", True),
        ("    def configure_optimizers(self): return timm.optim.create_optimizer_v2(self)", True),
    ],
)
def test_a_monitor_is_judged_only_where_all_keys_are_in_view(more, speaks, tmp_path):
    assert said(tmp_path, PLAIN, more) == [("HL006", 6, True)] * speaks


def test_a_base_that_leaves_a_method_to_the_fitted_class_hides_nothing(tmp_path):
    code = """
    class Base(L.LightningModule):
        def loss(self): raise NotImplementedError
        def training_step(self, batch): self.log("loss", self.loss(), on_epoch=True)
    class Net(Base):
        def loss(self): return 1
    L.Trainer(callbacks=[L.pytorch.callbacks.EarlyStopping("los")]).fit(Net())  # HL006
    """
    assert_as_marked(tmp_path, code)


def test_a_monitor_from_another_file_is_held_against_all_models(tmp_path):
    monitors = """
    from lightning.pytorch.callbacks import EarlyStopping
    def always():
        return [EarlyStopping("val/loss")]  # HL006
    def for_task(task):
        return [EarlyStopping("val_iou")] if task == "masks" else []  # HL006
    """
    script = f"""{HEAD}import monitors, net
L.Trainer(callbacks=monitors.always() + monitors.for_task("boxes")).fit(net.Net())
"""
    assert_as_marked(tmp_path, {"net.py": MODEL, "monitors.py": monitors, "train.py": script})


def project(script, more="", **others):
    head = f"{HEAD}from lightning.pytorch.callbacks import EarlyStopping\nimport library, net\n"
    return {"setup.cfg": "", "net.py": MODEL + more, "train.py": head + script, **others}


def test_a_model_that_arrives_as_an_argument_may_be_any_of_the_project(tmp_path):
    script = """
def run(model):
    L.Trainer(callbacks=[EarlyStopping("val_loss"), EarlyStopping("val_iou")]).fit(model)
    L.Trainer(callbacks=[EarlyStopping("val_err")]).fit(model)  # HL006
"""
    other = MODEL.replace("val_loss", "val_iou")
    assert_as_marked(tmp_path, project(script, **{"other.py": other}))


def test_a_key_that_only_another_model_logs_is_missed_by_the_one_that_is_fitted(tmp_path):
    script = 'L.Trainer(callbacks=[EarlyStopping("val_iou")]).fit(net.Net())  # HL006'
    assert_as_marked(tmp_path, project(script, **{"other.py": MODEL.replace("loss", "iou")}))


def test_preflight_among_the_callbacks_hides_nothing(tmp_path):
    script = """from hooklog.adapters.lightning import Preflight
L.Trainer(callbacks=[Preflight(), EarlyStopping("val_err")]).fit(net.Net())  # HL006"""
    assert_as_marked(tmp_path, project(script))


@pytest.mark.parametrize("asked", ["net.py", "train.py"])
def test_a_renamed_key_is_noticed_from_either_file(asked, tmp_path):
    files = project('L.Trainer(callbacks=[EarlyStopping("val_err")]).fit(net.Net())  # HL006')
    assert_as_marked(tmp_path, files, asked)
    assert found(tmp_path, {"unrelated.py": "x = 1"}, "unrelated.py") == []
    assert found(tmp_path, {"hooklog.toml": '[check]\nexclude = ["train.py"]'}, "net.py") == []


def test_an_excluded_model_still_gives_its_keys(tmp_path):
    files = project('EarlyStopping("val_iou")', **{"old.py": MODEL.replace("loss", "iou")})
    assert found(tmp_path, files | {"hooklog.toml": '[check]\nexclude = ["old.py"]'}) == []


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("val_los", "val_loss"),
        ("vla_loss", "val_loss"),
        ("val/loss", "val_loss"),
        ("val_precison", "val_precision"),
        ("val_precision", None),
        ("val_MulticlassAccuracy", None),
        ("val_map_50", None),
        ("val_dice", None),
    ],
)
def test_beside_computed_keys_only_a_slip_of_the_pen_is_reported(key, meant, tmp_path):
    more = """        self.log("val_mae", 1)
        self.log_dict(library.scores(batch, ["precision", "max"]))  # not val_los or precison"""
    files = project(f'L.Trainer(callbacks=[EarlyStopping("{key}")]).fit(net.Net())', more)
    hints = [it.message.rpartition("Did you mean ")[2] for it in reports(tmp_path, files)]
    assert hints == ([f"`{meant}`?"] if meant else [])
    assert [what for what, _, _ in skipped(tmp_path, {})] == ([] if meant else ["monitor"])


@pytest.mark.parametrize("where", ["names.py", "names.yaml"])
def test_a_word_that_the_project_uses_anywhere_is_no_typo(where, tmp_path):
    files = project('EarlyStopping("val_los")', "        self.log_dict(library.scores(batch))")
    assert len(found(tmp_path, files)) == 1
    assert found(tmp_path, {where: 'metric: "los"'}) == []


def test_a_setting_that_is_named_like_a_monitor_is_reported_only_for_a_slip(tmp_path):
    script = """
parser.add_argument("--monitor", default="val/loss")  # HL006
def run(monitor="val_los"): ...  # HL006
library.watch(monitor="gpu")
"""
    assert_as_marked(tmp_path, project(script))


def test_a_key_that_goes_straight_to_the_logger_is_named_as_the_cause(tmp_path):
    files = project('EarlyStopping("auc")', "        self.logger.log_metrics({'auc': 1})")
    (report,) = reports(tmp_path, files)
    assert "straight to the logger" in report.message


def test_a_key_of_a_call_that_no_hook_is_seen_to_reach_may_be_logged(tmp_path):
    data = "def report(data):\n    data.trainer.lightning_module.log('seen', 1)"
    files = project('L.Trainer(callbacks=[EarlyStopping("seen")]).fit(net.Net())')
    assert found(tmp_path, files | {"data.py": data}) == []
    assert sorted(what for what, _, _ in skipped(tmp_path, {})) == ["call", "monitor"]


@pytest.mark.parametrize("option", ["strict=False", "save_top_k=0", "every_n_epochs=0"])
def test_a_monitor_that_is_turned_off_is_reported_only_for_a_slip(option, tmp_path):
    script = f"""
L.pytorch.callbacks.ModelCheckpoint(monitor="val_los", {option})  # HL006
L.pytorch.callbacks.ModelCheckpoint(monitor="val_iou", {option})
"""
    assert_as_marked(tmp_path, project(script))
    assert [what for what, _, _ in skipped(tmp_path, {})] == ["monitor"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (MODEL.replace("L.LightningModule", "library.Net"), "a base of `Net`"),
        (MODEL + "def (", "other.py, which cannot be read"),
        (MODEL + "L.Fabric()", "`Net`, which was skipped"),
    ],
    ids=["base", "syntax", "rules"],
)
def test_a_model_that_cannot_be_read_may_log_an_unpaired_key(other, words, tmp_path):
    files = project('EarlyStopping("val_iou")', **{"other.py": other})
    (reason,) = [why for what, _, why in skipped(tmp_path, files) if what == "monitor"]
    assert words in reason


def test_a_model_from_a_loop_is_not_taken_for_its_namesake(tmp_path):
    script = """
def one():
    model = net.Net()
def each(config):
    for model in config.models:
        L.Trainer(callbacks=[EarlyStopping("val_iou")]).fit(model)
"""
    assert_as_marked(tmp_path, project(script, **{"other.py": MODEL.replace("loss", "iou")}))


def test_a_dict_that_another_hook_fills_may_have_any_key(tmp_path):
    more = """        self.log_dict(self.scores)
    def __init__(self): self.scores = {"x": 1}
    def on_validation_start(self): library.fill(self.scores)"""
    assert_as_marked(tmp_path, project('EarlyStopping("auc")', more))


STOP, BEST = 'EarlyStopping("val_loss")', 'ModelCheckpoint(monitor="val_loss", mode="max")'
IMPORT = "from lightning.pytorch.callbacks import ModelCheckpoint\n"


@pytest.mark.parametrize(
    "script",
    [
        f"L.Trainer(callbacks=[{STOP},\n{BEST}])  # HL013",
        f"used = [{BEST}]\nif flag: used.append({STOP})  # HL013",
        f'best = {BEST}\nworst = ModelCheckpoint(monitor="val_loss")  # HL013',
        f'{BEST}\nEarlyStopping("val_loss", mode="max")',
        f'{BEST}\nEarlyStopping("val_loss", mode=config.mode)',
        f'{BEST}\nEarlyStopping("val_loss", **config)',
        f'{BEST}\nModelCheckpoint(monitor="val_loss", save_top_k=-1)',
        f'best = {BEST}\nif flag: best = ModelCheckpoint(monitor="val_loss")',
        f"if flag: it = {STOP}\nelse: it = {BEST}",
        f"it = {STOP} if flag else {BEST}",
        f"def one(): return {STOP}\ndef other(): return {BEST}",
        f"L.Trainer(callbacks=[{STOP}])\nL.Trainer(callbacks=[{BEST}])",
    ],
)
def test_opposite_modes_are_reported_where_they_meet_in_a_run(script, tmp_path):
    assert_as_marked(tmp_path, project(IMPORT + script))


@pytest.mark.parametrize(("mode", "mark"), [("", "  # HL013"), (", 'max'", ""), (", **more", "")])
def test_a_scripts_monitor_meets_the_scheduler_of_its_model(mode, mark, tmp_path):
    more = f"""    def configure_optimizers(self):
        from torch.optim.lr_scheduler import ReduceLROnPlateau
        return {{"lr_scheduler": ReduceLROnPlateau(self.sgd{mode}), "monitor": "val_loss"}}"""
    script = f"{IMPORT}L.Trainer(callbacks=[{BEST}]).fit(net.Net()){mark}"
    assert_as_marked(tmp_path, project(script, more))


def test_opposite_modes_in_yaml_are_reported_unless_another_file_sets_one(tmp_path):
    config = """best:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: val_loss
  mode: max
stop:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val_loss  # HL013
"""
    assert_as_marked(tmp_path, project("", **{"callbacks.yaml": config}))
    assert found(tmp_path, {"run.yaml": "stop:\n  mode: max"}) == []
