"""A character-level language model of Python's own manual, in a plain loop with no epochs.

python examples/char_lm.py FOLDER
torchrun --nproc-per-node 2 examples/char_lm.py FOLDER

One rank or two give the same curves, in FOLDER/records.jsonl. Kill it at any time and run it again,
on either number: it resumes from its checkpoint, and the file goes on as if it had not stopped.
"""

import argparse
import math
import os
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

from hooklog import Logbook
from hooklog.sinks import ConsoleSink, JsonlSink

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=2000, help="if it does not stop earlier")
parser.add_argument("--eval-every", type=int, default=50)
parser.add_argument("--save-every", type=int, default=30)
parser.add_argument("--patience", type=int, default=2, help="evaluations with no improvement")
parser.add_argument("--lr", type=float, default=0.02)
args = parser.parse_args()

BATCHES_IN_A_STEP, BATCH, PAD = 4, 8, 0
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

# The lines differ in length, so batches differ in their number of tokens.
text = "\n".join(topics.values()).encode("ascii", "ignore")
lines = sorted({line.strip()[:64] for line in text.splitlines() if len(line.strip()) > 8})
random.Random(0).shuffle(lines)
val_lines, train_lines = lines[:101], lines[101:]


def count_tokens(batch):
    return sum(len(line) - 1 for line in batch)


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, 16)
        self.rnn = nn.GRU(16, 64, batch_first=True)
        self.head = nn.Linear(64, 128)

    def forward(self, batch):
        """The mean loss of predicting each next character."""
        rows = [torch.tensor(list(line)) for line in batch]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
        scores = self.head(self.rnn(self.embed(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(scores.mT, tokens[:, 1:], ignore_index=PAD)


def train_step(step):
    chosen = random.Random(step).sample(train_lines, BATCHES_IN_A_STEP * BATCH)
    for number in range(rank, BATCHES_IN_A_STEP, ranks):
        batch = chosen[number::BATCHES_IN_A_STEP]
        loss, tokens = parallel_model(batch), count_tokens(batch)
        (loss * tokens * ranks / count_tokens(chosen)).backward()
        book.log("loss", loss, weight=tokens)
        book.log("tokens", tokens, reduce="sum")
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    book.log("grad_norm", norm, sync=False)  # it is the same on all ranks
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def evaluate():
    batches = [val_lines[start : start + 32] for start in range(0, len(val_lines), 32)]
    for batch in book.steps(batches[rank::ranks], "val"):
        book.log("loss", model(batch), weight=count_tokens(batch))


def save(next_step):
    state = {"next_step": next_step, "book": book.state_dict(sync=True)}
    if rank == 0:
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, unfinished := checkpoint.with_suffix(".tmp"))
        unfinished.replace(checkpoint)


def resume():
    state = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    book.load_state_dict(state["book"])
    return state["next_step"]


torch.manual_seed(0)
model = parallel_model = CharModel()
if ranks > 1:
    dist.init_process_group("gloo")
    parallel_model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
args.folder.mkdir(parents=True, exist_ok=True)
checkpoint = args.folder / "checkpoint.pt"

with Logbook(sinks=[ConsoleSink(), JsonlSink(args.folder / "records.jsonl")]) as book:
    book.derive("perplexity", math.exp, "loss")
    val_loss = book.monitor("loss", stage="val", patience=args.patience)
    first_step = resume() if checkpoint.exists() else 0
    for step in book.steps(range(first_step, args.steps)):
        train_step(step)
        if (step + 1) % args.eval_every == 0:
            evaluate()
            if val_loss.should_stop:
                break
        if (step + 1) % args.save_every == 0:
            save(step + 1)
    if val_loss.best is not None:
        book.summary("best_val_loss", val_loss.best)

if ranks > 1:
    del parallel_model  # it holds the group, whose threads can abort an exiting process
    dist.destroy_process_group()
