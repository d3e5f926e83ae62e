"""Runs pytest with its arguments on `pytorch_lightning`, and prints what it found as JSON.

Importing Lightning takes longer than most tests, so one process answers all these questions.
"""

import gc
import json
import sys
from importlib import import_module
from unittest import mock

import pytest

from hooklog import HookLogError

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def refusal(action, *arguments):
    try:
        action(*arguments)
    except HookLogError as error:
        return str(error)
    return None


def main():
    gc.disable()  # imports make much for the collector to search, and no garbage
    sys.modules.update(dict.fromkeys(PACKAGES))
    found = {
        f"no {name}": refusal(import_module, f"hooklog.adapters.{name}")
        for name in ("lightning", "fabric")
    }
    for name in PACKAGES:
        del sys.modules[name]
    pl = import_module("pytorch_lightning")
    gc.freeze()
    gc.enable()

    status = pytest.main(sys.argv[1:])
    found |= {"version": pl.__version__, "imports lightning": "lightning" in sys.modules}

    from lightning_fabric import Fabric

    from hooklog.adapters.fabric import attach
    from hooklog.adapters.lightning import HookLogMixin

    found["old fabric"] = refusal(attach, Fabric())
    with mock.patch.object(pl, "__version__", "1.8.6"):
        found["old lightning"] = refusal(type, "Net", (HookLogMixin, pl.LightningModule), {})
    print(json.dumps(found))
    return status


if __name__ == "__main__":
    sys.exit(main())
