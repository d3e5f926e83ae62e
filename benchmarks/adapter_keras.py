"""The Keras example's training, beside the same with a callback that writes into `logs`.

KERAS_BACKEND chooses the back end.
"""

import os
import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import overhead

os.environ.setdefault("OMP_NUM_THREADS", "1")
example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "keras_digits.py"))
keras = example["keras"]


class Health(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.peak = 0.0

    def on_train_batch_end(self, batch, logs=None):
        self.peak = max(self.peak, logs["loss"])

    def on_epoch_end(self, epoch, logs=None):
        logs["peak_loss"] = self.peak
        logs["val_worst_recall"] = example["worst_recall"](self.model)


def train(adapted):
    net = example["build"]()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if adapted:
            callbacks = example["callbacks"](folder)
        else:
            callbacks = [Health(), *example["readers"](folder)]
        example["fit"](net, callbacks, verbose=0)
        return time.perf_counter() - start


if __name__ == "__main__":
    overhead(f"Keras on {keras.backend.backend()}", partial(train, False), partial(train, True))
