"""Hold torch's Adam to a NumPy reference, step by step. Needs torch and the `runs` extra."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from hooklog.runs import RunRecorder, compare_runs

STEPS = 20
LR, BETA1, BETA2, EPS = 0.05, 0.9, 0.999, 1e-8

# A least-squares problem.
rng = np.random.default_rng(0)
X, Y, START = rng.normal(size=(32, 8)), rng.normal(size=32), rng.normal(size=8)


def record_torch(path):
    weight = torch.tensor(START, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=LR, betas=(BETA1, BETA2), eps=EPS)
    with RunRecorder(path) as recorder:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            (torch.tensor(X) @ weight - torch.tensor(Y)).square().mean().backward()
            optimizer.step()
            moments = {name: optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq")}
            recorder.dump(step, {**moments, "weight": weight})
    return path


def record_reference(path, *, planted_error=False):
    weight, mean, square = START, 0.0, 0.0
    # The wrong beta multiplies zero in step 1, so it first has an effect in step 2.
    keep = BETA1 if planted_error else BETA2
    with RunRecorder(path) as recorder:
        for step in range(1, STEPS + 1):
            gradient = 2 * X.T @ (X @ weight - Y) / len(Y)
            mean = BETA1 * mean + (1 - BETA1) * gradient
            square = keep * square + (1 - BETA2) * gradient**2
            scale = np.sqrt(square / (1 - BETA2**step)) + EPS
            weight = weight - LR * mean / (1 - BETA1**step) / scale
            recorder.dump(step, {"exp_avg": mean, "exp_avg_sq": square, "weight": weight})
    return path


def main(folder):
    actual = record_torch(folder / "torch")
    sound = record_reference(folder / "reference")
    faulty = record_reference(folder / "faulty", planted_error=True)
    return [compare_runs(actual, other, atol=1e-12, rtol=1e-9) for other in (sound, faulty)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sound, faulty = main(Path(folder))
    print(f"Against the reference:\n{sound}\n\nWith an error planted in it:\n{faulty}")
