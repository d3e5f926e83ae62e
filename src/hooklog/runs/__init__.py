"""Record a training run, compare two, and audit the optimizers.

To record, `_recorder` takes records, dumps and a `_snapshot`, `_values` flattens them into paths
and leaves, and `_writer` appends those to the run's files. To compare, `_reader` sorts each run
into one column for each key, `_compare` pairs their values and asks `_closeness`, and `_result` and
`_page` show the outcome. The `_audit` holds optimizers against the `_table` of their slots. It and
the snapshot see torch and Keras alike, through `_models` and `_optimizers`.
"""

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
