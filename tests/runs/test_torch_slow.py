import copy
import inspect
import json
import runpy
import warnings
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from accelerate.scheduler import AcceleratedScheduler
from lightning import Fabric
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

from hooklog.adapters.lightning import HookLogMixin
from hooklog.runs import (
    OptimizerError,
    OptimizerTable,
    RunError,
    RunRecorder,
    audit_optimizers,
    compare_runs,
    describe_optimizers,
    state_shape,
)
from tests.runs import sample_program
from tests.runs.helpers import diff, diff_values, keys, snap, stored, write

GRID = torch.arange(12.0).reshape(3, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 2, bias=False))


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(GRID).square().sum().backward()
        optimizer.step()
    return optimizer


def found(*arguments, **options):
    return [(each.kind, each.parameter) for each in audit_optimizers(*arguments, **options)]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: GRID.clone().requires_grad_().T * 1, GRID.T),
        (lambda: GRID[:1].expand(2, 4), GRID[[0, 0]]),
        (lambda: GRID.bfloat16() * 2.0**100, GRID * 2.0**100),
        (lambda: GRID.to(torch.float8_e4m3fn), GRID),
        (lambda: (GRID * 1j).conj(), GRID * -1j),
        (lambda: (GRID * 1j).to(torch.complex32), GRID * 1j),
        (lambda: GRID.to_sparse(), GRID),
        (lambda: GRID.to_sparse_csr(), GRID),
        (lambda: torch.quantize_per_tensor(GRID, 0.5, 0, torch.qint8), GRID),
        (lambda: torch.tensor([2**53 + 1]), torch.tensor([2**53 + 1])),
        (lambda: torch.tensor(0.5, dtype=torch.bfloat16), torch.tensor(0.5)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_of_any_kind_is_stored_exactly(tmp_path, make, expected):
    assert np.array_equal(stored(tmp_path, make()), expected.numpy())


def test_views_of_one_storage_are_stored_as_they_were_at_the_call(tmp_path):
    live = GRID.clone()
    a = [(0, {"all": live, "same": live, "row": live[1]}), lambda _: live.zero_()]
    assert diff(tmp_path, a, [(0, {"all": GRID, "same": GRID, "row": GRID[1]})]).ok


def test_a_ragged_tensor_is_a_list_and_a_tensor_without_data_is_refused(tmp_path):
    rows = [GRID[0], GRID[1, :2]]
    assert diff_values(tmp_path, torch.nested.nested_tensor(rows, layout=torch.jagged), rows).ok
    with pytest.raises(RunError, match="`x` cannot be stored"):
        write(tmp_path, (0, {"x": GRID.to("meta")}))


def test_state_loaded_in_another_order_shows_by_parameter_name(tmp_path):
    model = nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2)})
    old = optim.Adam([("a", model.a), ("b", model.b)])
    (model.a.sum() + 100 * model.b.sum()).backward()
    old.step()
    new = optim.Adam([("b", model.b), ("a", model.a)])
    new.load_state_dict(old.state_dict())
    result = diff(tmp_path, *([snap(model=model, optimizers=[each])] for each in (old, new)))
    assert set(keys(result.mismatched)) == {
        "a.exp_avg",
        "a.exp_avg_sq",
        "b.exp_avg",
        "b.exp_avg_sq",
    }
    assert "paired by position" not in str(result)
    unnamed = diff(tmp_path, [snap(optimizers=old)], [snap(optimizers=new)])
    assert "#0.exp_avg" in unnamed.matched and "paired by position" in str(unnamed)


def test_a_large_step_count_is_exact_although_torch_keeps_a_float(tmp_path):
    def at(count):
        model = network()
        optimizer = train(model, optim.Adam(model.parameters()))
        optimizer.state[model[0].bias]["step"].fill_(count)
        return [snap(model=model, optimizers=optimizer)]

    assert keys(diff(tmp_path, at(200_000), at(200_001)).mismatched) == ["0.bias.step"]


