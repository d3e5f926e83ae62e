"""All that the adapters do on two ranks, in one launch, since importing a framework costs seconds.

Each framework runs the conformance trials. Then each `check_*(rank, folder)` of its module in
`on_two_ranks/` runs on both ranks.
"""

import gc
import importlib
import re
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest

from hooklog import HookLogWarning, Registry
from hooklog.testing import assert_conforms

HERE = Path(__file__).parent
CHECKS = [f"{path.stem}.conforms" for path in sorted(HERE.glob("drivers/*.py"))] + [
    f"{path.stem}.{name}"
    # Accelerate's come last, since its example ends the process group.
    for path in sorted(HERE.glob("on_two_ranks/*.py"), reverse=True)
    for name in re.findall(r"^def check_(\w+)", path.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    """Run the checks that are selected. Return their folder, and what the processes printed."""
    folder = tmp_path_factory.mktemp("ranks")
    tests = [it for it in request.session.items if it.module is request.module]
    selected = sorted({it.callspec.params["check"] for it in tests}, key=CHECKS.index)
    command = [sys.executable, "-m", "tests.adapters.test_two_ranks", folder, *selected]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, timeout=400)
    return folder, done.stderr


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(launch, check):
    folder, errors = launch
    outcomes = [path.read_text() for path in folder.glob(f"{check}.outcome-*")]
    assert outcomes == ["passed"] * 2, "\n".join(outcomes) or errors


@pytest.mark.parametrize("check", ["accelerate.means_and_rows_also_after_a_resume"])
def test_accelerates_checkpoints_of_two_ranks_load_on_one(launch, check):
    from hooklog.adapters.accelerate import attach
    from tests.adapters import accelerate_kit as kit

    with kit.fresh_state():
        accelerator, _ = kit.start()
        book = attach(accelerator)
        accelerator.load_state(launch[0] / check / "all")
        kit.train(accelerator, book, accelerator.skip_first_batches(kit.loader(accelerator), 2))
        assert book.read("x_epoch").value == 3.5

        accelerator, _ = kit.start()
        attach(accelerator)
        with pytest.warns(HookLogWarning, match="Rank 0 of 2 saved this state alone"):
            accelerator.load_state(launch[0] / check / "first")


@pytest.mark.parametrize("check", ["transformers.means_also_after_a_resume"])
def test_the_trainers_checkpoint_of_two_ranks_resumes_on_one(launch, check, tmp_path):
    from tests.adapters import transformers_kit as kit

    trainer = kit.build(tmp_path, kit.Logging, gradient_accumulation_steps=2)
    trainer.train(str(launch[0] / check / "checkpoint-1"))
    assert kit.series(trainer, "x_epoch") == [(2, 3.5), (4, 3.5)]


def find(check):
    framework, name = check.split(".")
    if name != "conforms":
        module = importlib.import_module(f"tests.adapters.on_two_ranks.{framework}")
        return getattr(module, f"check_{name}")
    driver = importlib.import_module(f"tests.adapters.drivers.{framework}")
    return lambda *_: assert_conforms(Registry.preset(driver.PRESET), train=driver.train)


def run_rank(folder, checks):
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank = dist.get_rank()
    warnings.simplefilter("error", HookLogWarning)
    warnings.filterwarnings("ignore", "A logbook was never closed")
    for check in checks:
        outcome = folder / f"{check}.outcome-{rank}"
        gc.freeze()  # some frameworks start each run with a full collection
        try:
            find(check)(rank, folder / check)
        except BaseException:
            outcome.write_text(traceback.format_exc())
            raise  # which ends the other rank too, since it may be waiting for this one
        outcome.write_text("passed")
        if dist.is_initialized():
            dist.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    for name in sys.argv[2:]:
        find(name)  # the ranks are forks, so they share these imports
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, 2, run_id="ranks", start_method="fork", max_restarts=0, **meeting)
    elastic_launch(config, run_rank)(Path(sys.argv[1]), sys.argv[2:])
