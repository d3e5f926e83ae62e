"""Record a training run, compare two, and audit the optimizers."""

# ruff: noqa: E402 (a missing extra must be named before anything imports it)

from hooklog._core.extras import require as _require

_require("numpy", "runs")
_require("safetensors", "runs")

from hooklog.runs._audit import Finding, audit_optimizers, describe_optimizers
from hooklog.runs._compare import compare_runs
from hooklog.runs._errors import OptimizerError, RunError
from hooklog.runs._recorder import RunRecorder
from hooklog.runs._result import Comparison, Difference
from hooklog.runs._table import OptimizerTable, state_shape

__all__ = [
    "Comparison",
    "Difference",
    "Finding",
    "OptimizerError",
    "OptimizerTable",
    "RunError",
    "RunRecorder",
    "audit_optimizers",
    "compare_runs",
    "describe_optimizers",
    "state_shape",
]
