import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hooklog import Registry, Rule, RuleError
from hooklog._core.rule_files.chain import MAX_CHAIN
from hooklog._core.rule_files.document import MAX_BYTES

TOML = """\
format = 1
extends = "lightning-2.6"
remove = ["backward"]

[hooks]
on_rollout_end = "epoch-only"  # a "comment" [[[
on_export = { forbidden = "the loggers are closed, señor", instead = "on_train_epoch_end" }

[hooks.validation_step]
allowed_on_step = [false]
allowed_on_epoch = [true]
default_on_step = false
default_on_epoch = true

[check]
anything = ["goes"]
"""
JSON = json.dumps(
    {
        "$schema": "schema.json",
        "extends": "lightning-2.6",
        "remove": ["backward"],
        "hooks": {
            "on_rollout_end": "epoch-only",
            "on_export": {
                "forbidden": "the loggers are closed, señor",
                "instead": "on_train_epoch_end",
            },
            "validation_step": "epoch-only",
        },
    },
    indent=1,
    ensure_ascii=False,
)
WANTED = {
    **{name: rule for name, rule in Registry.preset("lightning-2.6").items() if name != "backward"},
    "on_rollout_end": Rule.epoch_only(),
    "on_export": Rule.forbidden("the loggers are closed, señor", "on_train_epoch_end"),
    "validation_step": Rule.epoch_only(),
}


@pytest.fixture
def load(tmp_path):
    def load(content, name="rules.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Registry.load(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "name"), [(TOML, "a.TOML"), (JSON, "a.Json")], ids=["toml", "json"]
)
def test_a_file_loads_however_it_was_saved(load, text, name, newline, encoding):
    assert dict(load(text.replace("\n", newline).encode(encoding), name)) == WANTED


def test_shape_and_preset_names_are_lenient_and_hook_names_exact(load):
    registry = load('extends = "Lightning_2.6"\n[hooks]\nTraining_Step = "EPOCH_Only"')
    assert registry["Training_Step"] == Rule.epoch_only()
    assert registry["training_step"] == Rule.step_default()


def test_json_null_forbids(load):
    assert load('{"hooks": {"a": null}}', "a.json")["a"] == Rule.forbidden()


def test_pyproject_holds_its_rules_under_tool_hooklog(load):
    text = '[project]\nname = "x"\n[tool.hooklog.hooks]\na = "epoch-only"'
    assert dict(load(text, "pyproject.toml")) == {"a": Rule.epoch_only()}
    with pytest.raises(RuleError, match=r"tool\.hooklog\.hooks\.a"):
        load(text.replace("only", "onyl"), "pyproject.toml")
    with pytest.raises(RuleError, match=r"no \[tool\.hooklog\]"):
        load("tool = 3", "pyproject.toml")


