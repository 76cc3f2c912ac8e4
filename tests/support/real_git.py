"""The git that the tests compare us with: the system's, or the one that scripts/test-gits names."""

import os
import shutil
import subprocess

from hypothesis import HealthCheck, settings

GIT = os.environ.get("AGENT_RUN_TEST_GIT") or shutil.which("git", path="/usr/local/bin:/usr/bin:/bin")
VERSION = tuple(map(int, subprocess.check_output([GIT, "--version"]).split()[2].split(b".")[:2]))


def examples(count):
    """The same ones each time. $AGENT_RUN_TEST_EXAMPLES asks for that many random ones."""
    more = int(os.environ.get("AGENT_RUN_TEST_EXAMPLES", 0))
    checks = list(HealthCheck)
    return settings(
        max_examples=more or count,
        derandomize=not more,
        database=None,
        deadline=None,
        suppress_health_check=checks,
    )


class Git:
    """Runs git as someone whose home is this directory."""

    def __init__(self, home):
        self.home = home
        self.environment = {
            "HOME": str(home),
            "PATH": f"{os.path.dirname(GIT)}:/usr/bin:/bin",
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        for role in ("AUTHOR", "COMMITTER"):
            self.environment |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}

    def attempt(self, *arguments, cwd=None, input=None):
        where = cwd or self.home
        return subprocess.run(
            [GIT, *arguments], cwd=where, env=self.environment, input=input, capture_output=True
        )

    def __call__(self, *arguments, **options):
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def shell(self, script, cwd=None):
        subprocess.run(["sh", "-ec", script], cwd=cwd or self.home, env=self.environment, check=True)


def listed(output):
    """The pairs in the output of `git config --list -z`."""
    items = (item.partition("\n") for item in os.fsdecode(output).split("\0")[:-1])
    return [(key, value if newline else None) for key, newline, value in items]


def use_in(account):
    """Make it the account's git, inside runs too, with a name to commit under."""
    if not GIT.startswith("/usr/"):
        account.environment["PATH"] = f"{os.path.dirname(GIT)}:{account.environment['PATH']}"
        account.environment["CONDA_PREFIX"] = os.path.dirname(os.path.dirname(GIT))
    identity = "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
    account.write(account.home / ".gitconfig", identity)
    return account
