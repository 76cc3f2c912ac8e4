#!/bin/sh
# Installs the real agents beneath the directory $1, where any account can run them. None is started here.
set -eu
script=$(realpath "$0")
umask 022
mkdir -p "$1"
cd "$1"

npm install --global --prefix "$PWD/npm" --no-audit --no-fund --loglevel error \
    @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @google/gemini-cli@0.72.0 opencode-ai@1.19.5 &
npm=$!

# aider needs Python 3.10 to 3.12, and pins its own dependencies.
python=/usr/bin/python3
[ "$(uname -s)" != Darwin ] || python=$(command -v python3.12) # the system's is 3.9
"$python" -m venv uv
uv/bin/pip install --quiet uv==0.13.15
UV_TOOL_DIR=$PWD/uv-tools UV_TOOL_BIN_DIR=$PWD/bin \
    uv/bin/uv tool install --quiet --no-cache --compile-bytecode --python "$python" aider-chat==0.86.2
wait $npm
cp "$script" installed-by
