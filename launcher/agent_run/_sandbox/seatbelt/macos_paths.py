"""The known paths of macOS. They are real ones: /etc, /tmp and /var lead into /private."""

from agent_run._policy import known_paths

# Not all of /System, which holds the data volume, nor of /Library, where applications keep their data.
SYSTEM_TREES = (
    "/usr", "/bin", "/sbin", "/opt", "/nix/store", "/private/etc",
    "/System/Library", "/System/iOSSupport", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple", "/Library/Developer", "/Library/Fonts", "/Library/Frameworks", "/Library/Java",
    "/Library/Perl", "/Library/Python", "/Library/Ruby", "/Library/TeX",
    "/Library/Application Support/ClaudeCode",
    "/Library/Preferences/.GlobalPreferences.plist", "/Library/Preferences/Logging",
    "/Library/Preferences/com.apple.dt.Xcode.plist", "/Library/Preferences/com.apple.networkd.plist",
    "/private/var/db/dyld", "/private/var/db/timezone", "/private/var/db/xcode_select_link",
    "/private/var/db/DarwinDirectory/local/recordStore.data", "/private/var/select",
)  # fmt: skip
SCRATCH = ("/private/tmp", "/private/var/tmp", "/private/var/folders")
# Every home has a second path beneath this one.
DATA_VOLUME = "/System/Volumes/Data"

# Homebrew's holds the roots of the keychain, a company's own too. The system's is older.
CERTIFICATES = (
    "/opt/homebrew/etc/ca-certificates/cert.pem", "/usr/local/etc/ca-certificates/cert.pem",
    "/private/etc/ssl/cert.pem",
)  # fmt: skip

# A framework build of Python keeps its library and its real program in these, beside `lib`.
FRAMEWORK_PARTS = ("Python", "Python3", "Resources")


MACOS = known_paths.PlatformPaths(
    system_trees=SYSTEM_TREES,
    # Homebrew's services keep their databases in `var`.
    system_secrets=(
        "/Library/Keychains", "/Library/Application Support/com.apple.TCC", "/private/etc/master.passwd",
        "/private/etc/krb5.keytab", "/private/var/db/dslocal", "/private/var/db/SystemKey",
        "/opt/homebrew/var", "/usr/local/var",
    ),
    etc="/private/etc",
    scratch=SCRATCH,
    devices=("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty"),
    home_toolchains=(
        *known_paths.HOME_TOOLCHAINS,
        "Library/Python", "Library/Java/JavaVirtualMachines", "Library/Application Support/fnm",
        "Library/Application Support/pipx/venvs", "Library/Application Support/uv/python",
    ),
    home_secrets=(
        *known_paths.HOME_SECRETS,
        "Library/Keychains", "Library/Cookies", "Library/HTTPStorages", "Library/Accounts", "Library/Mail",
        "Library/Messages", "Library/Safari", "Library/Containers", "Library/Group Containers",
        "Library/Application Support/com.apple.TCC", "Library/Application Support/Google/Chrome",
        "Library/Application Support/Chromium", "Library/Application Support/BraveSoftware",
        "Library/Application Support/Microsoft Edge", "Library/Application Support/Firefox",
        "Library/Application Support/pip", "Library/Application Support/pypoetry/auth.toml",
    ),
    home_protected=(
        *known_paths.HOME_PROTECTED,
        "Library/LaunchAgents", "Library/Preferences", "Library/Services", "Library/Scripts",
        "Library/Python",
        "Library/Application Scripts", "Library/Application Support/com.apple.backgroundtaskmanagementagent",
        "Library/Application Support/iTerm2/Scripts", "Library/Application Support/Code/User",
    ),
    are_real=True,
    # Library holds what dot files do elsewhere. To search any of them for secrets raises privacy dialogs.
    private_in_home=("Library", "Desktop", "Documents", "Downloads", "Movies", "Music", "Pictures"),
    never_toolchains=(*SCRATCH, DATA_VOLUME),
    python_parts=FRAMEWORK_PARTS,
    # /usr/bin/git and cc are shims for the tools in the first of these that exists.
    developer_directories=(
        "/private/var/select/developer_dir", "/private/var/db/xcode_select_link",
        "/Applications/Xcode.app/Contents/Developer",
    ),
)  # fmt: skip
