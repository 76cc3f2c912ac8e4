"""The shortcuts that the launcher's processes take through their imports change no result."""

import _signal
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agent_run
from agent_run._cli.ctl import quick, switch

PRELUDE = "import sys; sys.path.insert(0, sys.argv[1]); from agent_run import _startup; "


def output_of(code, packages, *flags):
    command = [sys.executable, "-I", *flags, "-c", PRELUDE + code, packages]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("flags", [(), ("-O",), ("-B",)])
def test_a_module_that_has_changed_is_never_taken_from_its_compiled_file(tmp_path, flags):
    package = tmp_path / "agent_run"
    (package / "part").mkdir(parents=True)
    for name in ("__init__.py", "_startup.py"):
        shutil.copy(Path(agent_run.__file__).with_name(name), package)
    (package / "part/__init__.py").touch()
    module = package / "part/value.py"
    code = "_startup.speed_up_imports(); from agent_run.part import value; print(value.X, value.__file__)"
    for text, time in (("1", 1000), ("1", 1000), ("2", 2000), ("33", 2000)):
        module.write_text(f"X = {text}")
        os.utime(module, (time, time))
        assert output_of(code, tmp_path, *flags) == f"{text} {module}"


def test_what_msgspec_was_spared_is_still_there_for_whoever_uses_it():
    code = """_startup.load_msgspec()
print({"typing_extensions", "textwrap", "platform", "msgspec.inspect"} & set(sys.modules))
import datetime, msgspec, platform, typing_extensions, uuid
class Row(msgspec.Struct):
    "  Its title."
    when: datetime.date
print(msgspec.json.schema(Row)["$defs"]["Row"]["description"], msgspec.inspect.type_info(int))
row = msgspec.json.decode(b'{"when": "2020-01-02"}', type=Row)
print(row.when, len(str(uuid.uuid4())), platform.__name__)
"""
    spared, schema, rest = output_of(code, Path(agent_run.__file__).parents[1]).splitlines()
    assert spared == "set()" and schema.startswith("Its title. IntType(") and rest == "2020-01-02 36 platform"


def test_the_sandboxs_code_uses_only_what_the_plain_signal_module_has():
    sources = Path(agent_run.__file__).parent.glob("_sandbox/**/*.py")
    used = {name for path in sources for name in re.findall(r"\bsignal\.(\w+)", path.read_text())}
    assert "SIGKILL" in used and used <= set(dir(_signal))


COMMANDS = {"off": switch.off, "status": switch.status}
FLAGS = sorted({flag for flags in quick.FLAGS.values() for flag in flags})
ODD = ["--", "-", "-h", "--reason=a=b", "--reason=", "--agent=-x", "--json=1", "--dr", "", "a", "b c"]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(list(COMMANDS)), st.lists(st.sampled_from(FLAGS * 2 + ODD), max_size=4))
def test_the_quick_parser_of_agent_ctl_agrees_with_click_or_stands_aside(name, words):
    if (options := quick.quick_parse([name, *words])) is not None:
        parsed = COMMANDS[name].make_context(name, words).params
        assert options == {key: value for key, value in parsed.items() if value not in (None, False)}


@pytest.mark.parametrize("name", COMMANDS)
def test_it_knows_every_flag_of_its_commands(name):
    assert quick.FLAGS[name] == {one.opts[0]: (one.name, not one.is_flag) for one in COMMANDS[name].params}
