name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  macos:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-14, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/test tests/seatbelt tests/guarantees tests/macos

  # An ordinary user under Ubuntu's AppArmor rule, which no guest has.
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: scripts/agent-ctl doctor
      - run: scripts/test tests/guarantees
