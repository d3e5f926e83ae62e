"""A plain PyTorch loop with a logbook. It validates alike on any number of processes.

python examples/torch_digits.py --save weights.pt
torchrun --nproc-per-node 2 examples/torch_digits.py --load weights.pt --epochs 0
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from hooklog import Logbook
from hooklog.sinks import ConsoleSink

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--load", help="start from these weights")
parser.add_argument("--save", help="write the final weights here")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
images = images.float() / 16
net = model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
if args.load:
    net.load_state_dict(torch.load(args.load, weights_only=True))
if ranks > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)


@torch.no_grad()
def validate(book):
    # No padding: the ranks get shares of different sizes, and the weights make up for it.
    for rows in book.steps(torch.arange(1500, len(labels))[rank::ranks].split(32), "val"):
        scores = net(images[rows])
        book.log("loss", cross_entropy(scores, labels[rows]), weight=len(rows))
        hits = scores.argmax(1) == labels[rows]
        book.log("accuracy", hits.double().mean(), weight=len(rows))
        book.log("images", len(rows), reduce="sum")


with Logbook(sinks=[ConsoleSink()]) as book:
    validate(book)
    for _ in range(args.epochs):
        for rows in book.steps(
            torch.randperm(1500)[: 1500 // ranks * ranks][rank::ranks].split(32)
        ):
            loss = cross_entropy(model(images[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            book.log("loss", loss, on_epoch=True, weight=len(rows))
            book.log("images_per_second", len(rows), reduce="rate")
        validate(book)
    book.summary("final_accuracy", book.results("val")["accuracy"])

if args.save and rank == 0:
    torch.save(net.state_dict(), args.save)
if ranks > 1:
    del model  # it holds the group, whose threads can abort a process that exits under them
    dist.destroy_process_group()