def test_extends_is_relative_to_the_file_that_names_it(load):
    load('{"hooks": {"a": "epoch-only", "b": "epoch-only"}}', "team/base.json")
    load('extends = "base.json"\nhooks.b = "forbidden"', "team/strict.toml")
    registry = load('extends = "team/strict.toml"')
    assert dict(registry) == {"a": Rule.epoch_only(), "b": Rule.forbidden()}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "[hooks]\na = epoch-only", "line 2.*a = epoch-only.*quotes"),
        ("a.json", '{\n"hooks": {"a" null}}', "line 2.*quotes"),
        ("a.json", "[]", "top level"),
        ("a.toml", 'extend = "lightning"', "extend: unknown key.*`extends`"),
        ("a.toml", 'on_x = "epoch-only"', "on_x: unknown key.*hooks"),
        ("a.toml", 'hooks.a = "epoch-onyl"', "hooks.a: .*not a shape.*`epoch-only`"),
        ("a.toml", "hooks.a = false", "hooks.a: .*not a shape"),
        ("a.toml", 'hooks."" = "forbidden"', "name is empty"),
        ("a.toml", 'hooks.a = {forbiden = "x"}', "hooks.a.forbiden: .*`forbidden`"),
        ("a.toml", "hooks.a = {forbidden = true}", "hooks.a.forbidden: .*string"),
        ("a.toml", "hooks.a = {allowed_on_step = [true]}", "allowed_on_epoch: .*missing"),
        ("a.toml", '[hooks]\nab = "forbidden"\nab = "forbidden"\n', "line 3.*ab = .*duplicate"),
        ("a.toml", '[hooks]\nab = "forbidden"\nab = "forbidden"', "ab = .*duplicate"),
        ("a.json", '{"hooks": {"ab": null, "ab": null}}', "`ab` is a duplicate"),
        ("a.toml", TOML.replace("step = false", "step = true"), "validation_step: default_on_step"),
        ("a.toml", TOML.replace("[false]", "false"), "allowed_on_step: .*list"),
        ("a.toml", 'extends = "a.toml"', "extends: .*loop: a.toml -> a.toml"),
        ("a.toml", 'extends = "b.toml"', "extends: there is no file .*b.toml"),
        ("a.toml", 'extends = "b\\u0000.toml"', "extends: there is no file"),
        ("a.toml", 'extends = "lightening"', "extends: .*`lightning`"),
        ("a.toml", 'extends = "lightning"\nremove = ["backwards"]', "remove: .*`backward`"),
        ("a.toml", "format = 3\nnew_key = 1", "format: .*Upgrade"),
        ("a.toml", "format = true", "format: .*integer"),
        ("a.toml", b"# caf\xe9", "byte 5.*UTF-8"),
        ("a.yaml", "", "TOML or JSON"),
        ("a.toml", "#" * (MAX_BYTES + 1), "larger than 4 MiB"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.toml", "a." * 100_000 + "a = 1", "nested too deeply"),
        ("a.toml", '"a".' * 100_000 + "a = 1", "nested too deeply"),
        ("a.toml", "format = " + "9" * 100_000, "TOML|format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_the_place_and_the_fix(load, name, text, message):
    with pytest.raises(RuleError, match=f"{name}: .*{message}") as caught:
        load(text, name)
    assert caught.value.path.endswith(name)


def test_a_missing_file_or_a_folder_is_a_rule_error(tmp_path):
    (tmp_path / "folder.toml").mkdir()
    for name in ("missing.toml", "folder.toml"):
        with pytest.raises(RuleError, match=f"{name}: cannot be read"):
            Registry.load(tmp_path / name)


def test_a_chain_of_extends_has_a_limit(load):
    load("", "0.toml")
    for number in range(1, MAX_CHAIN):
        assert len(load(f'extends = "{number - 1}.toml"', f"{number}.toml")) == 0
    with pytest.raises(RuleError, match="more than 32 files"):
        load(f'extends = "{MAX_CHAIN - 1}.toml"')


def test_brackets_and_dots_in_text_are_not_nesting(load):
    text = "[." * 99
    assert load(f"hooks.a.forbidden = '''{text}'''\n# {text}")["a"].reason == text


WORDS = ["format", "extends", "remove", "hooks", "forbidden", "epoch-only", *Rule.model_fields]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
DAMAGED = st.builds(
    lambda text, at, cut, junk: text[:at] + junk + text[at + cut :],
    st.sampled_from([TOML.encode(), JSON.encode()]),
    st.integers(0, len(TOML)),
    st.integers(0, 20),
    st.binary(max_size=4),
)


def test_an_empty_json_file_is_called_empty(tmp_path):
    (tmp_path / "rules.json").write_text("\n")
    with pytest.raises(RuleError, match="the file is empty"):
        Registry.load(tmp_path / "rules.json")


@given(st.binary() | DAMAGED | VALUES.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_give_a_registry_or_a_rule_error(tmp_path_factory, content):
    for name in ("fuzz.toml", "fuzz.json"):
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content)
        with contextlib.suppress(RuleError):
            assert all(isinstance(rule, Rule) for rule in Registry.load(path).values())
