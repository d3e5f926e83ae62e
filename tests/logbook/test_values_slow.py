import contextlib
import gc
import json
import math
from pathlib import Path
from typing import get_args

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics.classification import BinaryAUROC

from hooklog import (
    HookLogWarning,
    InvalidLogError,
    Logbook,
    LogbookStateError,
    Reduce,
    Registry,
    Stage,
)
from hooklog._logbook.combine import waits
from hooklog._logbook.hold.epoch import MOST_UNREAD
from hooklog._logbook.values import LazyScalar

REDUCTIONS = ["mean", "sum", "min", "max", "last"]


class Subclass(torch.Tensor): ...


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_tensor_is_detached_and_copied(book, kind, dtype):
    tensor = torch.ones(1, 1, dtype=dtype, requires_grad=dtype.is_floating_point).clone()
    book.log("x", tensor.as_subclass(kind), weight=tensor)
    tensor.detach().zero_()
    book.end_step()
    assert book.read("x").value == 1


@pytest.mark.parametrize(
    "value", [torch.ones(2), torch.tensor(1j), jnp.ones(2), jnp.array(1j), jax.random.key(0)]
)
def test_other_arrays_are_refused(book, value):
    with pytest.raises(InvalidLogError, match="not one real number"):
        book.log("x", value)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_tensor_on_a_device_is_not_read_before_its_delivery(reduce):
    """Any read of a tensor on the meta device raises, where a GPU would make the caller wait."""
    book, value = Logbook(Registry.preset("lightning")), torch.ones(1, device="meta")
    with book.hook("validation_step"):
        for weight in [2, value] * 20:
            book.log("x", value, reduce=reduce, weight=weight)
            book.end_step()
    with pytest.raises(RuntimeError, match="meta tensor"):
        book.flush()


def test_a_jax_array_outlives_its_donation_and_sums_in_double_precision(book):
    big = jnp.float32(2**24) + 0
    for value in (big, *[jnp.ones((1,), jnp.bfloat16)] * (MOST_UNREAD + 10)):
        book.log("x", value, reduce="sum")
        if value is big:
            big.delete()
    book.end_step()
    assert book.read("x").value == 2**24 + MOST_UNREAD + 10


def test_a_jax_tracer_is_refused(book):
    with pytest.raises(InvalidLogError, match="Return it from the JAX transformation"):
        jax.jit(lambda x: book.log("x", x))(1.0)


def test_compiled_logging_gives_the_eager_values_without_recompiling():
    def train(wrap):
        records = []
        book = Logbook(Registry.preset("lightning"), sinks=[records.append])

        def step(batch, lr):
            with book.hook("training_step"):
                for reduce in REDUCTIONS:
                    book.log(reduce, batch.max(), on_epoch=True, reduce=reduce, weight=len(batch))
                book.log_dict({"lr": lr, "tokens": batch.sum()}, weight=batch.sum())
            return batch * 2

        compiled = wrap(step)
        for epoch in range(3):
            with book.epoch():
                for number in range(12):
                    compiled(torch.full((2 + number % 3,), 7.0 * number % 5 + 1), 0.5**number)
                    if number % 4 == 1:
                        book.log("last", -epoch, on_epoch=True, reduce="last", hook="training_step")
                    if number % 2:
                        book.end_step()
        return records

    counter = CompileCounter()
    assert train(torch.compile(fullgraph=True, backend=counter)) == train(lambda step: step)
    assert counter.frame_count <= 2


def test_compiled_sums_keep_double_precision_and_a_bad_device_weight_shows(book):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(value):
        book.log("sum", value, reduce="sum")
        book.log("mean", value, weight=-value)
        return value + 1

    for value in (2**24, *[1] * 10):
        step(torch.tensor(value, dtype=torch.float32, requires_grad=True))
    with pytest.warns(HookLogWarning, match="`mean` is nan"):
        book.end_step()
    assert book.read("sum").value == 16777226
    assert math.isnan(book.read("mean").value)


def test_the_mean_of_a_tenth_over_a_million_steps(book):
    for _ in range(1_000_000):
        book.log("x", 0.1, on_step=False, on_epoch=True)
    book.flush()
    assert book.read("x").value == 0.1


def test_a_value_under_vmap_is_refused(book):
    with pytest.raises(InvalidLogError, match="not one real number"):
        torch.vmap(lambda x: book.log("x", x) or x)(torch.ones(3))


def test_inductor_copies_what_is_logged(book):
    @torch.compile(fullgraph=True)
    def step(value):
        for reduce in REDUCTIONS:
            book.log(reduce, value, reduce=reduce)
        return value + 1

    value = torch.ones((), dtype=torch.float64)
    step(value)
    value += 99
    book.end_step()
    assert [book.read(reduce).value for reduce in REDUCTIONS] == [1] * len(REDUCTIONS)