def test_small_second_moments_differ_although_rounding_does_not(tmp_path):
    def trained(order=1, lost=False):
        model = network()
        optimizer = optim.Adam(model.parameters())
        (1e-3 * model(GRID.flip(0) if order < 0 else GRID).square().mean()).backward()
        optimizer.step()
        moment = optimizer.state[model[2].weight]["exp_avg_sq"]
        assert 0 < moment.max() < 1e-6
        if lost:
            moment.zero_()
        return [snap(model=model, optimizers=optimizer)]

    assert keys(diff(tmp_path, trained(), trained(lost=True)).mismatched) == ["2.weight.exp_avg_sq"]
    assert diff(tmp_path, trained(), trained(lost=True), atol=1e-3).ok
    assert diff(tmp_path, trained(), trained(order=-1)).ok


def test_a_run_of_release_0_2_0_opens_whole_and_matches_the_same_program(tmp_path):
    released = Path(__file__).with_name("release-0.2.0")
    result = compare_runs(released, sample_program.record(tmp_path))
    assert result.ok, str(result)
    lines = map(json.loads, (released / "rank-0.jsonl").read_text().splitlines())
    stored_values = sum(len(line.get("values", ())) for line in lines)
    assert result.compared == stored_values + 1  # and the fact that a snapshot was taken


def test_a_generator_is_compared_by_its_state(tmp_path):
    same, again, other = (torch.Generator().manual_seed(seed) for seed in (0, 0, 1))
    assert diff_values(tmp_path, same, again).ok
    assert not diff_values(tmp_path, same, other).ok


def test_the_order_of_parameters_groups_and_optimizers_makes_no_difference(tmp_path):
    def snapshot(order):
        model = network()
        groups = [{"params": [*model[i].parameters()][::order], "lr": 0.1 + i} for i in (0, 1)]
        both = [optim.Adam(groups[::order]), optim.SGD(model[2].parameters(), momentum=0.9)]
        return [snap(model=model, optimizers=[train(model, each) for each in both][::order])]

    result = diff(tmp_path, snapshot(1), snapshot(-1))
    assert result.ok and {"0.bias.exp_avg", "2.weight.momentum_buffer"} <= set(result.matched)


def test_a_snapshot_sees_classes_options_schedulers_buffers_and_the_random_state(tmp_path):
    def snapshot(cls=optim.Adam, eps=1e-8, link=lr_scheduler.StepLR, mean=0, seed=0):
        def take(recorder):
            model = nn.BatchNorm1d(2)
            model.running_mean += mean
            optimizer = cls(model.parameters(), weight_decay=0, eps=eps)
            chain = lr_scheduler.ChainedScheduler([link(optimizer, 1)])
            torch.manual_seed(seed)
            recorder.snapshot("s", model=model, optimizers=optimizer, schedulers=[chain])

        return [take]

    def changed(**change):
        result = diff(tmp_path, snapshot(), snapshot(**change))
        return {f"{each.section}:{each.key}" for each in result.mismatched}

    assert changed() == set()
    assert "optimizers:[0].class" in changed(cls=optim.AdamW)
    assert changed(eps=1e-7) == {"optimizers:[0].defaults.eps", "optimizers:[0].groups.bias.eps"}
    assert "schedulers:[0]._schedulers[0].class" in changed(link=lr_scheduler.ExponentialLR)
    assert changed(mean=1) == {"parameters:running_mean"}
    assert changed(seed=1) == {"random:torch"}


def test_wrappers_do_not_change_the_names(tmp_path):
    model = network()
    optimizer = train(model, optim.Adam(model.parameters()))
    fabric = Fabric(accelerator="cpu")
    plain = [snap(model=model, optimizers=optimizer)]
    for wrapped, proxy in (
        (torch.compile(model, backend="eager"), pl.core.optimizer.LightningOptimizer(optimizer)),
        (nn.DataParallel(model), optimizer),
        (checkpoint_wrapper(model), optimizer),
        fabric.setup(model, optimizer),
    ):
        assert diff(tmp_path, plain, [snap(model=wrapped, optimizers=proxy)]).ok
        assert found(wrapped, proxy) == []


def test_a_wrapped_scheduler_goes_by_its_own_class(tmp_path):
    optimizer = optim.SGD(network().parameters())
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    wrapped = AcceleratedScheduler(scheduler, optimizer)
    assert diff(tmp_path, [snap(schedulers=scheduler)], [snap(schedulers=wrapped)]).ok


