"""One of two gloo ranks, which record and audit a sharded model. Usage: RANK FOLDER."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from hooklog import Logbook, Registry
from hooklog.runs import RunRecorder, audit_optimizers

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))


def validate(model):
    """With no backward pass, FSDP2 leaves gathered copies in place of the root's shards."""
    with torch.no_grad():
        model(torch.ones(2, 4))
    assert not isinstance(model.weight, distributed.tensor.DTensor)


def train(name):
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(4, 5), mesh=mesh)  # five rows: the shards are uneven
    optimizer = optim.Adam(model.parameters())
    with (
        RunRecorder(folder / name) as recorder,
        Logbook(Registry.preset("lightning"), sinks=[recorder]) as book,
    ):
        for _ in range(2):
            (loss := model(torch.ones(2, 4)).square().sum()).backward()
            optimizer.step()
            book.log("loss", loss, hook="training_step")
            book.end_step()
        if name == "validated":
            validate(model)
        if name == "changed" and rank == 1:
            model.weight.detach().to_local()[1, 2] += 1
        recorder.snapshot("end", model=model, optimizers=optimizer)
    return model, optimizer


def audit(model, optimizer):
    return [str(finding) for finding in audit_optimizers(model, optimizer)]


train("changed")
train("same")
validated = audit(*train("validated"))
model, optimizer = train("base")
factored = optim.Adafactor([model.weight])
with contextlib.suppress(RuntimeError):  # torch 2.13 makes the state, but cannot finish the step
    factored.step()
assert "row_var" in factored.state[model.weight]
report = {"healthy": audit(model, optimizer), "factored": audit([model.weight], factored)}
report["validated"] = validated

nested = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
nested[2].weight = nested[0].weight
fully_shard(nested[1], mesh=mesh, reshard_after_forward=False)
fully_shard(nested, mesh=mesh)
adam = optim.Adam(nested.parameters())
nested(torch.arange(2)).sum().backward()
adam.step()
with torch.inference_mode():
    nested.eval()(torch.arange(2))
report["validated"] += audit(nested, adam) + audit({"model": nested}, adam)

replicated = nn.parallel.DistributedDataParallel(nn.Linear(4, 5))
zero = ZeroRedundancyOptimizer(replicated.parameters(), optim.Adam)
replicated(torch.ones(2, 4)).sum().backward()
zero.step()
with RunRecorder(folder / "zero") as recorder:
    recorder.snapshot("end", model=replicated, optimizers=zero)

state = optimizer.state[model.weight]
state["exp_avg"] = state["exp_avg"].full_tensor()
state["exp_avg_sq"] = state["exp_avg_sq"].redistribute(placements=[distributed.tensor.Shard(1)])
report["resharded"] = audit(model, optimizer)
(folder / f"{rank}.json").write_text(json.dumps(report))
distributed.barrier()
distributed.destroy_process_group()
