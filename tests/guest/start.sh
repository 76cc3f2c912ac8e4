# Runs in the guest: completes the environment that scripts/test-guest packed, then runs pytest.
set -eu
python3 -m venv --without-pip venv
for program in agent-run agent-ctl pytest; do
    sed "1c#!$PWD/venv/bin/python" "venv/lib/python3.11/site-packages/bin/$program" >"venv/bin/$program"
    chmod 755 "venv/bin/$program"
done
export AGENT_RUN_TEST_VENV="$PWD/venv" AGENT_RUN_TEST_GUEST=1
exec venv/bin/pytest -q "$@"
