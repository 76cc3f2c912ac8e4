# Runs pytest in a guest, from what vagrant/pack.sh packed.
set -eu
export AGENT_RUN_TEST_VENV="$PWD/venv" AGENT_RUN_TEST_GUEST=1
# As testpaths, these also apply when the arguments are only options.
paths=tests/guest
[ ! -d tests/guarantees ] || paths="$paths tests/guarantees"
exec venv/bin/pytest -q -p no:cacheprovider -o "testpaths=$paths" "$@"
