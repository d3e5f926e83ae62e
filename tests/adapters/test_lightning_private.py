"""The private names that the two adapters rely on."""

import ast
import re
from pathlib import Path

import pytest
import torchmetrics

from hooklog.adapters import lightning
from hooklog.adapters.lightning import _private
from tests.adapters.lightning_kit import BEFORE_2, Plain, fit, pl

FOLDER = Path(lightning.__file__).parent
PYTHONS = {"_value_", "_replace", "_fields", "_asdict", "_getframe"}
# The end of `val_dataloaders`, and a method of TensorBoardSink.
NOT_THE_FRAMEWORKS = {*PYTHONS, "_dataloaders", "_expect_resume"}


def private_names(path):
    """The private attributes that a file takes from objects other than its own `self`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch("[a-z_]+", str(node.value)):
            names.add(str(node.value))
    private = {it for it in names if it.startswith("_") and not it.startswith(("__", "_hooklog"))}
    return private - NOT_THE_FRAMEWORKS


def test_only_one_file_uses_lightnings_private_names():
    files = [it for it in FOLDER.glob("*.py") if it.name not in ("_private.py", "_preflight.py")]
    assert files
    assert {it.name: names for it in files if (names := private_names(it))} == {}


def test_lightning_has_each_private_name_that_the_adapter_uses(tmp_path):
    model = Plain()
    model.save_hyperparameters({"width": 1})
    run = fit(model, tmp_path, validate=True)
    loop = run.fit_loop.epoch_loop
    owners = {
        "_trainer _fabric _current_fx_name _hparams_initial": model,
        "_logger_connector _results _active_loop": run,
        "_callback_metrics _progress_bar_metrics _logged_metrics": run._logger_connector,
        "_evaluation_epoch_end": run._logger_connector,
        "_should_accumulate _data_fetcher": run.fit_loop,
        "_batches_that_stepped _num_ready_batches_reached _should_check_val_fx": loop,
        "_has_run": loop.val_loop,
        "_forward_cache _defaults _update_count _computed": torchmetrics.SumMetric(),
        "_FxValidator": pl.trainer.connectors.logger_connector.fx_validator,
    }
    listed = {name: owner for names, owner in owners.items() for name in names.split()}
    assert private_names(FOLDER / "_private.py") == set(listed)
    assert [name for name, owner in listed.items() if name not in dir(owner)] == []


def test_lightnings_connector_has_each_method_that_the_adapter_stands_in_for(tmp_path):
    methods = {name for name in vars(_private.Connector) if not name.startswith("__")}
    assert methods <= set(dir(fit(Plain(), tmp_path)._logger_connector))


@pytest.mark.skipif(BEFORE_2, reason="the Fabric adapter needs 2.1")
def test_fabric_has_each_private_name_that_its_adapter_uses():
    from lightning.fabric import Fabric

    fabric, model = Fabric(accelerator="cpu"), Plain()
    _, optimizer = fabric.setup(model, model.configure_optimizers())
    assert private_names(FOLDER.parent / "fabric.py") == {"_models_setup", "_callbacks", "_fabric"}
    assert (fabric._models_setup, fabric._callbacks, model._fabric) == (1, [model], fabric)
    assert "_callbacks" in vars(optimizer)
