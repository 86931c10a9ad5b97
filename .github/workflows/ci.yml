name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    env:
      HPU_UPSTREAM_REQUIRED: "1"
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*' # A test installs the clone, which another user owns.
      - run: .ci/run

  # An early warning. vllm-gaudi's main follows vLLM's, so it gets the newest release. "not run" means that they differ.
  vllm-gaudi-main:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: git clone --depth 1 https://github.com/vllm-project/vllm-gaudi.git /tmp/vllm-gaudi
      - run: |
          newest=$(pip index versions vllm | sed -n 's/^vllm (\(.*\))$/\1/p')
          scripts/check-runner /tmp/vllm-gaudi --vllm "$newest" --only off,safe-adaptive,auto-adaptive
