"""Finding a class's bases and helpers, across files and projects."""

import pytest

from tests.check.harness import FAULT, assert_as_marked, found

BODY = "\n    def on_train_end(self):\n        self.log('x', 1)  # HL001\n"
BASE = "import lightning as L\nclass Base(L.LightningModule): ...\n"


@pytest.mark.parametrize(
    "head",
    [
        "import pytorch_lightning as pl\nclass Net(pl.LightningModule):",
        "import lightning.pytorch\nclass Net(lightning.pytorch.LightningModule):",
        "from lightning import pytorch as pl\nclass Net(pl.core.LightningModule):",
        "from pytorch_lightning.core.lightning import LightningModule as M\nclass Net(M):",
        "from lightning.pytorch import *\nclass Net(LightningModule):",
        "import lightning as L\nM = L.LightningModule\nclass Net(M):",
        "from lightning import LightningModule\nclass LightningModule(LightningModule):",
        "try:\n  from lightning import LightningModule as M\nexcept ImportError:\n  M = object\n"
        "class Net(M):",
        "if X:\n  import pytorch_lightning as pl\nelse:\n  import lightning as pl\n"
        "class Net(pl.LightningModule):",
        "try:\n  import lightning as L\nexcept ImportError:\n  L = None\n"
        "class Net(L.LightningModule if L else object):",
        "import lightning as L, typing\nclass G(L.LightningModule, typing.Generic[T]): ...\n"
        "class Net(G[int]):",
        "from hooklog.adapters.lightning import HookLogMixin\nimport lightning as L\n"
        "class Net(HookLogMixin, L.LightningModule):",
        "from lightning.pytorch.callbacks import ModelCheckpoint\nclass Net(ModelCheckpoint):",
    ],
)
def test_each_spelling_of_the_base_is_followed(head, tmp_path):
    assert_as_marked(tmp_path, {"net.py": head + BODY})


@pytest.mark.parametrize(
    "head",
    [
        "from keras.callbacks import Callback\nclass Net(Callback):",
        "class LightningModule: ...\nclass Net(LightningModule):",
        "from elsewhere import LightningModule\nclass Net(LightningModule):",
        "import lightning as L\nclass Net(make(L.LightningModule)):",
    ],
)
def test_a_name_alone_makes_no_lightning_class(head, tmp_path):
    assert found(tmp_path, {"net.py": head + BODY}) == []


def test_classes_inside_functions_and_classes_are_checked(tmp_path):
    code = """
    def make():
        from lightning import Callback
        class Outer:
            class Inner(Callback):
                def on_fit_end(self, trainer, pl_module):
                    pl_module.log("x", 1)  # HL001
    """
    assert_as_marked(tmp_path, code)


@pytest.mark.parametrize("paths", [["."], ["src"], ["src/pkg/models/net.py"]])
@pytest.mark.parametrize(
    "head",
    [
        "from pkg import Base\nclass Net(Base):",
        "from ..core import Base as B\nclass Net(B):",
        "from .. import core\nclass Net(core.base.Base):",
        "import pkg.core.base\nclass Net(pkg.core.base.Base):",
        "from pkg import *\nclass Net(Base):",
    ],
)
def test_a_base_is_found_through_reexports_also_from_one_file(head, paths, tmp_path):
    files = {
        "pyproject.toml": "",
        "src/pkg/__init__.py": "from .core import *",
        "src/pkg/core/__init__.py": "from pkg.core.base import Base",
        "src/pkg/core/base.py": BASE,
        "src/pkg/lightning.py": "",
        "src/pkg/models/__init__.py": "",
        "src/pkg/models/net.py": head + BODY,
    }
    assert_as_marked(tmp_path, files, *paths)


def test_a_script_finds_its_neighbours_and_its_project(tmp_path):
    files = {
        "src/pkg/__init__.py": BASE,
        "scripts/common.py": "from pkg import Base",
        "scripts/train.py": "from common import Base\nclass Net(Base):" + BODY,
    }
    assert_as_marked(tmp_path, files, "scripts/train.py")


def test_files_that_never_say_log_still_lead_to_a_fault(tmp_path):
    files = {
        "write.py": "def write(module):\n    module.log('x', 1)  # HL001",
        "tools.py": "import write\ndef report(net):\n    write.write(net)",
        "base.py": "import lightning as L\nfrom tools import report\n"
        "class Base(L.LightningModule):\n    def finish(self):\n        report(self)",
        "mixin.py": "class Ends:\n    def on_train_end(self):\n        self.finish()",
        "net.py": "from mixin import Ends\nfrom base import Base\nclass Net(Ends, Base): ...",
    }
    assert_as_marked(tmp_path, files)


def test_one_project_builds_on_another(tmp_path):
    files = {
        "a/pyproject.toml": "",
        "a/src/lib/__init__.py": "import lightning as L\nclass Base(L.LightningModule):\n"
        "    def write(self):\n        self.log('x', 1)  # HL001",
        "b/pyproject.toml": "",
        "b/app/net.py": "from lib import Base\nclass Net(Base):\n"
        "    def on_train_end(self):\n        self.write()",
    }
    assert_as_marked(tmp_path, files, "a", "b")


def test_a_fault_in_a_file_not_asked_for_shows_where_the_checked_one_calls_it(tmp_path):
    files = {
        "base.py": FAULT + "    def write(self):\n        self.log('y', 1)",
        "net.py": "from base import Net\nclass Mine(Net):\n"
        "    def on_test_end(self):\n        self.write()  # HL001",
    }
    assert_as_marked(tmp_path, files, "net.py")


def test_an_inherited_fault_is_reported_once(tmp_path):
    code = FAULT + "class A(Net): ...\nclass B(Net): ..."
    assert found(tmp_path, {"net.py": code}) == [("net.py", 4, "HL001")]


def test_a_constant_is_followed_into_another_file(tmp_path):
    files = {
        "options.py": "EACH_STEP = {'on_step': True}",
        "net.py": "import lightning as L, options\nclass Net(L.LightningModule):\n"
        "    def on_train_epoch_end(self):\n        self.log('x', 1, **options.EACH_STEP)  # HL002",
    }
    assert_as_marked(tmp_path, files)


def test_the_code_is_never_run(tmp_path):
    files = {"net.py": f"open({str(tmp_path / 'ran')!r}, 'w')\nimport net\n{FAULT}"}
    assert found(tmp_path, files) == [("net.py", 6, "HL001")]
    assert not (tmp_path / "ran").exists()
