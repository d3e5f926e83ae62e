"""The validator beside Lightning's, and the cost of importing hooklog."""

import subprocess
import sys

from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from timing import best_times

from hooklog import Registry, Rule, Validator

IMPORTS = {
    "pydantic": "from pydantic import BaseModel\nclass Model(BaseModel): x: bool",
    "hooklog": "import hooklog\nhooklog.Validator(hooklog.Registry.preset('lightning'))",
}


def calls():
    validator, large = Validator(Registry.preset("lightning")), Registry.preset("lightning")
    for number in range(10_000):
        large.register(f"on_event_{number}", Rule.epoch_only())
    names = {"v": validator, "large": Validator(large), "Fx": _FxValidator, "empty": lambda *_: 0}
    arguments = "('training_step', None, True)"
    statements = {
        "Lightning": f"Fx.check_logging_and_get_default_levels{arguments}",
        "resolve": f"v.resolve{arguments}",
        "resolve, 10,000 hooks": f"large.resolve{arguments}",
        "resolve_current": "v.resolve_current(None, True)",
        "entering and leaving a hook": "with v.hook('training_step'): pass",
        "an empty call": f"empty{arguments}",
    }
    with validator.hook("training_step"):
        times = best_times({name: (code, names) for name, code in statements.items()}, rounds=40)
    for name, seconds in times.items():
        print(f"{name:<30}{seconds * 1e9:6.0f} ns{times['Lightning'] / seconds:7.1f}x")


def imports():
    best = dict.fromkeys(IMPORTS, float("inf"))
    for _ in range(30):
        for name, code in IMPORTS.items():
            timed = f"from time import perf_counter as now\nt = now()\n{code}\nprint(now() - t)"
            seconds = float(subprocess.check_output([sys.executable, "-c", timed]))
            best[name] = min(best[name], seconds)
    print(", ".join(f"{name}: {seconds * 1e3:.1f} ms" for name, seconds in best.items()))
    print(f"hooklog with a preset / pydantic: {best['hooklog'] / best['pydantic']:.2f}")


if __name__ == "__main__":
    calls()
    imports()
