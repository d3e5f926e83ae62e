"""A character-level language model of Python's own manual, in a plain loop with no epochs.

torchrun --nproc-per-node 2 examples/char_lm.py FOLDER

Kill it at any time and run it again: it resumes from its last checkpoint in FOLDER, and delivers
the same records from there on as if it had never stopped.
"""

import argparse
import json
import math
import os
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

from hooklog import Logbook
from hooklog.sinks import ConsoleSink

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=2000, help="if it does not stop earlier")
parser.add_argument("--window", type=int, default=20, help="steps in one training record")
parser.add_argument("--eval-every", type=int, default=50)
parser.add_argument("--save-every", type=int, default=30)
parser.add_argument("--patience", type=int, default=2, help="evaluations with no improvement")
parser.add_argument("--lr", type=float, default=0.02)
args = parser.parse_args()

ACCUMULATE, BATCH, PAD = 2, 8, 0
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo")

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
    """Take one optimizer step, and return the number of tokens that all ranks saw in it."""
    batch = random.Random(step).sample(train_lines, ranks * ACCUMULATE * BATCH)
    for micro in range(ACCUMULATE):
        mine = batch[rank::ranks][micro::ACCUMULATE]
        loss, tokens = parallel_model(mine), count_tokens(mine)
        (loss * tokens * ranks / count_tokens(batch)).backward()
        book.log("loss", loss, weight=tokens)
        book.log("tokens", tokens, reduce="sum")
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    book.log("grad_norm", norm, reduce="max", sync=False)  # it is the same on all ranks
    optimizer.step()
    optimizer.zero_grad()
    return count_tokens(batch)


@torch.no_grad()
def evaluate():
    with book.epoch("val"):
        mine = val_lines[rank::ranks]
        for start in range(0, len(mine), 32):
            batch = mine[start : start + 32]
            book.log("loss", model(batch), weight=count_tokens(batch))


def write_jsonl(record):
    with (args.folder / "records.jsonl").open("a") as file:
        print(json.dumps(record._asdict()), file=file)


def save(step, tokens_seen):
    state = {"step": step, "tokens_seen": tokens_seen, "book": book.state_dict(sync=True)}
    if rank == 0:
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, unfinished := checkpoint.with_suffix(".tmp"))
        unfinished.replace(checkpoint)


def resume():
    if not checkpoint.exists():
        return 0, 0
    state = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    book.load_state_dict(state["book"])
    return state["step"], state["tokens_seen"]


torch.manual_seed(0)
model = CharModel()
parallel_model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
args.folder.mkdir(parents=True, exist_ok=True)
checkpoint = args.folder / "checkpoint.pt"

with Logbook(sinks=[ConsoleSink(every=1), write_jsonl], window=args.window) as book:
    book.derive("perplexity", math.exp, "loss")
    val_loss = book.monitor("loss", stage="val", patience=args.patience)
    step, tokens_seen = resume()
    while step < args.steps and not val_loss.should_stop:
        tokens_seen += train_step(step)
        book.end_step(tokens_seen)  # tokens are the axis
        step += 1
        if step % args.eval_every == 0:
            evaluate()
        if step % args.save_every == 0:
            save(step, tokens_seen)
    book.summary("best_val_loss", val_loss.best)

parallel_model = None  # it holds the group, whose threads can abort an exiting process
dist.destroy_process_group()
