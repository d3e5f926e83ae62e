import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Every run stays on this machine, and leaves the other core to the other test worker.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
os.environ.setdefault("KERAS_BACKEND", "torch")
