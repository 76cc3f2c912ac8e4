# Runs pytest in a guest, from what vagrant/pack.sh packed.
set -eu
export AGENT_RUN_TEST_VENV="$PWD/venv" AGENT_RUN_TEST_GUEST=1
# As testpaths, these also apply when the arguments are only options.
paths="tests/guest tests/guarantees"
# No run can start there.
[ "$AGENT_RUN_TEST_HOST" != oldest-kernel ] || paths="tests/guest/test_hosts.py tests/guest/test_oldest_kernel.py"
exec venv/bin/pytest -q -p no:cacheprovider -o "testpaths=$paths" "$@"