def test_a_resume_that_restarts_the_random_stream_is_found(tmp_path):
    class Net(HookLogMixin, pl.LightningModule):
        def __init__(self, recorder):
            super().__init__()
            self.w = nn.Parameter(torch.ones(()))
            self.recorder, self.hooklog_sinks = recorder, [recorder]

        def on_train_epoch_start(self):
            label = f"epoch {self.current_epoch}"
            self.recorder.snapshot(label, model=self, optimizers=self.optimizers())

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := (self.w * batch).square().mean())
            return loss

        def configure_optimizers(self):
            return optim.Adam(self.parameters())

    def fit(recorder, epochs, checkpoint=None):
        pl.seed_everything(0, verbose=False)
        trainer = pl.Trainer(
            max_epochs=epochs,
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=False,
            default_root_dir=tmp_path,
        )
        loader = torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2, shuffle=True)
        trainer.fit(copy.deepcopy(Net(recorder)), loader, ckpt_path=checkpoint)
        return trainer.checkpoint_callback.best_model_path

    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that they are removed again
            patch.setenv(name, "0")
        with RunRecorder(tmp_path / "straight") as recorder:
            fit(recorder, 2)
        with RunRecorder(tmp_path / "resumed") as recorder:
            fit(recorder, 2, fit(recorder, 1))
    result = compare_runs(tmp_path / "straight", tmp_path / "resumed")
    assert (result.first_divergence.step, result.first_divergence.key) == (4, "loss")
    assert str(result).splitlines()[1] == (
        "First unequal snapshot `epoch 1` (after step 3): random state"
    )


def test_the_example_holds_adam_to_its_reference_and_finds_the_planted_error(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "adam_reference.py")
    sound, planted = example["main"](tmp_path)
    assert sound.ok and sound.compared == 3 * example["STEPS"]
    assert (planted.first_divergence.step, planted.first_divergence.key) == (2, "exp_avg_sq")


CLASSES = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_the_table_agrees_with_the_real_optimizer(cls):
    name = f"torch.{cls.__name__}"
    slots, seen = OptimizerTable()[name], set()
    switches = {"amsgrad": True, "momentum": 0.9, "centered": True, "foreach": True, "fused": True}
    accepted = inspect.signature(cls).parameters
    for options in [{}, *({key: value} for key, value in switches.items() if key in accepted)]:
        shapes = [(5, 7)] if cls is optim.Muon else [(5, 7), (), (5,), (3, 5, 7)]
        shapes = [shape for shape in shapes if shape or cls is not optim.SparseAdam]
        model = nn.ParameterList(torch.rand(shape) + 1 for shape in shapes)
        optimizer = cls(model.parameters(), **options)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := sum(each.pow(4).sum() for each in model)).backward()
            for each in model if cls is optim.SparseAdam else ():
                each.grad = each.grad.to_sparse()
            return loss.detach()

        assert found(model, optimizer) == []
        for _ in range(3):
            optimizer.step(closure)
        assert found(model, optimizer) == []
        for parameter, state in optimizer.state.items():
            for slot, value in state.items():
                seen.add(slot)
                assert slots[slot].when is None or optimizer.defaults[slots[slot].when]
                shape = state_shape(name, slot, parameter.shape)
                assert shape is None or shape == getattr(value, "shape", ())
    assert seen == set(slots)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_loading_its_own_state_does_not_change_an_optimizer(tmp_path, cls):
    model = nn.Linear(2, 2, bias=False)
    saved, loaded = cls(model.parameters()), cls(model.parameters())
    loaded.load_state_dict(saved.state_dict())
    assert diff(tmp_path, *([snap(model=model, optimizers=each)] for each in (saved, loaded))).ok


def test_a_parameter_in_no_optimizer_or_in_two_is_named():
    model = network()
    model[0].bias.requires_grad_(False)
    both = [optim.SGD([model[0].weight, *model[1].parameters()]), optim.Adam([model[1].weight])]
    assert found(model, both) == [("two_optimizers", "1.weight"), ("no_optimizer", "2.weight")]
    assert found(model, both, ignore=["two_optimizers"]) == [("no_optimizer", "2.weight")]
    assert not any(each.state for each in both)


