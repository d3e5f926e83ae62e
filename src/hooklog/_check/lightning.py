"""What the checker knows of Lightning beyond its table of rules."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache

from hooklog._check.values import COUNTER, RANK, UNKNOWN, External, Log, RankTest, Role, Value
from hooklog._core.rulefile import preset_names, preset_path, read_rule_file

PACKAGES = ("lightning", "pytorch_lightning")
MONITORS = ("ModelCheckpoint", "EarlyStopping")
TRAINER = External("<trainer>")

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
LOGS = {
    "log": Log(("name", "value", *_OPTIONS)),
    "log_dict": Log(("dictionary", *_OPTIONS), many=True),
}
# Two calls for one key must agree in these, whose defaults they are.
COMPARED = {
    "on_step": None,
    "on_epoch": None,
    "prog_bar": False,
    "logger": True,
    "reduce_fx": "mean",
    "enable_graph": False,
    "sync_dist": False,
    "rank_zero_only": False,
}
# Lightning 2 refuses a module that merely has one of these.
REFUSED = ("training_epoch_end", "validation_epoch_end", "test_epoch_end")

_CALLBACKS = (
    "Callback|Checkpoint|ModelCheckpoint|EarlyStopping|BasePredictionWriter|BaseFinetuning"
    "|BackboneFinetuning|LearningRateMonitor|StochasticWeightAveraging|Timer|TQDMProgressBar"
)
_IN_TABLE_ONLY = re.compile("state_dict|load_state_dict|clip_gradients")  # they run as the caller
_CALLBACK_ONLY = re.compile(
    "on_(exception|keyboard_interrupt|(sanity_check|init|batch)_(start|end)"
    "|before_accelerator_backend_setup|configure_sharded_model)"
)
_DATA = re.compile(r"setup|teardown|prepare_data|\w+_dataloader|\w+_batch_transfer|transfer_\w+")
_MODULE_ONLY = re.compile(r"(?!on_|setup|teardown).*|\w+_(dataloader|transfer)|\w+_model_\w+")


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    """The role of the class with this dotted name, if it is Lightning's."""
    package, *parts = name.split(".")
    if package not in PACKAGES or not parts or parts[0] in ("app", "fabric"):
        return None
    if parts[-1] in ("LightningModule", "BoringModel"):
        return Role.MODULE
    if parts[-1] == "LightningDataModule":
        return Role.DATA
    in_callbacks = "callbacks" in parts and parts[-1][:1].isupper()
    return Role.CALLBACK if in_callbacks or re.fullmatch(_CALLBACKS, parts[-1]) else None


def presets() -> dict[tuple[int, int], str]:
    """The preset of each release, the oldest first."""
    found = [re.fullmatch(r"lightning-(\d+)\.(\d+)", name) for name in preset_names()]
    return dict(sorted(((int(match[1]), int(match[2])), match[0]) for match in found if match))


@cache
def history() -> tuple[frozenset[str], Mapping[str, str]]:
    """Every hook that a release has had, and the release that removed each one that is gone."""
    hooks: set[str] = set()
    removed = {}
    for name in preset_names():
        if name.startswith("lightning-"):
            file = read_rule_file(preset_path(name))
            hooks.update(file.hooks)
            removed.update(dict.fromkeys(file.remove, name.removeprefix("lightning-")))
    return frozenset(hooks), removed


@cache
def calls(role: Role, hook: str) -> bool:
    """Whether a method of this name is a hook for this role. A user's own hook is one for all."""
    if role in (Role.OWN, Role.OWN_CALLBACK):
        return True
    if role is Role.DATA:
        return bool(_DATA.fullmatch(hook))
    other = _CALLBACK_ONLY if role is Role.MODULE else _MODULE_ONLY
    return hook not in history()[0] or not (other.fullmatch(hook) or _IN_TABLE_ONLY.fullmatch(hook))


@cache
def stage_of(hook: str | None) -> str | None:
    """The loop that a hook of Lightning's belongs to, by the names of its `RunningStage`."""
    if hook not in history()[0]:
        return None
    for stage, words in (
        ("validate", "validation|val_"),
        ("test", "test"),
        ("predict", "predict"),
        ("sanity_check", "sanity"),
        ("train", "train|fit_|backward|optimizer_|zero_grad|scheduler|gradient|on_batch"),
    ):
        if re.search(words, hook or ""):
            return stage
    return None


@cache
def facts(hook: str | None) -> Mapping[str, Value]:
    """The attributes of the module and the trainer that are known while `hook` runs."""
    known: dict[str, Value] = {"trainer": TRAINER, "_trainer": TRAINER}
    for owner in ("", f"{TRAINER.name}.", f"{TRAINER.name}.strategy."):
        known[f"{owner}global_rank"] = known[f"{owner}local_rank"] = RANK
        known[f"{owner}current_epoch"] = known[f"{owner}global_step"] = COUNTER
        known[f"{owner}is_global_zero"] = RankTest(True, True)
    known["_current_fx_name"] = hook or UNKNOWN
    stage = stage_of(hook)
    if hook is None or stage is None:
        return known
    if not re.search("dataloader|_model_|sanity", hook):
        known["training"] = stage == "train"
    trainer: dict[str, Value] = {
        "training": stage == "train",
        "validating": stage == "validate",
        "testing": stage == "test",
        "predicting": stage == "predict",
        "evaluating": stage in ("validate", "test"),
        "sanity_checking": stage == "sanity_check",
        "state.stage": stage,
        "state.fn": "fit" if stage in ("train", "sanity_check") else stage,
    }
    if stage == "validate":  # the sanity check is left aside: a real validation follows it
        del trainer["state.fn"]
    return known | {f"{TRAINER.name}.{name}": value for name, value in trainer.items()}


_STATES = {
    "TRAINING": "train",
    "FITTING": "fit",
    "SANITY_CHECKING": "sanity_check",
    "VALIDATING": "validate",
    "TESTING": "test",
    "PREDICTING": "predict",
}


@lru_cache(maxsize=4096)
def external(name: str) -> Value:
    """The value of a name from outside the project."""
    if name == "typing.TYPE_CHECKING":
        return False
    *path, last = name.split(".")
    if path and path[0] in PACKAGES:
        if path[-1] in ("RunningStage", "TrainerFn") and last in _STATES:
            return _STATES[last]  # these enums compare equal to their strings
        if path[-1] == "LightningModule" and last in LOGS:
            return LOGS[last]
        if path[-1] == "rank_zero_only" and last == "rank":
            return RANK
    return External(name)


def is_lightning(value: Value) -> bool:
    return isinstance(value, External) and value.name.partition(".")[0] in PACKAGES
