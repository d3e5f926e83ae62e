"""Monitors in the configuration files of Hydra and LightningCLI."""

import pytest

from hooklog._check.readers.configs import MAX_YAML_BYTES
from tests.check.harness import HEAD, assert_as_marked, found, marked, skipped

NET = f"""{HEAD}class Net(L.LightningModule):
    def training_step(self, batch):
        self.log("loss", 1)
    def validation_step(self, batch):
        self.log("val/loss", 1)
"""
MODELS = {"setup.cfg": "", "src/net.py": NET, "src/other.py": NET.replace("val/loss", "val/iou")}
STOP = "stop:\n  _target_: lightning.pytorch.callbacks.EarlyStopping\n  monitor: val/err"


def test_a_file_that_names_a_model_is_held_against_that_model(tmp_path):
    config = """
    model:
      class_path: net.Net
    trainer:
      callbacks:
        - class_path: ModelCheckpoint
          init_args: {monitor: val/loss}
        - class_path: lightning.pytorch.callbacks.EarlyStopping
          init_args:
            monitor: val/iou  # HL006
        - class_path: pytorch_lightning.callbacks.ModelCheckpoint
          init_args:
            monitor: loss  # HL007
    lr_scheduler:
      class_path: lightning.pytorch.cli.ReduceLROnPlateau
      init_args:
        monitor: "val/err"  # HL006
    """
    assert_as_marked(tmp_path, MODELS | {"cli.yaml": config})


def test_a_group_of_hydras_is_held_against_all_models(tmp_path):
    files = {
        "conf/model/net.yaml": "_target_: net.Net\nencoder:\n  _target_: library.Encoder",
        "conf/callbacks/best.yaml": STOP.replace("err", "iou"),
        "conf/callbacks/stop.yaml": STOP + "  # HL006",
        "conf/callbacks/off.yaml": STOP + "\n  strict: False",
        "conf/callbacks/quiet.yaml": STOP + "  # hooklog: ignore[HL006]",
        "conf/callbacks/none.yaml": STOP.replace("val/err", "null"),
        "conf/experiment/a.yml": "best:\n  monitor: val_loss  # HL006\nother:\n  monitor: gpu",
    }
    assert_as_marked(tmp_path, MODELS | files)
    assert found(tmp_path, {}, "src/net.py") == marked(files)


@pytest.mark.parametrize("key", ["val/loss", "${metric}"])
def test_a_default_that_another_file_overrides_need_not_be_logged(key, tmp_path):
    files = {"conf/callbacks/stop.yaml": STOP, "conf/run.yaml": f"stop:\n  monitor: {key}"}
    assert found(tmp_path, MODELS | files) == []
    assert [what for what, _, _ in skipped(tmp_path, {})] == ["monitor"] * (1 + ("$" in key))


@pytest.mark.parametrize(
    "other",
    [
        {"conf/model/big.yaml": "_target_: library.Net"},
        {"conf/callbacks/eval.yaml": "online:\n  _target_: library.Evaluator"},
    ],
)
def test_a_model_or_a_callback_of_another_library_may_log_the_key(other, tmp_path):
    ((what, line, reason),) = skipped(tmp_path, MODELS | {"conf/stop.yaml": STOP} | other)
    assert (what, line, reason[:9]) == ("monitor", 3, "`library.")
    assert found(tmp_path, {}) == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("val/err", "${metric}", "only known at run time"),
        ("val/err", "???", "only known at run time"),
        ("lightning.pytorch", "keras", "Keras"),
        (STOP, "stop:\n  _target_: keras.callbacks.EarlyStopping", "Keras"),
        (STOP, "stop:\n  monitor: ${metric}", "only known at run time"),
    ],
)
def test_a_monitor_that_cannot_be_judged_is_skipped(old, new, words, tmp_path):
    ((what, _, reason),) = skipped(tmp_path, MODELS | {"a.yaml": STOP.replace(old, new)})
    assert (what, words in reason) == ("monitor", True)


@pytest.mark.parametrize(
    "data",
    [
        f"#\n{STOP}".encode("utf-8-sig"),
        f"#\n{STOP}".encode("utf-16"),
        f"#\n{STOP}\n".replace("\n", "\r\n").encode(),
        f"#\n{STOP}".replace("\n", "\r").encode(),
        f"# é\n{STOP}".encode("latin-1"),
        f"---\n{STOP}   \n---\nother: 1\n".encode(),
    ],
    ids=["mark", "utf-16", "crlf", "cr", "latin-1", "documents"],
)
def test_a_file_as_people_save_it_gives_the_same_finding(data, tmp_path):
    assert found(tmp_path, MODELS | {"a.yaml": data}) == [("a.yaml", 4, "HL006")]


@pytest.mark.parametrize(
    "text",
    ["{{ if x }}\nmonitor: [", "monitor: " + "[" * 100_000, STOP + "\n" + "#" * MAX_YAML_BYTES],
    ids=["template", "deep", "large"],
)
def test_a_file_that_cannot_be_parsed_is_skipped_and_no_finding(text, tmp_path):
    assert [what for what, _, _ in skipped(tmp_path, MODELS | {"a.yaml": text})] == ["file"]
    assert found(tmp_path, {}) == []


def test_tags_are_not_run_and_aliases_are_not_expanded(tmp_path):
    tag = f"x: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]\na0: &a0 [*a0]\n"
    aliases = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    assert found(tmp_path, MODELS | {"a.yaml": f"{STOP}\n{tag}{aliases}"}) == [
        ("a.yaml", 3, "HL006")
    ]
    assert not (tmp_path / "ran").exists()