@pytest.mark.parametrize(
    "copies",
    [
        lambda model: [nn.utils.parameters_to_vector(model.parameters()).detach()],
        lambda model: [nn.Parameter(nn.utils.parameters_to_vector(model.parameters())[:9])],
        lambda model: [parameter.detach().clone() for parameter in model.parameters()],
        lambda model: [
            model[2].weight,
            *(each.detach().clone() for each in model[:2].parameters()),
        ],
    ],
    ids=["flat", "flat shard", "master weights", "some master weights"],
)
def test_an_optimizer_that_trains_copies_is_unchecked(copies):
    model = network()
    optimizer = optim.AdamW(tensors := copies(model))
    for tensor in tensors:
        tensor.grad = torch.ones_like(tensor)
    optimizer.step()
    assert found(model, optimizer, steps=1, lr={"0.*": 1, "*": 2}) == [("unchecked", None)]
    assert ("expected_steps", None) in found(model, optimizer, steps=2)
    assert "Trained through copies" in describe_optimizers(model, optimizer)


def test_the_optimizer_of_another_model_or_of_one_number_is_not_taken_for_copies():
    model = network()
    for other in (network().parameters(), [torch.zeros(1, requires_grad=True)]):
        assert [kind for kind, _ in found(model, optim.Adam(other))] == ["no_optimizer"] * 5


def test_a_vector_from_outside_the_model_does_not_hide_a_forgotten_layer():
    model = network()
    optimizer = optim.Adam([*model[:2].parameters(), nn.Parameter(torch.ones(3))])
    assert found(model, optimizer) == [("no_optimizer", "2.weight")]


def test_state_that_is_in_no_group_between_steps_is_in_a_snapshot(tmp_path):
    def snapshot(gradient):  # as DeepSpeed's ZeRO-3 leaves its optimizer
        optimizer = optim.Adam([flat := torch.zeros(4)])
        flat.grad = torch.full([4], gradient)
        optimizer.step()
        optimizer.param_groups[0]["params"] = []
        return [snap(optimizers=optimizer)]

    assert "#0.exp_avg" in keys(diff(tmp_path, snapshot(1.0), snapshot(-1.0)).mismatched)


def test_tied_and_lazy_parameters_are_no_fault(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyLinear(2))
    model[1].weight = model[0].weight
    optimizer = optim.Adam(model.parameters())
    assert found(model, optimizer) == []
    assert diff(tmp_path, *[[snap(model=model, optimizers=optimizer)]] * 2).ok


def test_missing_and_misshapen_slots_and_a_stray_step_count_are_named():
    model = network()
    optimizer = train(model, optim.Adam(model.parameters()))
    del optimizer.state[model[0].weight]["exp_avg"], optimizer.state[model[0].bias]
    optimizer.state[model[1].weight]["exp_avg_sq"] = torch.zeros(4)
    optimizer.state[model[2].weight]["step"] += 5
    before = copy.deepcopy(optimizer.state_dict())
    assert found(model, optimizer) == [
        ("missing_slot", "0.weight"),
        ("missing_slot", "0.bias"),
        ("misshapen_slot", "1.weight"),
        ("step_count", "2.weight"),
    ]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])
    for plain in (7, 7.0):
        optimizer.state[model[2].weight]["step"] = plain
        assert ("step_count", "2.weight") in found(model, optimizer)


def test_a_parameter_that_the_loss_does_not_reach_needs_no_state():
    model = nn.ModuleDict({"used": network(), "pooler": nn.Linear(2, 2, bias=False)})
    optimizer = train(model.used, optim.Adam(model.parameters()))
    assert found(model, optimizer, steps=2) == []
    optimizer.zero_grad()  # now it looks like state that was lost
    assert found(model, optimizer) == [("missing_slot", "pooler.weight")]


def test_embeddings_and_lone_vectors_need_no_decay():
    model = nn.ModuleDict({"tokens": nn.Embedding(4, 2), "head": nn.Linear(2, 2)})
    model.layer_scale = nn.Parameter(torch.ones(2))
    optimizer = optim.Adam(model.parameters())
    assert found(model, optimizer, decay=True) == [("expected_decay", "head.weight")]


