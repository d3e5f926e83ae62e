import json

import jsonschema
import pytest

from hooklog import Registry
from hooklog._cli.main import main
from hooklog._core.rule_files.chain import preset_names, preset_path
from hooklog._core.rule_files.document import read_document

ODD = r"""
extends = "lightning"
[hooks]
"a|b\u001b[2J" = { forbidden = "<b>né</b>\n[x](y) \u009b 😀", instead = "*c*" }
narrow = { allowed_on_step = [true], allowed_on_epoch = [false, true], default_on_step = true, default_on_epoch = true }
"""  # noqa: E501


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*argv, status=0):
        assert main(argv) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.fixture
def odd(tmp_path):
    (tmp_path / "hooklog.toml").write_text(ODD, encoding="utf-8")
    return Registry.load(tmp_path / "hooklog.toml")


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_toml_and_json_load_again(run, odd, tmp_path, suffix):
    text = run("rules", "--format", suffix)
    (tmp_path / f"out.{suffix}").write_text(text, encoding="ascii")
    assert Registry.load(tmp_path / f"out.{suffix}") == odd


def test_users_text_stays_text(run, odd):
    assert run("rules").replace("\n", "").isprintable()
    row = run("rules", "--format", "markdown").splitlines()[-2]
    assert row.startswith(r"| a\|b\\x1b\[2J | forbidden | forbidden | \<b\>né\</b\>\\n\[x\](y)")
    assert row.endswith(r"| \*c\* |")


def test_one_hook_or_a_near_name(run):
    assert "use on_test_epoch_end" in run("rules", "on_test_end")
    assert "training_step" not in run("rules", "on_test_end")
    assert "`on_test_end`" in run("rules", "on_tets_end", status=2)


def test_the_nearest_configuration_wins_and_flags_override_it(run, tmp_path, monkeypatch):
    inner = tmp_path / "a" / "b"
    inner.mkdir(parents=True)
    (tmp_path / "hooklog.toml").write_text('hooks.far = "epoch-only"')
    (tmp_path / "a" / "pyproject.toml").write_text('tool.hooklog.hooks.near = "epoch-only"')
    (inner / "pyproject.toml").write_text('project.name = "other"')
    monkeypatch.chdir(inner)

    def hooks(*flags):
        return set(json.loads(run("rules", "--format", "json", *flags))["hooks"])

    old, far = set(Registry.preset("lightning-1.5")), ("--config", "../../hooklog.toml")
    assert hooks() == {"near"}
    assert hooks(*far) == {"far"}
    assert hooks("--preset", "lightning-1.5") == old
    assert hooks("--preset", "lightning-1.5", *far) == old | {"far"}


def test_a_bad_file_exits_2_with_its_message(run, tmp_path):
    (tmp_path / "hooklog.toml").write_text('hooks.a = "epoch-onyl"')
    assert "hooklog.toml: hooks.a" in run("rules", status=2)


def test_the_schema_accepts_good_files_and_refuses_bad_ones(run, odd, tmp_path):
    schema = json.loads(run("schema"))
    jsonschema.Draft202012Validator.check_schema(schema)
    checker = jsonschema.Draft202012Validator(schema)
    for path in (tmp_path / "hooklog.toml", *map(preset_path, preset_names())):
        checker.validate(read_document(path))
    checker.validate({"$schema": "x", "hooks": {"a": None}, "check": {"select": []}})
    for bad in (
        {"extend": "x"},
        {"hooks": {"a": "epoch-onyl"}},
        {"hooks": {"a": {"instead": "b"}}},
    ):
        assert not checker.is_valid(bad)
