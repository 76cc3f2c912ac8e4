"""Options, grants, commands and events are each declared once. What repeats them must agree."""

import re
from importlib import import_module
from pathlib import Path

import click
import pytest

from agent_run._cli.ctl import main as ctl
from agent_run._cli.flags import FLAGS
from agent_run._policy.grants import GRANTS, parse_grants
from agent_run._policy.options import BACKENDS, DEFAULTS, OPTIONS, build_policy, parse_options
from agent_run._policy.policy import Policy
from agent_run._policy.profile import parse_profile
from agent_run._state.history.events import EVENT_TYPES
from agent_run._text import duration

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", *TOP.glob("docs/*.md"), *TOP.glob("[sv]*/README.md")]


def rows_under(heading, until="#"):
    """The cells of each table row, from that heading of the reference to the next."""
    text = (TOP / "docs/reference.md").read_text().partition(f"\n{heading}\n")[2].partition(f"\n{until}")[0]
    rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("| `"))
    return [[cell.strip().replace("\\|", "|") for cell in row] for row in rows]


def as_documented(option):
    name = " ".join(filter(None, (option.flag, option.metavar))) if option.group else option.name
    default = duration(option.default) if isinstance(option.default, float) else option.default
    return f"`{name}`", "adds up" if option.adds_up else f"`{default}`" if default else ""


def test_the_reference_has_every_option_with_its_default():
    documented = {(name, default) for name, _, default in rows_under("### Options")}
    assert documented == set(map(as_documented, (OPTIONS | FLAGS).values()))


def test_the_reference_has_every_grant():
    assert [name for name, _ in rows_under("### Grants")] == [f"`{form}`" for form in GRANTS]
    for form in GRANTS:
        assert [str(grant).lower() for grant in parse_grants(form)] == [form.lower()]


def test_the_reference_has_every_event_type():
    named = {name for row in rows_under("## Events") for name in re.findall("`(.*?)`", row[0])}
    assert named >= set(EVENT_TYPES)


def test_every_command_is_in_one_group_of_the_help_and_in_the_reference():
    grouped = sorted(" ".join(ctl._GROUPS.values()).split())
    modules = [import_module(f"agent_run._cli.ctl.{name}") for name in ctl._MODULES]
    found = {one for module in modules for one in vars(module).values() if isinstance(one, click.Command)}
    beneath = {one for group in found if isinstance(group, click.Group) for one in group.commands.values()}
    rows = rows_under("## agent-ctl", until="| JSON of")
    documented = {name for row in rows for name in re.findall(r"`(\w+)", row[0])}
    assert grouped == sorted(command.name for command in found - beneath) == sorted(documented)
    assert grouped == sorted(" ".join(ctl._MODULES.values()).split())


# These shape the launch before there is a Policy, or go into a field of another name.
NOT_FIELDS = {"profile", "memory", "pids", "cpus", "budget", "secrets", "credentials"}


def test_every_option_reaches_the_policy():
    assert OPTIONS.keys() - set(Policy.__struct_fields__) == NOT_FIELDS


@pytest.mark.parametrize("name", ["timeout", "lease", "health_interval", "max_concurrent"])
def test_a_plain_option_needs_no_code_of_its_own(name):
    from_profile = parse_profile(f"{name.replace('_', '-')} = 7".encode()).settings
    assert from_profile == parse_options({name: 7}) == parse_options({name: "7"}, as_flags=True)
    assert getattr(build_policy(from_profile, ("true",), cwd="/"), name) == 7 != DEFAULTS[name]


def test_only_the_sandbox_package_names_a_backend():
    package, name = TOP / "launcher/agent_run", re.compile(f"""["']({"|".join(BACKENDS)})["']""")
    naming = {path for path in package.rglob("*.py") if name.search(path.read_text())}
    assert {path for path in naming if "_sandbox" not in path.parts} == {package / "_policy/options.py"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))
def test_links_and_source_paths_in_the_docs_lead_somewhere(page):
    text = page.read_text()
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!\w+:)(.*?)\)", text)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
    for path in re.findall(r"`((?:_[a-z]+|tests)/[a-z_/.]*)`", text):
        assert (TOP / path).exists() or (TOP / "launcher/agent_run" / path).exists(), path