def test_an_option_of_one_group_switches_a_slot_on_for_that_group():
    model = network()
    groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters()}]
    optimizer = train(model, optim.Adam(groups))
    optimizer.param_groups[1]["amsgrad"] = True
    [finding] = audit_optimizers(model, optimizer)
    assert str(finding).startswith("missing_slot: `2.weight` has no `max_exp_avg_sq` in torch.Adam")


def test_decay_is_named_on_biases_and_normalisation_layers_alone():
    class LlamaRMSNorm(nn.Module):
        def __init__(self, *shape):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(shape))

    class WeightNormLinear(nn.Linear):
        pass

    model = nn.ModuleDict(
        {
            "attention": nn.MultiheadAttention(4, 1),
            "rnn": nn.RNN(2, 2),
            "own": LlamaRMSNorm(4),
            "wide": nn.LayerNorm((2, 2), bias=False),
            "batch": nn.BatchNorm2d(2),
            "normal": WeightNormLinear(2, 2, bias=False),
            "position_bias": nn.Embedding(2, 2),
            "prelu": nn.PReLU(),
        }
    )
    assert [name for _, name in found(model, optim.AdamW(model.parameters()))] == [
        "attention.in_proj_bias",
        "attention.out_proj.bias",
        "rnn.bias_ih_l0",
        "rnn.bias_hh_l0",
        "own.weight",
        "wide.weight",
        "batch.weight",
        "batch.bias",
    ]


def test_the_set_up_is_held_to_expectations_on_request():
    model = network()
    groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": 0.1}]
    optimizer = optim.Adam(groups)
    assert found(model, optimizer, steps=0) == []
    assert found(model, optimizer, steps=2) == [("expected_steps", None)]
    train(model, optimizer)
    assert found(model, optimizer, steps=2, lr={"2.*": 0.1, "*": 1e-3}) == []
    assert found(model, optimizer, steps=3) == [("expected_steps", None)]
    assert found(model, optimizer, lr=1e-3) == [("expected_lr", "2.weight")]
    assert found(model, optimizer, lr={"head.*": 0.1}) == [("expected_lr", None)]
    assert found(model, optimizer, decay=True) == [
        ("expected_decay", "0.weight"),
        ("expected_decay", "2.weight"),
    ]
    assert found(model, optim.SGD(model.parameters()), steps=2) == [("unchecked", None)]


def test_a_users_optimizer_is_unchecked_until_it_is_registered():
    class Adam(optim.Adam):
        pass

    model, table = network(), OptimizerTable()
    optimizer = train(model, Adam(model.parameters()))
    assert found(model, optimizer) == [("unchecked", None)]
    table.register(Adam, table["torch.Adam"])
    assert found(model, optimizer, table=table) == []
    table.register("Adam", {"exp_avg": "scalar"}, replace=True)
    assert {kind for kind, _ in found(model, optimizer, table=table)} == {"misshapen_slot"}


def test_wrong_arguments_are_refused():
    model = network()
    for call, words in (
        (lambda: found(model.parameters(), []), "model must be .* got generator"),
        (lambda: found(model, [model]), "Keras optimizer, got Sequential"),
        (lambda: found(model, [], ignore=["step_counts"]), "Did you mean `step_count`"),
        (lambda: found(model, [], lr={"*": "1e-3"}), "lr must be a number"),
        (lambda: found(model, [], table={}), "OptimizerTable, got dict"),
    ):
        with pytest.raises(OptimizerError, match=words):
            call()


def test_the_summary_shows_each_group_and_what_is_left_out():
    model = network()
    model[0].bias.requires_grad_(False)
    groups = [{"params": model[0].parameters()}, {"params": [model[2].weight], "weight_decay": 0}]
    assert describe_optimizers(model, optim.AdamW(groups)).splitlines() == [
        "torch.AdamW",
        "  group 0: lr 0.001, decay 0.01, 15 elements",
        "    0.weight (3, 4)",
        "    0.bias (3,) frozen",
        "  group 1: lr 0.001, decay 0, 6 elements",
        "    2.weight (2, 3)",
        "In no optimizer",
        "    1.weight (3,)",
        "    1.bias (3,)",
    ]
