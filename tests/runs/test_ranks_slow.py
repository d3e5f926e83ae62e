import contextlib

import torch
from torch import distributed, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from hooklog import Logbook
from hooklog.runs import RunRecorder, audit_optimizers, compare_runs
from tests.logbook.ranks import on_ranks


def validate(model):
    """With no backward pass, FSDP2 leaves gathered copies in place of the root's shards."""
    with torch.no_grad():
        model(torch.ones(2, 4))
    assert not isinstance(model.weight, distributed.tensor.DTensor)


def train(name, before_snapshot=lambda model: None):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(nn.Linear(4, 5), mesh=mesh)  # five rows: the shards are uneven
    optimizer = optim.Adam(model.parameters())
    with RunRecorder(name) as recorder, Logbook(sinks=[recorder]) as book:
        for _ in range(2):
            loss = model(torch.ones(2, 4)).square().sum()
            loss.backward()
            optimizer.step()
            book.log("loss", loss)
            if distributed.get_rank():  # the runs match only if the first rank learns what it is
                book.log("samples", 2, reduce="rate")
            book.end_step()
        before_snapshot(model)
        recorder.snapshot("end", model=model, optimizers=optimizer)
    distributed.barrier()
    return model, optimizer


@on_ranks(2)
def test_two_ranks_record_one_run_each_with_its_shard(rank):
    train("base")
    train("same")
    train("changed", lambda model: model.weight.detach().to_local()[1, 2].add_(rank))
    assert compare_runs("base", "same").ok
    # The record of step 1 reaches the first rank's recorder only after the snapshot.
    [found] = compare_runs("base", "changed", step=1).mismatched
    assert (found.rank, found.key, found.step) == (1, "weight", 1)
    assert found.detail.startswith("1 of 8 elements, most by 1 at [1, 2]")


@on_ranks(2)
def test_a_validation_changes_neither_the_snapshot_nor_the_audit_of_a_sharded_model(rank):
    train("base")
    assert audit_optimizers(*train("validated", validate)) == []
    assert compare_runs("base", "validated").ok

    mesh = init_device_mesh("cpu", (2,))
    nested = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
    nested[2].weight = nested[0].weight
    fully_shard(nested[1], mesh=mesh, reshard_after_forward=False)
    fully_shard(nested, mesh=mesh)
    adam = optim.Adam(nested.parameters())
    nested(torch.arange(2)).sum().backward()
    adam.step()
    with torch.inference_mode():
        nested.eval()(torch.arange(2))
    assert audit_optimizers(nested, adam) == audit_optimizers({"model": nested}, adam) == []


@on_ranks(2)
def test_state_that_is_split_among_the_ranks_is_stored_under_the_modules_own_names(rank):
    replicated = nn.parallel.DistributedDataParallel(nn.Linear(4, 5))
    zero = ZeroRedundancyOptimizer(replicated.parameters(), optim.Adam)
    replicated(torch.ones(2, 4)).sum().backward()
    zero.step()
    with RunRecorder("zero") as recorder:
        recorder.snapshot("end", model=replicated, optimizers=zero)
    distributed.barrier()
    matched = compare_runs("zero", "zero").matched
    counts = [matched.count(key) for key in ("weight", "weight.exp_avg", "bias.exp_avg")]
    assert counts == [2, 1, 1]


@on_ranks(2)
def test_the_audit_holds_slots_to_the_shard_of_their_parameter(rank):
    model, optimizer = train("base")
    factored = optim.Adafactor([model.weight])
    with contextlib.suppress(RuntimeError):  # torch 2.13 makes the state, but cannot end the step
        factored.step()
    assert "row_var" in factored.state[model.weight]
    assert audit_optimizers(model, optimizer) == audit_optimizers([model.weight], factored) == []

    state = optimizer.state[model.weight]
    state["exp_avg"] = state["exp_avg"].full_tensor()
    state["exp_avg_sq"] = state["exp_avg_sq"].redistribute(placements=[distributed.tensor.Shard(1)])
    whole, other_axis = map(str, audit_optimizers(model, optimizer))
    rows = [3, 2][rank]
    assert f"`weight` has `exp_avg` of local shape (5, 4), not ({rows}, 4)" in whole
    assert f"`weight` has `exp_avg_sq` of local shape (5, 2), not ({rows}, 4)" in other_axis