def test_a_changing_integer_is_not_rounded_in_compiled_code(book, records):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x, tokens):
        book.log("tokens", tokens)
        return x + 1

    for more in range(4):
        step(torch.ones(1), 1_000_000_001 + more)
        book.end_step()
    assert [record.values["tokens"] - 1_000_000_001 for record in records] == [0, 1, 2, 3]


def test_each_stage_costs_one_more_compilation_also_in_inference_mode(book):
    counter = CompileCounter()

    @torch.compile(fullgraph=True, backend=counter)
    def step(x):
        book.log("x", x.mean(), on_epoch=True)
        return x + 1

    for stage in ["train", "val"] * 3:
        with book.epoch(stage):
            for _ in range(3):
                with torch.inference_mode(stage == "val"):
                    step(torch.ones(2))
                book.end_step()
    assert counter.frame_count <= 4


class Reads(TorchFunctionMode):
    """Counts the reads of tensors on the meta device, which stands for a GPU, and answers 1."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "__float__", "__bool__", "cpu"):
            self.count += 1
            return [1.0] * len(args[0]) if function.__name__ == "tolist" else 1.0
        return function(*args, **kwargs or {})


def test_a_window_waits_for_the_device_once_whatever_the_keys(records):
    book, value, waits = (
        Logbook(sinks=[records.append], window=3),
        torch.ones((), device="meta"),
        [],
    )
    for _ in range(6):
        with Reads() as reads:
            for number, reduce in enumerate(REDUCTIONS * 3):
                book.log(f"key{number}", value, on_epoch=True, reduce=reduce, weight=value)
            book.end_step()
        waits.append(reads.count)
    assert waits == [0, 0, 1] * 2
    assert [len(record.values) for record in records] == [3 * len(REDUCTIONS)] * 2


@pytest.mark.parametrize("reduce", get_args(Reduce))
def test_steps_on_a_device_are_copied_together_and_log_never_waits(records, monkeypatch, reduce):
    monkeypatch.setattr(waits, "HELD", math.inf)
    value, reads = torch.ones((), device="meta"), Reads()
    with reads, Logbook(sinks=[records.append]) as book:
        for _ in book.steps(range(300)):
            before = reads.count
            for key in "ab":
                book.log(key, value, on_epoch=True, reduce=reduce, weight=value)
            assert reads.count == before
        assert reads.count <= 300 // 64 + 2
    assert [record.step for record in records] == [*range(300), 299]
    assert reduce == "rate" or records[-1].values["a_epoch"] == (300 if reduce == "sum" else 1)


def test_a_held_step_is_read_when_asked_for_and_keeps_its_place_before_a_summary(
    book, records, monkeypatch
):
    monkeypatch.setattr(waits, "HELD", math.inf)
    for number in range(2):
        book.log("x", torch.tensor(number).as_subclass(Subclass))
        book.end_step()
        assert book.read("x").value == 0 if number == 0 else len(records) == 1
    book.summary("best", 2)
    assert [record.values for record in records] == [{"x": 0}, {"x": 1}, {"best": 2}]


def test_a_loop_that_ends_no_step_holds_a_bounded_number_of_tensors_and_never_waits(monkeypatch):
    monkeypatch.setattr("hooklog._logbook.hold.epoch.MOST_UNREAD", 20)
    book, value = Logbook(), torch.ones((), device="meta")
    book.begin_epoch("val")
    before = sum(type(it) is LazyScalar for it in gc.get_objects())
    for _ in range(100):
        book.log("x", value, reduce="finitemean")
    assert sum(type(it) is LazyScalar for it in gc.get_objects()) <= before + 20


@pytest.mark.parametrize(
    ("size", "stage", "options", "wanted"),
    [
        (10, "val", {}, r"(?s)repeats 2 samples.*range\(rank"),
        (12, "val", {}, None),
        (10, "val", {"drop_last": True}, None),
        (10, "train", {}, None),
    ],
)
@pytest.mark.parametrize("is_in_batch_sampler", [False, True])
def test_a_sampler_that_repeats_samples_is_told_before_an_evaluations_first_batch(
    size, stage, options, wanted, is_in_batch_sampler
):
    sampler = DistributedSampler(range(size), num_replicas=4, rank=0, **options)
    loader = DataLoader(range(size), sampler=sampler)
    if is_in_batch_sampler:
        loader = DataLoader(range(size), batch_sampler=BatchSampler(sampler, 2, False))
    with pytest.warns(HookLogWarning, match=wanted) if wanted else contextlib.nullcontext():
        assert next(iter(Logbook().steps(loader, stage))) is not None


def test_compiled_code_logs_into_the_outer_epoch_after_a_nested_loop_is_left(records):
    with Logbook(sinks=[records.append]) as book:
        log = torch.compile(lambda x: book.log("loss", x), fullgraph=True, backend="eager")
        for _ in book.steps([0], timing=False):
            for _ in book.steps([0, 0], "val", timing=False):
                book.log("loss", 100)
                break
            log(torch.tensor(1.0))
    assert [(it.stage, it.values["loss"]) for it in records] == [("val", 100), ("train", 1)]


def test_nanmean_leaves_out_nan_in_compiled_code(book):
    log = torch.compile(
        lambda x: book.log("x", x, reduce="nanmean"), fullgraph=True, backend="eager"
    )
    for value in (1.0, math.nan, 2.0):
        log(torch.tensor(value))
    book.end_step()
    assert book.read("x").value == 1.5


def test_large_integer_tensors_sum_exactly(book):
    for value in (torch.tensor(2**60 + 100), torch.tensor(-(2**60)).as_subclass(Subclass)):
        book.log("x", value, reduce="sum")
    book.end_step()
    assert book.read("x").value == 100


def test_compiled_code_may_enter_the_hooks_inside_a_step(records):
    stages = {"train": Stage(step=["fetch", "forward", "done"]), "val": Stage(step="forward")}
    book = Logbook(Registry.from_stages(stages), sinks=[records.append])

    @torch.compile(fullgraph=True, backend="eager")
    def forward(x):
        with book.hook("forward"):
            book.log("loss", x)
        return x + 1

    for loss in range(3):
        with book.hook("fetch"):
            pass
        forward(torch.tensor(loss))
        with book.hook("done"):
            pass
    assert [(record.step, record.values) for record in records] == [
        (n, {"loss": n}) for n in range(3)
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_forward_pass_that_checkpointing_repeats_counts_once(book, records, reentrant):
    linear = torch.nn.Linear(2, 2)
    linear.weight.register_hook(lambda _: book.log("gradients", 1, reduce="sum"))

    def layer(x, aux):
        with torch.no_grad():
            book.log("aux", aux, reduce="sum")
        return linear(x).tanh()

    def step(wrap):
        wrap(layer, torch.ones(2, requires_grad=True), 1.0).sum().backward()
        book.end_step()

    step(lambda function, *args: function(*args))
    for _ in range(2):
        step(lambda *args: checkpoint(*args, use_reentrant=reentrant))
    assert [record.values for record in records] == [{"aux": 1, "gradients": 1}] * 3


def test_a_torchmetrics_object_gives_the_value_of_the_whole_epoch_also_after_a_resume():
    batches = [([0.9, 0.8], [1, 0]), ([0.3, 0.1], [1, 0])]

    def validate(book, metric, part):
        book.begin_epoch("val")
        for scores, labels in part:
            metric.update(torch.tensor(scores), torch.tensor(labels))
            book.log("auroc", metric)

    first, before = Logbook(), BinaryAUROC()
    validate(first, before, batches[:1])
    forgetful = Logbook()
    forgetful.load_state_dict(first.state_dict())
    with pytest.warns(HookLogWarning, match="persistent"):
        validate(forgetful, BinaryAUROC(), batches[1:])

    book, after = Logbook(), BinaryAUROC()
    before.persistent(True)
    after.load_state_dict(before.state_dict())
    book.load_state_dict(first.state_dict())
    validate(book, after, batches[1:])
    book.end_epoch()
    assert (book.read("auroc").value, after.update_count) == (0.75, 0)


class Logging(torch.utils.data.Dataset):
    def __init__(self, book):
        self.book = book

    def __len__(self):
        return 1

    def __getitem__(self, index):
        try:
            self.book.log("skipped", 1)
        except LogbookStateError as error:
            return str(error)
        return "accepted"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_worker_is_refused_even_before_the_run_has_begun():
    dataset = Logging(Logbook())
    assert dataset[0] == "accepted"
    (answer,) = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1)
    assert "worker process" in answer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_either_format_loads_into_a_fresh_logbook(tmp_path):
    first = Logbook()
    first.begin_epoch("val")
    first.log("error", 3)
    released = json.loads(Path(__file__).with_name("state-format-1.json").read_text())
    for name, state, key, value in [("new", first, "error", 3), ("old", released, "best", 0.75)]:
        book = Logbook()
        dcp.save({"book": state}, checkpoint_id=tmp_path / name)
        dcp.load({"book": book}, checkpoint_id=tmp_path / name)
        assert book.peek(key) == value
