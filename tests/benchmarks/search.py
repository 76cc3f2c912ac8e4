"""A launch in a large repository, beside the last release, which searched only three directories down."""

import random
import resource
import shutil

from benchmarks.measure import interleave, report, timed
from compatibility import releases
from support.account import CODING, Account, succeeded

FILES = 100_000
# How many directories lie at each depth.
SHAPES = {
    "a C project": (25, 600, 1900, 1800, 1000, 450, 150, 75),
    "a monorepo": (10, 150, 600, 1500, 2200, 1900, 1100, 540),
    "a Java project": (30, 40, 80, 100, 100, 150, 700, 1800, 2000, 1000),
}


def make_tree(account, counts, content_of=lambda number: ""):
    chance, level = random.Random(0), [account.workspace]
    directories = []
    for count in counts:
        level = [chance.choice(level) / f"folder{number}" for number in range(count)]
        directories += level
    for directory in directories:
        directory.mkdir()
    for number in range(FILES):
        (chance.choice(directories) / f"source{number}.c").write_text(content_of(number))


def make_repository(account, counts):
    make_tree(account, counts)
    account.shell("git init -q; git add -A")


def both_times(action):
    """Elapsed, and on the processor, which a busy machine disturbs less."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def measure():
        before = used()
        return timed(action)(), used() - before

    return measure


def search(account):
    if not releases.is_in_clone(releases.LAST_RELEASE):
        print("\nSearch: not measured, as this clone lacks the last release")
        return
    wheel = releases.build_release(releases.LAST_RELEASE, account.outside)
    released = releases.install(account.outside / "released", wheel) / "bin/agent-run"
    its_state = {"AGENT_RUN_HOME": str(account.outside / "state")}

    def first_launch():
        for index in account.state.glob("v1/*/cache/search-*"):
            index.unlink()
        launch()

    def launch():
        succeeded(account.run(*CODING, "--", "touch", "folder0/changed"))

    launches = {
        "the last release": lambda: succeeded(
            account.call(released, *CODING, "--", "touch", "folder0/changed", env=its_state)
        ),
        "this one": launch,
        "this one, the first time": first_launch,
    }
    for name, counts in SHAPES.items():
        make_repository(account, counts)
        samples = interleave({label: both_times(action) for label, action in launches.items()}, 20)
        for position, clock in enumerate(("elapsed", "processor")):
            title = f"Search: {name}, {FILES:,} files in {sum(counts):,} directories, {clock} time"
            seconds = {label: [pair[position] for pair in pairs] for label, pairs in samples.items()}
            report(title, seconds, {"this one": 1.2})
        shutil.rmtree(account.workspace)
        account.workspace.mkdir()


def repository(account):
    """Whole launches, each with the search at its end."""
    empty = Account(account.uid, account.venv, account.directory / "empty")
    empty.shell("git init -q")
    make_repository(account, SHAPES["a monorepo"])
    places = {"an empty repository": empty, f"{FILES:,} files in 8,000 directories": account}
    for backend in ("namespaces", "landlock"):
        words = ("--isolation", backend, *CODING, "--", "true")
        launches = {
            name: timed(lambda one=one, words=words: succeeded(one.run(*words)))
            for name, one in places.items()
        }
        report(f"A launch in a git repository, with {backend}", interleave(launches, 20), {})


BENCHMARKS = (search, repository)
