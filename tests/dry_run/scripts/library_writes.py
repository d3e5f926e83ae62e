"""Saves a number with each library, and loads it again. The second run has the number 2."""

import os
import sys
from pathlib import Path

import cv2
import fsspec
import h5py
import numpy as np
import safetensors.torch
import tokenizers
import torch
from fsspec.implementations.local import LocalFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

NUMBER = int(sys.argv[1])
array, tensor = np.full((1, 1), NUMBER, "uint8"), torch.tensor(NUMBER)
os.makedirs("out", exist_ok=True)

torch.save(tensor, "out/best.pt")
assert torch.load("out/best.pt") == torch.load("out/best.pt", mmap=True) == NUMBER
torch.jit.trace(torch.nn.Threshold(9, NUMBER), torch.zeros(1)).save("out/traced.pt")
assert torch.jit.load("out/traced.pt")(torch.zeros(1)) == NUMBER
torch.distributed.FileStore(f"out/store-{NUMBER}", 1).set("key", "value")

np.save("out/a.npy", array)
np.savez("out/a.npz", array)
array.tofile("out/a.bin")
np.memmap("out/a.bin", mode="r+")[0] += 1
assert np.load("out/a.npy", mmap_mode="r") == np.load("out/a.npz")["arr_0"] == NUMBER
assert np.fromfile("out/a.bin", "uint8") == NUMBER + 1

safetensors.torch.save_file({"x": tensor}, "out/model.safetensors")
assert safetensors.torch.load_file("out/model.safetensors")["x"] == NUMBER

with h5py.File("out/all.h5", "a") as file:
    file[str(NUMBER)] = array
with h5py.File("out/last.h5", mode="w") as file:
    file[str(NUMBER)] = array
assert (len(h5py.File("out/all.h5")), len(h5py.File("out/last.h5"))) == (NUMBER, 1)

assert cv2.imwrite("out/a.png", array) and cv2.imread("out/a.png").max() == NUMBER

tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": NUMBER}, "a")).save("out/tokenizer.json")
assert tokenizers.Tokenizer.from_file("out/tokenizer.json").token_to_id("a") == NUMBER
tokenizers.models.WordLevel({"a": NUMBER}, "a").save("out")
assert Path("out/vocab.json").read_text() == f'{{"a":{NUMBER}}}'

with SummaryWriter("out/curves") as writer:
    writer.add_scalar(str(NUMBER), 1.0)
assert len(EventAccumulator("out/curves").Reload().Tags()["scalars"]) == NUMBER


class Bucket(fsspec.AbstractFileSystem):
    """A server that lives in this process, and holds the file `old`."""

    protocol, changes = "bucket", ()

    def _open(self, path, mode="rb", **_):
        Bucket.changes += (path,) * (mode != "rb")
        return LocalFileSystem().open(__file__ if mode == "rb" else os.devnull, mode)

    def rm(self, path):
        Bucket.changes += (path,)


if NUMBER > 1:
    bucket = Bucket()
    assert bucket.open("bucket://old").read(3) == b'"""'
    bucket.rm("bucket://old")
    bucket.pipe("bucket://runs/new", b"new")
    assert (bucket.open("runs/new").read(), Bucket.changes) == (b"new", ())
print("came to the end")
