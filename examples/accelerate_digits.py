"""A loop under Accelerate, with gradient accumulation, on any number of processes.

python examples/accelerate_digits.py
torchrun --nproc-per-node 2 examples/accelerate_digits.py --cpu
"""

import argparse
import tempfile

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from hooklog.adapters.accelerate import attach

EPOCHS = 5


def set_up(folder, cpu=True):
    accelerator = Accelerator(
        cpu=cpu, gradient_accumulation_steps=2, log_with="tensorboard", project_dir=folder
    )
    accelerator.init_trackers("digits")
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
    train = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=32, shuffle=True)
    val = DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=32)
    return accelerator, *accelerator.prepare(net, optimizer, train, val)


def fit(book, accelerator, net, optimizer, train, val):
    for _ in range(EPOCHS):
        with book.epoch("train"):
            for images, labels in train:
                with accelerator.accumulate(net), book.hook("train_step"):
                    loss = cross_entropy(net(images), labels)
                    book.log("loss", loss, on_epoch=True, weight=len(labels))
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                book.end_step()  # ends the step only if the optimizer has taken one

        with book.epoch("eval"), book.hook("eval_step"), torch.no_grad():
            for images, labels in val:
                # The last batch is padded so that all processes have one. This drops the padding.
                hits = accelerator.gather_for_metrics(net(images).argmax(1) == labels)
                if accelerator.is_main_process:
                    book.log("accuracy", hits.float().mean(), weight=len(hits))
                    book.log("images", len(hits), reduce="sum")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cpu", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        accelerator, *parts = set_up(folder, parser.parse_args().cpu)
        book = attach(accelerator)
        fit(book, accelerator, *parts)
        accuracy, images = (book.read(key).value for key in ("accuracy", "images"))
        accelerator.print(f"accuracy {accuracy:.3f} on {images:.0f} images")
        del parts
        accelerator.free_memory()  # a model that outlives its process group can abort the exit
        accelerator.end_training()
