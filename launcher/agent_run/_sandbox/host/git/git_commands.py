"""Which files a shell command in git's configuration would run, as far as its words tell."""

import functools
import os
import re
import shlex
from collections.abc import Iterator

_MAX_NESTING = 3
_MAX_DIRECTORY = 255  # each later word repeats it
_SEPARATORS = "();|&\n`"
# What follows one of these is a command again.
_WRAPPERS = frozenset({
    "!", "{", "if", "then", "elif", "else", "while", "until", "do", "exec", "command", "env", "time", "nice",
    "nohup", "timeout", "sudo", "xargs", "npx", "bunx", "uv", "uvx", "poetry", "pipenv", "pipx", "pdm",
    "hatch", "bundle", "pnpm", "yarn", "run", "go", "deno", "bun", "eval",
})  # fmt: skip
_INTERPRETER = (
    r"\.|source|(ba|da|z|k|a|fi)?sh|(python|pypy|perl|ruby|php|lua|tclsh)[\d.]*"
    r"|node(js)?|tsx|ts-node|java|pwsh|Rscript|julia|osascript"
)
_OPTIONS_WITH_A_VALUE = ("-o", "-O", "-W", "-X", "-I", "-r", "--require", "--import", "--loader", "-cp")
# These take their program, or a configuration that can name one, after an option.
_FILE_OPTIONS = {
    "sed": ("-f", "--file"),
    "awk": ("-f", "--file"),
    "gawk": ("-f", "--file"),
    "jq": ("-f", "--from-file"),
    "make": ("-f", "--file"),
    "ssh": ("-F",),
    "vim": ("-u", "-S"),
    "nvim": ("-u", "-S"),
}
_PLACES = (
    (r"\$\(git rev-parse --show-toplevel\)|`git rev-parse --show-toplevel`|\$\(pwd\)|\$PWD\b|\$\{PWD\}", "."),
    (r"\$\(git rev-parse --(absolute-git|git|git-common)-dir\)|\$GIT_DIR\b|\$\{GIT_DIR\}", ".git"),
    (r"\$HOME\b|\$\{HOME\}", "~"),
)


@functools.lru_cache(maxsize=512)  # each repository asks about the same global settings
def files_named(command: str) -> tuple[list[str], list[str]]:
    """Those that it runs, and its other words. Paths start where the command does, or with `~`."""
    for pattern, place in _PLACES if "$" in command or "`" in command else ():
        command = re.sub(pattern, place, command)
    run, others = list[str](), list[str]()
    _scan(command, run, others, _MAX_NESTING)
    return run, others


def _scan(command: str, run: list[str], others: list[str], nesting: int) -> None:
    directory = ""
    for words in _simple_commands(command):
        if words[0] == "cd" and len(words) > 1 and "$" not in words[1]:
            directory = os.path.join(directory, words[1])[:_MAX_DIRECTORY]
            continue
        for word in _programs(words):
            run += [word, os.path.join(directory, word)] if directory else [word]
        for before, word in zip(["", *words], words, strict=False):
            is_script = (
                re.fullmatch(r"-[a-z]*c|eval", before) or "$(" in word or word.startswith("ProxyCommand")
            )
            if is_script and nesting:
                _scan(word, run, others, nesting - 1)
            others.append(os.path.join(directory, word.rpartition("=")[2]))


def _simple_commands(command: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # a quote is not closed
        tokens = command.split()
    words: list[str] = []
    outer: list[tuple[str, list[str]]] = []  # what ends each open bracket, and the command that goes on then
    for token in tokens:
        if token.strip(_SEPARATORS):
            words.append(token)
            continue
        for mark in token:
            finished, words = words, []
            if outer and mark == outer[-1][0]:
                words = outer.pop()[1]
            elif mark == "`":
                outer.append((mark, [*finished[:1], "$"]))
            elif mark == "(":
                is_substitution = bool(finished) and finished[-1].endswith("$")
                outer.append((")", finished[:1] if is_substitution else []))
            if finished:
                yield finished
    if words:
        yield words


def _programs(words: list[str]) -> Iterator[str]:
    """The program of one simple command, and the script if that program is an interpreter."""
    for at, word in enumerate(words):
        if re.match(r"\w+=|-|[\d.]*\d[smh]?$", word):  # a variable, or a wrapper's option or number
            continue
        name = os.path.basename(word)
        yield word
        if at and "." in word:  # as in `uv run check.py`
            yield _as_path(word)
        if re.fullmatch(_INTERPRETER, name):
            yield from _scripts(words[at + 1 :])
        for option, value in zip(words[at:], words[at + 1 :], strict=False) if name in _FILE_OPTIONS else ():
            if option in _FILE_OPTIONS[name]:
                yield _as_path(value)
        if name not in _WRAPPERS:
            return


def _scripts(arguments: list[str]) -> Iterator[str]:
    """The first argument that belongs to no option, and what options load before it."""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if before == "-m":
            module = word.replace(".", "/")
            yield from (f"./{module}.py", f"./{module}/__main__.py", f"./{module}/__init__.py")
            return
        if not word.startswith("-"):
            word = word.removeprefix("<")
            yield _as_path(word)
            if word and before not in _OPTIONS_WITH_A_VALUE:
                return


def _as_path(word: str) -> str:
    """A word with no slash would be taken for a program on the PATH."""
    return word if "/" in word else f"./{word}"
