"""Record a training run, compare two, and audit the optimizers."""

from hooklog._core.extras import require as _require

_require("numpy", "runs")
_require("safetensors", "runs")

from hooklog.runs._audit import Finding, audit_optimizers, describe_optimizers  # noqa: E402
from hooklog.runs._compare import compare_runs  # noqa: E402
from hooklog.runs._errors import OptimizerError, RunError  # noqa: E402
from hooklog.runs._recorder import RunRecorder  # noqa: E402
from hooklog.runs._result import Comparison, Difference  # noqa: E402
from hooklog.runs._table import OptimizerTable, state_shape  # noqa: E402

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
