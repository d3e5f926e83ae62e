import pickle
import random
import re
import shutil
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import GradientAccumulationPlugin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hooklog import HookLogWarning, InvalidLogError, LogbookStateError, Registry, Stage
from hooklog.adapters._padding import tell_of_repeats
from hooklog.adapters.accelerate import attach
from tests.adapters.accelerate_kit import (
    Tracker,
    fresh_state,
    loader,
    resume_from_each_batch,
    start,
    train,
)
from tests.sinks.wandb_files import charts

STORED = Path(__file__).with_name("stored-0.2.0") / "accelerate"


@pytest.fixture(autouse=True)
def _fresh_state():
    with fresh_state():
        yield


def test_early_values_tensors_and_numpy_numbers_all_reach_tensorboard(tmp_path):
    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    book = attach(accelerator)
    with book.hook("train_step"):
        book.log("early", 1.0)
        book.end_step()
        accelerator.init_trackers("run")
        book.log_dict({"float": 1.0, "tensor": torch.tensor(1.0), "numpy": np.float32(1)})
    accelerator.end_training()
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    steps = {key: [p.step for p in events.Scalars(key)] for key in events.Tags()["scalars"]}
    assert steps == {"early": [0], "float": [1], "tensor": [1], "numpy": [1]}


def test_wandb_keeps_the_logbooks_values_and_the_scripts_own(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    other = Tracker()
    accelerator = Accelerator(cpu=True, log_with=["wandb", other])
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    accelerator.init_trackers("run", init_kwargs={"wandb": {"settings": settings}})
    book, completed = attach(accelerator), iter(range(1, 9))
    for _ in range(2):
        batches = loader(accelerator)
        train(accelerator, book, batches, lambda _: accelerator.log({"lr": 1}, next(completed)))
        with book.epoch("eval"):
            book.log("score", 0.5, hook="eval_step")
    accelerator.end_training()
    wandb.teardown()
    assert other.series("x_epoch") == [(3, 3.5), (7, 3.5)]
    assert charts(tmp_path) == {
        key: other.series(key) for key in ("x_step", "x_epoch", "eval/score", "lr")
    }


def test_trackers_that_never_start_give_a_warning():
    book = attach(Accelerator(cpu=True, log_with=Tracker()))
    book.summary("score", 1)
    with pytest.warns(HookLogWarning, match="`score` .* reached no tracker"):
        book.close()


def test_without_trackers_the_sinks_still_hear():
    accelerator, records = Accelerator(cpu=True), []
    with attach(accelerator, sinks=[records.append]) as book:
        train(accelerator, book, loader(accelerator))
    assert records[-1].values == {"x_epoch": 3.5}


def test_steps_follow_gradient_accumulation():
    accelerator, tracker = start(gradient_accumulation_steps=3)
    train(accelerator, attach(accelerator), loader(accelerator))
    assert tracker.series("x_step") == [(0, 2.5), (1, 6.5)]
    assert tracker.series("x_epoch") == [(1, 3.5)]


def test_an_accumulation_that_runs_across_an_epochs_end_is_one_step():
    plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
    accelerator, tracker = start(gradient_accumulation_plugin=plugin)
    book = attach(accelerator)
    for _ in range(3):
        train(accelerator, book, loader(accelerator, rows=6))
    accelerator.end_training()
    assert tracker.series("x_step") == [(0, 1.5), (1, 2.5), (2, 3.5), (3, 1.5), (4, 4.5)]
    assert tracker.series("x_epoch") == [(0, 2.5), (2, 2.5), (3, 2.5)]


def test_with_stages_the_hooks_mark_the_epochs_and_the_optimizers_steps():
    stage = Stage(begin="start", step="batch", end="finish")
    accelerator, tracker = start(gradient_accumulation_steps=3)
    book = attach(accelerator, registry=Registry.from_stages({"train": stage}))
    with book.hook("start"):
        pass
    for batch in loader(accelerator):
        with accelerator.accumulate(), book.hook("batch"):
            book.log("x", batch.mean(), on_epoch=True)
    with book.hook("finish"):
        assert book.read("x_epoch").value == 3.5
    assert tracker.series("x_step") == [(0, 2.5), (1, 6.5)]


@pytest.mark.parametrize(("done", "first_epoch"), [(2, 0), (4, 0), (4, 1)])
def test_with_stages_a_checkpoint_from_inside_a_hook_resumes(tmp_path, done, first_epoch):
    def run(done, first_epoch):
        (accelerator, _), records = start(), []
        stage = Stage(begin="start", step="batch", end="finish")
        book = attach(
            accelerator, registry=Registry.from_stages({"train": stage}), sinks=[records.append]
        )
        if done:
            accelerator.load_state(tmp_path / str(done))
        for epoch in range(first_epoch, 2):
            with book.hook("start"):
                skipped = max(done - 4 * epoch, 0)
            batches = skip_first_batches(loader(accelerator), skipped) if skipped < 4 else []
            for count, batch in enumerate(batches, 4 * epoch + skipped + 1):
                with accelerator.accumulate(), book.hook("batch"):
                    book.log("x", batch.mean() + 100 * epoch, on_epoch=True)
                    accelerator.save_state(tmp_path / str(count))
            with book.hook("finish"):
                pass
        return records

    assert run(0, 0)[done:] == run(done, first_epoch)


def test_a_pickled_logbook_goes_with_its_accelerator():
    accelerator, tracker = start()
    accelerator, book = pickle.loads(pickle.dumps((accelerator, attach(accelerator))))
    book.summary("score", 1)
    assert (accelerator.trackers[0].rows, tracker.rows) == ([("score", 0, 1)], [])


def test_an_evaluation_in_the_middle_of_an_accumulation_has_its_own_steps():
    accelerator, tracker = start(gradient_accumulation_steps=2)
    book = attach(accelerator)

    def evaluate(index):
        with book.epoch("eval"), book.hook("eval_step"):
            book.log("x", index)
            book.end_step()

    train(accelerator, book, loader(accelerator), lambda index: index == 2 and evaluate(index))
    assert tracker.series("x_step") == [(0, 1.5), (1, 5.5)]
    assert tracker.series("eval/x") == [(0, 2)]


def test_after_end_training_a_value_is_refused_and_a_new_logbook_may_be_attached():
    accelerator, tracker = start()
    book = attach(accelerator)
    with pytest.raises(LogbookStateError, match="has a logbook already"):
        attach(accelerator)
    accelerator.end_training()
    with pytest.raises(LogbookStateError, match="closed"):
        book.summary("late", 1)
    attach(accelerator).summary("next", 1)
    assert tracker.rows == [("next", 0, 1)]


def test_only_an_accelerator_is_taken():
    with pytest.raises(InvalidLogError, match="takes an Accelerator"):
        attach(Accelerator)


def test_an_exception_leaves_no_stale_hook_and_delivers_the_open_step():
    accelerator, tracker = start(gradient_accumulation_steps=2)
    book = attach(accelerator)
    with pytest.raises(ZeroDivisionError):
        train(accelerator, book, loader(accelerator), lambda index: 1 / (index - 2))
    assert book.validator.current is None
    assert tracker.series("x_step") == [(0, 1.5), (1, 4.5)]


@pytest.fixture
def checkpoints(tmp_path):
    """A folder for each batch of one epoch, named by its index."""
    accelerator, _ = start()
    book = attach(accelerator)
    train(
        accelerator, book, loader(accelerator), lambda i: accelerator.save_state(tmp_path / str(i))
    )
    return tmp_path


def test_a_resume_in_mid_epoch_gives_the_mean_over_all_batches(checkpoints):
    accelerator, tracker = start()
    book = attach(accelerator)
    accelerator.load_state(checkpoints / "1")
    train(accelerator, book, skip_first_batches(loader(accelerator), 2))
    assert tracker.series("x_step") == [(2, 4.5), (3, 6.5)]
    assert tracker.series("x_epoch") == [(3, 3.5)]


def test_an_epoch_saved_on_its_last_batch_does_not_run_into_the_next(checkpoints):
    accelerator, tracker = start()
    book = attach(accelerator)
    accelerator.load_state(checkpoints / "3")
    train(accelerator, book, loader(accelerator, rows=2))
    assert tracker.series("x_epoch") == [(3, 3.5), (4, 0.5)]
    assert book.read("x_epoch").epoch == 1


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("before_end_step", [True, False])
@pytest.mark.parametrize("reenter", [True, False])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_checkpoint_at_any_batch_resumes_to_the_uninterrupted_records(
    tmp_path, prepared, before_end_step, reenter, accumulate
):
    options = {"prepared": prepared, "before_end_step": before_end_step, "reenter": reenter}
    pairs = list(resume_from_each_batch(tmp_path, accumulate=accumulate, **options))
    assert len(pairs) == 12
    for resumed, uninterrupted in pairs:
        assert resumed == uninterrupted


@pytest.mark.parametrize("before_end_step", [True, False])
def test_a_window_that_a_checkpoint_interrupts_has_all_its_steps_once(tmp_path, before_end_step):
    options = {"prepared": True, "before_end_step": before_end_step, "reenter": False}
    for resumed, uninterrupted in resume_from_each_batch(tmp_path, window=2, **options):
        assert resumed == uninterrupted


@pytest.mark.parametrize(("by_accelerate", "by_steps"), [(1, 1), (2, 1), (1, 2)])
def test_a_loop_over_steps_resumes_from_any_batch(tmp_path, by_accelerate, by_steps):
    def run(done):
        (accelerator, _), records = start(gradient_accumulation_steps=by_accelerate), []
        book = attach(accelerator, sinks=[records.append])
        if done:
            accelerator.load_state(tmp_path / str(done))
        for epoch in range(done // 4, 2):
            counts = range(max(done, 4 * epoch) + 1, 4 * epoch + 5)
            for count in book.steps(counts, accumulate=by_steps, timing=False):
                with accelerator.accumulate(), book.hook("train_step"):
                    book.log("x", count, on_epoch=True, reduce="sum")
                    book.log("batch", count, on_epoch=True, reduce="max")
                if not done:
                    accelerator.save_state(tmp_path / str(count))
        return records

    whole = run(0)
    for done in range(1, 8):
        first = {"step": done + 1, "epoch": done}
        assert run(done) == [
            it for it in whole if it.values[f"batch_{it.level}"] >= first[it.level]
        ]


def test_a_window_counts_the_optimizers_steps():
    accelerator, tracker = start(gradient_accumulation_steps=2)
    train(accelerator, attach(accelerator, window=2), loader(accelerator, rows=16))
    assert tracker.series("x_step") == [(1, 3.5), (3, 11.5)]


@pytest.mark.parametrize(
    ("name", "first_step"), [("mid-epoch", 2), ("inside-a-step", 1), ("last-batch", 4)]
)
def test_a_checkpoint_of_0_2_0_resumes(tmp_path, name, first_step):
    accelerator, tracker = start()
    accelerator.save_state(tmp_path)
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    book = attach(accelerator)
    accelerator.load_state(tmp_path)
    if name != "last-batch":
        train(accelerator, book, skip_first_batches(loader(accelerator), 2))
    train(accelerator, book, loader(accelerator))
    assert tracker.series("x_step") == list(enumerate([0.5, 2.5, 4.5, 6.5] * 2))[first_step:]
    assert tracker.series("x_epoch") == [(3, 3.5), (7, 3.5)]


def test_a_run_that_resumed_at_an_epochs_end_can_be_resumed_from_its_first_batch(tmp_path):
    def run(done):
        (accelerator, _), records = start(), []
        book = attach(accelerator, sinks=[records.append])
        if done:
            accelerator.load_state(tmp_path / str(done))
        with book.epoch("train"):
            for count, _ in enumerate(skip_first_batches(loader(accelerator), done % 4), done + 1):
                with accelerator.accumulate(), book.hook("train_step"):
                    book.log("count", count, on_epoch=True)
                accelerator.save_state(tmp_path / str(count))
                book.end_step()
        return [(it.epoch, it.values["count_epoch"]) for it in records if it.level == "epoch"]

    assert [run(0), run(4), run(5)] == [[(0, 2.5)], [(0, 2.5), (1, 6.5)], [(1, 6.5)]]


@pytest.mark.parametrize("prepared", [True, False])
def test_an_epoch_that_was_interrupted_after_a_checkpoint_goes_on(tmp_path, prepared):
    def stop(index):
        if index == 1:
            accelerator.save_state(tmp_path)
            raise KeyboardInterrupt

    accelerator, _ = start()
    batches = loader(accelerator) if prepared else torch.arange(8.0).split(2)
    with pytest.raises(KeyboardInterrupt):
        train(accelerator, attach(accelerator), batches, stop)
    with fresh_state():
        accelerator, tracker = start()
        book = attach(accelerator)
        accelerator.load_state(tmp_path)
        book.move_to(epoch=0)
        train(accelerator, book, torch.arange(4.0, 8.0).split(2))
    assert tracker.series("x_epoch") == [(3, 3.5)]


def test_leaving_a_prepared_loader_early_does_not_end_the_saved_epoch(tmp_path):
    accelerator, _ = start()
    book = attach(accelerator)
    with book.epoch("train"):
        for _ in loader(accelerator):
            book.log("x", 1, on_epoch=True, hook="train_step")
            book.end_step()
            accelerator.save_state(tmp_path)
            break
    with fresh_state():
        accelerator, tracker = start()
        book = attach(accelerator)
        accelerator.load_state(tmp_path)
        train(accelerator, book, [torch.tensor([3.0])])
    assert tracker.series("x_epoch") == [(1, 2.0)]


@pytest.mark.parametrize(("epoch", "means"), [(0, [3.5]), (1, [1.5, 5.5]), (None, [3.5])])
def test_where_no_loader_tells_the_loop_says_in_which_epoch_it_goes_on(tmp_path, epoch, means):
    accelerator, _ = start()
    book, batches = attach(accelerator), torch.arange(8.0).split(2)
    saved = {}

    def save(index):
        accelerator.save_state(tmp_path)
        saved.update((path, path.read_bytes()) for path in tmp_path.iterdir())

    train(accelerator, book, batches[:2], save)
    accelerator.end_training()
    assert {path: path.read_bytes() for path in saved} == saved

    accelerator, tracker = start()
    book = attach(accelerator)
    accelerator.load_state(tmp_path)
    book.move_to(epoch=epoch)
    with pytest.warns(HookLogWarning, match="No loader told") if epoch is None else nullcontext():
        train(accelerator, book, batches[2:])
    assert [mean for _, mean in tracker.series("x_epoch")] == means


def test_a_part_of_an_evaluation_is_left_out_with_a_warning(tmp_path):
    accelerator, _ = start()
    book = attach(accelerator)
    with book.epoch("eval"):
        book.log("x", 1, hook="eval_step")
        accelerator.save_state(tmp_path)
    accelerator, tracker = start()
    book = attach(accelerator)
    with pytest.warns(HookLogWarning, match="in an epoch of `eval`"):
        accelerator.load_state(tmp_path)
    with book.epoch("eval"):
        book.log("x", 3, hook="eval_step")
    assert tracker.series("eval/x") == [(0, 3)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class SizedStream(Stream):
    def __len__(self):
        return self.size


@pytest.mark.parametrize("dataset", [range, SizedStream, Stream])
@pytest.mark.parametrize("split_batches", [False, True])
@pytest.mark.parametrize(("size", "drop_last"), [(9, False), (16, False), (9, True)])
def test_the_warning_counts_the_samples_that_the_ranks_repeat(
    dataset, split_batches, size, drop_last
):
    accelerator, _ = start()
    plain = torch.utils.data.DataLoader(dataset(size), batch_size=4, drop_last=drop_last)
    shards = [
        prepare_data_loader(plain, None, 2, rank, split_batches=split_batches) for rank in (0, 1)
    ]
    samples = [int(sample) for shard in shards for batch in shard for sample in batch]
    count = len(samples) - len(set(samples))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        tell_of_repeats(attach(accelerator), shards[0])
    wanted = [f"repeats {count} samples"] if count else []
    if dataset is Stream and not drop_last:
        wanted = [f"may repeat up to {3 if split_batches else 7} samples"]
    assert [re.search("loader (.*) to even", str(it.message))[1] for it in told] == wanted


def test_a_prepared_loader_pickles_without_hooklog():
    accelerator, _ = start()
    earlier = loader(accelerator)
    assert accelerator._dataloaders == [earlier]  # the one private name that the adapter needs
    attach(accelerator)
    for batches in (earlier, loader(accelerator)):
        pickled = pickle.dumps(batches)
        assert b"hooklog" not in pickled
        assert torch.cat(list(pickle.loads(pickled))).tolist() == list(range(8))


def test_earlier_patches_on_the_accelerator_stay_in_force(tmp_path):
    def patch(name, method, *args):
        called.append(name)
        return method(*args)

    accelerator, called = Accelerator(cpu=True, log_with=Tracker()), []
    calls = {"init_trackers": ["run"], "save_state": [tmp_path], "load_state": [tmp_path]}
    calls["end_training"] = []
    for name in calls:
        setattr(accelerator, name, partial(patch, name, getattr(accelerator, name)))
    attach(accelerator).summary("score", 1)
    for name, arguments in calls.items():
        getattr(accelerator, name)(*arguments)
    assert called == list(calls)
    assert accelerator.trackers[0].rows == [("score", 0, 1)]


def test_loading_the_best_weights_does_not_turn_the_steps_back(checkpoints):
    accelerator, tracker = start()
    book = attach(accelerator)
    train(accelerator, book, loader(accelerator))
    accelerator.load_state(checkpoints / "0")
    book.summary("best", 1)
    assert tracker.series("best") == [(3, 1)]


def test_checkpoints_load_with_and_without_hooklog(checkpoints):
    def saved_weight_comes_back(saver, reader):
        folder = checkpoints / "weights"
        saved, loaded = (each.prepare(torch.nn.Linear(1, 1)) for each in (saver, reader))
        saver.save_state(folder)
        reader.load_state(folder)
        return torch.equal(saved.weight, loaded.weight)

    plain, adapted = start()[0], start()[0]
    attach(adapted)
    assert saved_weight_comes_back(plain, adapted)
    assert saved_weight_comes_back(adapted, plain)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2}', '{"format": 1, "epoch_is_over": 0, "logbook": 1}']
)
@pytest.mark.parametrize("name", ["hooklog_0_of_1.json", "hooklog_0_of_2.json"])
def test_a_damaged_file_is_a_typed_error(checkpoints, name, text):
    (checkpoints / "0" / "hooklog_0_of_1.json").unlink()
    (checkpoints / "0" / name).write_text(text)
    accelerator, _ = start()
    attach(accelerator)
    with pytest.raises(LogbookStateError):
        accelerator.load_state(checkpoints / "0")


def outcome(seed, folder, mode):
    """A random loop, run `plain`, `attached` with nothing logged, or `logging` a diagnostic."""
    rng, seen = random.Random(seed), []
    torch.manual_seed(seed)
    trackers = [Tracker() for _ in range(rng.randrange(3))]
    accelerator = Accelerator(
        cpu=True,
        log_with=[*trackers, *rng.choice([[], ["tensorboard"]])],
        project_dir=folder / mode,
        gradient_accumulation_steps=rng.choice([1, 3]),
    )
    book = None if mode == "plain" else attach(accelerator)
    net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(1, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    data = torch.utils.data.DataLoader(torch.rand(10, 1), batch_size=2, shuffle=True)
    net, optimizer, scheduler, data = accelerator.prepare(net, optimizer, scheduler, data)
    accelerator.init_trackers("run")
    for n in range(rng.randrange(3)):
        accelerator.register_save_state_pre_hook(lambda m, w, _, n=n: seen.append((n, len(w))))
        accelerator.register_load_state_pre_hook(lambda m, _, n=n: seen.append((n, len(m))))
    saved = accelerator.save_state(folder / mode / "state")
    actions = [
        lambda: accelerator.save_state(saved) == saved,
        lambda: accelerator.load_state(saved),
        lambda: accelerator.log({"own": loss.item()}, step=len(seen)),
        lambda: (accelerator.step, accelerator.sync_gradients, scheduler.get_last_lr()),
    ]
    for _ in range(2):
        if book:
            book.begin_epoch()
        for batch in data:
            with accelerator.accumulate(net):
                loss = net(batch).square().mean()
                if mode == "logging":
                    book.log("diagnostic", loss, on_epoch=True, hook="train_step")
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if book:
                book.end_step()
            seen.append(rng.choice(actions)())
        if book:
            book.end_epoch()
    accelerator.end_training()
    rows = [[row for row in tracker.rows if "diagnostic" not in row[0]] for tracker in trackers]
    return [weight.tolist() for weight in net.parameters()], torch.rand(()).item(), seen, rows


@pytest.mark.parametrize("seed", range(6))
def test_neither_the_logbook_nor_a_diagnostic_changes_a_run(tmp_path, seed):
    outcomes = []
    for mode in ("plain", "attached", "logging"):
        with fresh_state():
            outcomes.append(outcome(seed, tmp_path, mode))
    assert outcomes == outcomes[:1] * 3
