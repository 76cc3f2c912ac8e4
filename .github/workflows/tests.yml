name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  macos:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-15-intel, macos-26]
        suite: [guarantees, agents]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/setup-node@v6
        if: matrix.suite == 'agents'
        with:
          node-version: "24"
      - run: mkdir "$RUNNER_TEMP/report" && scripts/agent-ctl doctor --json | tee "$RUNNER_TEMP/report/doctor.json"
        shell: bash # with pipefail
      # A failure of one step must not hide what the others would say.
      - run: scripts/test tests/seatbelt tests/guarantees tests/macos
        if: ${{ !cancelled() && matrix.suite == 'guarantees' }}
      - run: scripts/test-agents
        if: ${{ !cancelled() && matrix.suite == 'agents' }}
      - name: Collect Seatbelt's denials, which only the system log has
        if: failure()
        run: /usr/bin/log show --last 1h --style compact --predicate 'sender == "Sandbox"' >"$RUNNER_TEMP/report/denials.log"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.runner }}-${{ matrix.suite }}
          path: ${{ runner.temp }}/report

  # An ordinary user under Ubuntu's AppArmor rule, which no guest has.
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - run: scripts/agent-ctl doctor
      - run: scripts/test tests/guarantees
