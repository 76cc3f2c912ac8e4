"""The known paths of macOS. They are real ones: /etc, /tmp and /var lead into /private."""

from agent_run._policy import known_paths

# Not all of /System, which holds the data volume, nor of /Library, where applications keep their data.
SYSTEM_TREES = (
    "/usr", "/bin", "/sbin", "/opt", "/nix/store", "/private/etc",
    "/System/Library", "/System/iOSSupport", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple", "/Library/Developer", "/Library/Fonts", "/Library/Frameworks", "/Library/Java",
    "/Library/Perl", "/Library/Python", "/Library/Ruby", "/Library/TeX",
    "/Library/Preferences/.GlobalPreferences.plist", "/Library/Preferences/Logging",
    "/Library/Preferences/com.apple.dt.Xcode.plist", "/Library/Preferences/com.apple.networkd.plist",
    "/private/var/db/dyld", "/private/var/db/timezone", "/private/var/db/xcode_select_link",
    "/private/var/db/DarwinDirectory/local/recordStore.data", "/private/var/select",
)  # fmt: skip
# Homebrew's services keep their databases in `var`.
SYSTEM_SECRETS = (
    "/Library/Keychains", "/Library/Application Support/com.apple.TCC", "/private/etc/master.passwd",
    "/private/etc/krb5.keytab", "/private/var/db/dslocal", "/private/var/db/SystemKey",
    "/opt/homebrew/var", "/usr/local/var",
)  # fmt: skip
SCRATCH = ("/private/tmp", "/private/var/tmp", "/private/var/folders")
# Every home has a second path beneath this one.
DATA_VOLUME = "/System/Volumes/Data"
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty")

# /usr/bin/git and cc are shims for the tools in the first of these that exists.
DEVELOPER_DIRECTORIES = (
    "/private/var/select/developer_dir", "/private/var/db/xcode_select_link",
    "/Applications/Xcode.app/Contents/Developer",
)  # fmt: skip
# A framework build of Python keeps its library and its real program in these, beside `lib`.
FRAMEWORK_PARTS = ("Python", "Python3", "Resources")

# It holds what dot files do elsewhere.
PRIVATE_IN_HOME = ("Library",)
HOME_TOOLCHAINS = (
    *known_paths.HOME_TOOLCHAINS,
    "Library/Python", "Library/Java/JavaVirtualMachines", "Library/Application Support/fnm",
    "Library/Application Support/pipx/venvs", "Library/Application Support/uv/python",
)  # fmt: skip
HOME_SECRETS = (
    *known_paths.HOME_SECRETS,
    "Library/Keychains", "Library/Cookies", "Library/HTTPStorages", "Library/Accounts", "Library/Mail",
    "Library/Messages", "Library/Safari", "Library/Containers", "Library/Group Containers",
    "Library/Application Support/com.apple.TCC", "Library/Application Support/Google/Chrome",
    "Library/Application Support/Chromium", "Library/Application Support/BraveSoftware",
    "Library/Application Support/Microsoft Edge", "Library/Application Support/Firefox",
    "Library/Application Support/pip", "Library/Application Support/pypoetry/auth.toml",
)  # fmt: skip
HOME_PROTECTED = (
    *known_paths.HOME_PROTECTED,
    "Library/LaunchAgents", "Library/Preferences", "Library/Services", "Library/Scripts", "Library/Python",
    "Library/Application Scripts", "Library/Application Support/com.apple.backgroundtaskmanagementagent",
    "Library/Application Support/iTerm2/Scripts", "Library/Application Support/Code/User",
)  # fmt: skip

MACOS = known_paths.PlatformPaths(
    system_trees=SYSTEM_TREES,
    system_secrets=SYSTEM_SECRETS,
    etc="/private/etc",
    scratch=SCRATCH,
    devices=DEVICES,
    home_toolchains=HOME_TOOLCHAINS,
    home_secrets=HOME_SECRETS,
    home_protected=HOME_PROTECTED,
    are_real=True,
    private_in_home=PRIVATE_IN_HOME,
    never_toolchains=(*SCRATCH, DATA_VOLUME),
    python_parts=FRAMEWORK_PARTS,
    developer_directories=DEVELOPER_DIRECTORIES,
)
