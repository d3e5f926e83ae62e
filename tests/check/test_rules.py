"""Which rules are in force: the preset that a project needs, and a home-made trainer's own."""

import pytest

from tests.check.harness import HEAD, assert_as_marked, found, result


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        ("requirements.txt", "torch\npytorch-lightning==1.6.5  # old\r\n", "1.6"),
        ("requirements.txt", "pytorch_lightning >= 1.7, < 2.0", "1.9"),
        ("requirements.txt", "lightning[extra]~=2.1.0", "2.1"),
        ("requirements.txt", "Lightning~=1.8", "1.9"),
        ("requirements.txt", "lightning==2.2.*", "2.2"),
        ("requirements.txt", "lightning<2.4.1", "2.4"),
        ("requirements.txt", "pytorch-lightning==1.0.8", "1.5"),
        ("requirements.txt", "lightning==1.8".encode("utf-16"), "1.8"),
        ("requirements.txt", "lightning>=1.5", "2.6"),
        ("requirements.txt", "# lightning<2\nlightning-bolts<2\nray-lightning<2", "2.6"),
        ("requirements/base.txt", "lightning<2.3", "2.2"),
        ("pyproject.toml", '[project]\ndependencies = ["torch", "lightning<2"]', "1.9"),
        ("pyproject.toml", '[tool.poetry.dependencies]\npytorch-lightning = "^1.7"', "1.9"),
        ("pyproject.toml", 'lightning = { extras = ["x"], version = "~2.0.1" }', "2.0"),
        ("setup.py", "setup(install_requires=['pytorch-lightning<=1.7.7'])", "1.7"),
        ("setup.cfg", "install_requires =\n    lightning<2.2", "2.1"),
        ("setup.cfg", "install_requires = lightning<2.2", "2.1"),
        ("environment.yml", "dependencies:\n  - conda-forge::pytorch-lightning=1.8", "1.8"),
        ("env.yml", "dependencies:\n- pytorch-lightning=1.3.8=pyhd8ed1ab_0", "1.5"),
        ("requirements.txt", "lightning==2.0.9.post0", "2.0"),
        ("requirements.txt", "lightning>=2.0,!=2.2.*,<2.3", "2.1"),
        ("requirements.txt", "lightning==7.1", "2.6"),
        ("requirements.txt", "pytorch-lightning==0.7.6", "1.5"),
        ("x-1.dist-info/METADATA", "Requires-Dist: pytorch-lightning (<2.0.0,>1.7.0)", "1.9"),
    ],
)
def test_the_preset_is_the_newest_that_the_requirement_admits(name, text, version, tmp_path):
    note = result(tmp_path, {name: text, "net.py": ""}).notes[0]
    assert note.startswith(f"using the preset lightning-{version} ")


def test_each_project_is_checked_against_its_own_requirement(tmp_path):
    net = HEAD + "class Net(L.LightningModule):\n    def training_epoch_end(self): ..."
    files = {"old/requirements.txt": "lightning<2", "old/net.py": net}
    files |= {"new/requirements.txt": "lightning", "new/net.py": net + "  # HL004"}
    assert_as_marked(tmp_path, files)


@pytest.mark.parametrize(("floor", "count"), [("1.7", 0), ("1.8", 1)])
def test_a_hook_of_a_release_that_is_supported_on_purpose_is_alive(floor, count, tmp_path):
    net = HEAD + "class Net(L.LightningModule):\n    def on_epoch_end(self): ..."
    files = {"requirements.txt": f"lightning>={floor},<2", "net.py": net}
    assert len(found(tmp_path, files)) == count


def test_the_users_hooks_lie_over_the_detected_preset(tmp_path):
    files = {
        "hooklog.toml": '[hooks]\non_rollout_end = "epoch-only"\non_train_end = "epoch-only"',
        "net.py": HEAD
        + """class Net(L.LightningModule):
    def on_train_end(self):
        self.log("x", 1)
    def on_fit_end(self):
        self.log("x", 1)  # HL001
    def training_step(self):
        with self.hook("on_rollout_end"):
            self.log("x", 1, on_step=True)  # HL002
        self.log("x", 1, on_step=True)
""",
    }
    assert_as_marked(tmp_path, files)


GUARDED = """
@guard(RULES, log="note")
class Loop:
    def note(self, name, value, on_step=None, on_epoch=None): ...
    def setup(self):
        self.note("x", 1)
    def on_batch(self):
        self.note("x", 1, False)  # HL003
        self.on_finish()
    def on_finish(self):
        if self.validator.can_log():
            self.note("x", 1)
        self.log("just text", 1)
"""
HEIR = """from loop import Loop
class Mine(Loop):
    def on_finish(self):
        self.note("x", 1)  # HL001
"""


def test_a_guarded_class_has_the_registry_that_its_code_makes(tmp_path):
    rules = """from hooklog import Registry, Rule
RULES = Registry({"on_batch": Rule.step_default()})
RULES.register("on_finish", Rule.forbidden("it is over"))
"""
    loop = "from hooklog import guard\nfrom rules import RULES" + GUARDED
    assert_as_marked(tmp_path, {"rules.py": rules, "loop.py": loop, "mine.py": HEIR})


def test_a_registry_that_cannot_be_read_gives_way_to_the_configuration(tmp_path):
    files = {"loop.py": "from hooklog import guard\nRULES = make()" + GUARDED, "mine.py": HEIR}
    assert found(tmp_path, files) == []
    files["hooklog.toml"] = '[hooks]\non_batch = "step-default"\non_finish = "forbidden"'
    assert_as_marked(tmp_path, files)


def test_a_mixins_registry_is_honoured(tmp_path):
    code = """
    from hooklog import Registry, Rule
    from hooklog.adapters.lightning import HookLogMixin
    rules = Registry.preset("lightning")
    rules.register("on_train_end", Rule.epoch_only(), replace=True)
    class Net(HookLogMixin, L.LightningModule):
        hooklog_registry = rules
        def on_train_end(self):
            self.log("x", 1)
            self.log("y", 1, on_step=True)  # HL002
    """
    assert_as_marked(tmp_path, code)


@pytest.mark.parametrize("engine", ["class Engine:\n  def log(self, k, v, on_step=None): ...", ""])
def test_the_configuration_names_bases_in_the_project_or_outside(engine, tmp_path):
    files = {
        "pyproject.toml": """
            [tool.hooklog.hooks]
            on_round_end = "epoch-only"
            on_close = "forbidden"
            [tool.hooklog.check]
            bases = ["loops.Engine"]
            callbacks = ["loops.Plugin"]
        """,
        "mine.py": """
            from loops import Engine, Plugin
            class Mine(Engine):
                def on_round_end(self):
                    self.log("x", 1, on_step=True)  # HL002
                def on_round_ended(self): ...  # HL004
                def on_epoch_end(self): ...
            class Saver(Plugin):
                def on_close(self, engine):
                    engine.log("x", 1)  # HL001
            class Other:
                def on_close(self):
                    self.log("x", 1)
        """,
    }
    if engine:
        files["loops/__init__.py"] = f"{engine}\nclass Plugin: ..."
    assert_as_marked(tmp_path, files)
