import numpy as np
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hooklog import HookLogWarning, InvalidLogError, LogbookStateError
from hooklog.adapters.accelerate import attach
from tests.adapters.accelerate_kit import Tracker, fresh_state, loader, start, train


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
