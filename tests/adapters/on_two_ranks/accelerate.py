import contextlib
import io
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from hooklog.adapters.accelerate import attach
from tests.adapters import accelerate_kit as kit


@kit.fresh_state()
def check_means_and_rows_also_after_a_resume(rank, folder):
    def save(index):
        if index == 0:
            accelerator.save_state(folder / "all")
        elif rank == 0:
            accelerator.save_state(folder / "first")

    accelerator, tracker = kit.start()
    book = attach(accelerator)
    kit.train(accelerator, book, kit.loader(accelerator), save)
    assert book.read("x_epoch").value == 3.5
    assert tracker.series("x_step") == ([] if rank else [(0, 1.5), (1, 5.5)])
    assert tracker.series("x_epoch") == ([] if rank else [(1, 3.5)])

    accelerator, _ = kit.start()
    book = attach(accelerator)
    accelerator.load_state(folder / "all")
    kit.train(accelerator, book, accelerator.skip_first_batches(kit.loader(accelerator), 1))
    assert book.read("x_epoch").value == 3.5


@kit.fresh_state()
def check_padding_is_told_of_before_the_first_batch_and_gather_for_metrics_drops_it(rank, folder):
    accelerator, _ = kit.start()
    book = attach(accelerator)
    with book.epoch("eval"), book.hook("eval_step"), pytest.warns(match=r"\b3\b") as told:
        for batch in kit.loader(accelerator, rows=5):
            assert len(told) == 1
            real = accelerator.gather_for_metrics(batch)
            book.log("padded", batch.mean(), weight=len(batch))
            book.log("real", real.mean(), weight=len(real))
    assert (book.read("padded").value, book.read("real").value) == (1.625, 2)


@kit.fresh_state()
def check_so_is_the_padding_of_a_loader_that_the_first_rank_dispatches(rank, folder):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(5.0))

        def __len__(self):
            return 5

    accelerator, _ = kit.start()
    book = attach(accelerator)
    with book.epoch("eval"), pytest.warns(match="repeats 1 sample"):
        list(accelerator.prepare(DataLoader(Stream(), batch_size=2)))


@kit.fresh_state()
def check_values_are_reduced_over_the_given_group_alone(rank, folder):
    accelerator, _ = kit.start()
    book = attach(accelerator, group=[dist.new_group([member]) for member in range(2)][rank])
    kit.train(accelerator, book, kit.loader(accelerator))
    assert book.read("x_epoch").value == [2.5, 4.5][rank]


@kit.fresh_state()
def check_a_checkpoint_at_any_batch_resumes_to_the_uninterrupted_records(rank, folder):
    for plain in (True, False):
        options = {"prepared": plain, "before_end_step": plain, "reenter": not plain}
        for resumed, uninterrupted in kit.resume_from_each_batch(folder / str(plain), **options):
            assert resumed == uninterrupted
            assert uninterrupted or rank


@kit.fresh_state()
def check_the_example_learns_and_counts_each_image_once(rank, folder):
    warnings.filterwarnings("ignore", "This evaluation's loader repeats")
    sys.argv = ["example", "--cpu"]
    example = Path(__file__).parents[3] / "examples" / "accelerate_digits.py"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(example), run_name="__main__")
    if rank == 0:
        accuracy, images = re.findall(r"accuracy (\S+) on (\d+) images", output.getvalue())[-1]
        assert float(accuracy) > 0.85
        assert images == "297"
