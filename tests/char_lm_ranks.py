"""Runs examples/char_lm.py on two ranks: straight, killed, and resumed.

Usage: FOLDER OPTION... STEP_IN_WHICH_TO_KILL

The ranks are forks, so that torch is imported once. Each notes every loss that torch computes.
"""

import json
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import sys
from pathlib import Path

import torch
import torch._dynamo  # each optimizer would import it
from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLE = Path(__file__).parents[1] / "examples" / "char_lm.py"
KILLED_IN_STEP = int(sys.argv.pop())


def run_rank(rank, port, folder, kill):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    cross_entropy, steps = torch.nn.functional.cross_entropy, []

    def noting_loss(scores, targets, **options):
        loss = cross_entropy(scores, targets, **options)
        stage = "train" if torch.is_grad_enabled() else "val"
        with (folder / f"losses-{rank}.jsonl").open("a") as file:
            print(
                json.dumps([stage, len(steps), loss.item(), int(targets.count_nonzero())]),
                file=file,
            )
        return loss

    def after_step(*_):
        steps.append(None)
        if kill and len(steps) == KILLED_IN_STEP:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.functional.cross_entropy = noting_loss
    register_optimizer_step_post_hook(after_step)
    sys.argv[1] = str(folder)
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def launch(folder, kill=False):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(r, port, folder, kill), daemon=True) for r in (0, 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
    return [process.exitcode for process in ranks]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    assert launch(root / "straight") == [0, 0]
    assert -signal.SIGKILL in launch(root / "killed", kill=True)
    (root / "resumed").mkdir()
    shutil.copy(root / "killed" / "checkpoint.pt", root / "resumed")
    assert launch(root / "resumed") == [0, 0]
