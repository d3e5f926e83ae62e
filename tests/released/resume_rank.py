"""One of two ranks: resumes from its own stored state, and prints the epoch's mean."""

import sys

import torch.distributed

from tests.released.programs import plain_book, stored

if __name__ == "__main__":
    rank, store = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for name in (f"rank-{rank}-of-2", "two-ranks-synced"):
        with plain_book([]) as book:
            book.load_state_dict(stored(f"logbook/{name}.json"))
            with book.epoch("train"):
                book.log("x", 7.0 + 2 * rank, on_epoch=True, hook="training_step")
                book.end_step()
            print(book.read("x_epoch").value)
    torch.distributed.destroy_process_group()
