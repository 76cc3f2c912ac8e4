"""What the static rules give and withhold, beyond the table of guarantees."""

import pytest

from seatbelt.examples import GRANTS, HOME, plan_on_a_mac
from seatbelt.plans import FROM_THE_LAUNCH, confined

TIOCSTI, TIOCGETA, F_MAKECOMPRESSED, F_FULLFSYNC = 0x80017472, 0x40487413, 80, 51
TERMINAL = FROM_THE_LAUNCH["TERMINAL"]
PROGRAMS = (
    "/usr/bin/git",
    "/opt/homebrew/Cellar/node/24.0.0/bin/node",
    "/usr/local/Cellar/python@3.13/3.13.0/bin/python3",
    "/Library/Frameworks/Python.framework/Versions/3.13/bin/python3",
    "/Library/Developer/CommandLineTools/usr/bin/clang",
    "/Applications/Xcode.app/Contents/Developer/usr/bin/git",
    f"{HOME}/.nvm/bin/node",
)
SYSTEM_FILES = (
    "/",
    "/System/Volumes/Preboot/Cryptexes/OS/System/Library/dyld/dyld_shared_cache_arm64e",
    "/private/var/select/sh",
    "/private/etc/ssl/cert.pem",
    "/dev/urandom",
)
ALWAYS = [
    *(("process-exec", {"path": path}) for path in PROGRAMS),
    *(("file-read-data", {"path": path}) for path in SYSTEM_FILES),
    *(("file-read-metadata", {"path": path}) for path in ("/etc", "/var", "/Users", HOME, f"{HOME}/bin")),
    *(("file-write-data", {"path": path}) for path in ("/dev/null", "/dev/fd/1", "/dev/tty", TERMINAL)),
    *(("mach-lookup", {"name": FROM_THE_LAUNCH[name]}) for name in ("RUN_MARKER", "COMMAND_MARKER")),
    ("mach-lookup", {"name": "com.apple.system.opendirectoryd.libinfo"}),
    ("mach-lookup", {"name": "com.apple.cfprefsd.agent"}),
    ("ipc-posix-shm-read-data", {"name": "apple.cfprefs.501v1"}),
    ("user-preference-read", {"domain": "com.openai.codex"}),
    ("file-read-metadata", {"path": "/private/var/folders/zz/T/agent-run-unnamed-a_1"}),
    ("sysctl-read", {"name": "hw.ncpu"}),
    ("file-ioctl", {"path": TERMINAL, "command": TIOCGETA}),
    ("system-fcntl", {"command": F_FULLFSYNC}),
    ("process-info-pidinfo", {"target": "self"}),
]
WITH_NETWORK = [
    ("mach-lookup", {"name": "com.apple.trustd.agent"}),
    ("mach-lookup", {"name": "com.apple.TrustEvaluationAgent"}),
    ("mach-lookup", {"name": "com.apple.dnssd.service"}),
    ("network-outbound", {"protocol": "unix", "path": "/private/var/run/mDNSResponder"}),
]
CLOSED_SERVICES = (
    "run.2",
    "com.apple.SecurityServer",
    "com.apple.pasteboard.1",
    "com.apple.FSEvents",
    "com.apple.coreservices.launchservicesd",
    "com.apple.bsd.dirhelper",
)
CLOSED_FILES = (
    "/Library/Keychains/System.keychain",
    f"{HOME}/Library/Keychains/login.keychain-db",
    f"/System/Volumes/Data{HOME}/.ssh/id_ed25519",
    f"{HOME}/.local/state/agent-run/history",
    "/Users/another/notes",
    "/Volumes/Backup/notes",
    "/private/var/folders/zz/T/notes",
    "/private/var/tmp/agent-run-1/home/notes",
    "/private/var/folders/zz/T/agent-run-unnamed-a_1",
    "/dev/disk0",
    f"{HOME}/Library/Preferences/com.apple.Terminal.plist",
    HOME,
)
NEVER = [
    *(("mach-lookup", {"name": name}) for name in CLOSED_SERVICES),
    *(("file-read-data", {"path": path}) for path in CLOSED_FILES),
    *((operation, {}) for operation in ("lsopen", "job-creation", "appleevent-send", "nvram-get")),
    ("user-preference-read", {"domain": "com.apple.Terminal"}),
    ("user-preference-read", {"domain": "kCFPreferencesAnyApplication"}),
    ("user-preference-write", {"domain": "com.openai.codex"}),
    ("ipc-posix-shm-write-create", {"name": "apple.cfprefs.501v1"}),
    ("file-write-create", {"path": "/opt/homebrew/bin/git"}),
    ("file-ioctl", {"path": TERMINAL, "command": TIOCSTI}),
    ("system-fcntl", {"command": F_MAKECOMPRESSED}),
    ("sysctl-read", {"name": "kern.procargs2.7"}),
    ("process-info-pidinfo", {"target": "others"}),
    ("ipc-posix-shm-read-data", {"name": "/PostgreSQL.1"}),
]


@pytest.mark.parametrize("grants", [*GRANTS.values(), ("network:example.com",)], ids=[*GRANTS, "one-host"])
def test_ordinary_work_is_allowed_and_the_ways_out_are_not(grants):
    plan = plan_on_a_mac(*grants)
    sandbox = confined(plan)
    asked = [*ALWAYS, *WITH_NETWORK, *NEVER]
    allowed = [(operation, facts) for operation, facts in asked if sandbox.allows(operation, **facts)]
    assert allowed == ALWAYS + (WITH_NETWORK if plan.network else [])
