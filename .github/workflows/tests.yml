# docs/testing.md says what the repository and the GPU runners need.
name: Tests

# No `paths` filter: a workflow that never starts leaves a required check pending.
on:
  push:
    branches: [main]
  pull_request:
    types: [opened, synchronize, reopened, labeled]

permissions: {}

# A run on main judges only its own push, so no later one supersedes it.
concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  changes:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      code: ${{ steps.compare.outputs.code }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: compare
        env:
          # A pull request is checked out as a merge into its base.
          BASE: ${{ github.event_name == 'push' && github.event.before || 'HEAD^1' }}
        run: |
          # A base that cannot be found counts as a change to the code.
          if git diff --quiet "$BASE" HEAD -- . ':!README.md' ':!docs/*.md' ':!docs/images'; then
            echo code=false >> "$GITHUB_OUTPUT"
          else
            echo code=true >> "$GITHUB_OUTPUT"
          fi

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: ruff check && ruff format --check && mypy

  docs:
    needs: changes
    if: needs.changes.outputs.code == 'false'
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: >-
          pytest -n auto --junitxml=reports/docs.xml
          testing/test_docs.py
          testing/tools/test_types_page.py
          testing/test_calibration.py::test_the_prices_are_frozen_as_documented
          testing/test_calibration.py::test_the_cycle_model_is_frozen_at_the_documented_errors
      - run: >-
          pytest -n auto --device=standin --junitxml=reports/docs-standin.xml
          testing/test_docs.py::test_snippets_run
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: junit-docs
          path: reports
          overwrite: true

  simulator:
    needs: changes
    if: needs.changes.outputs.code == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4, 5, 6, 7, 8]
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: pytest -n auto --shard "$SHARD/8" --junitxml="reports/shard-$SHARD.xml"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: junit-shard-${{ matrix.shard }}
          path: reports
          overwrite: true

  oldest-torch:
    needs: changes
    if: needs.changes.outputs.code == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          torch: "2.8.0"
      - run: >-
          pytest -n auto --device=standin --junitxml=reports/oldest-torch.xml
          testing/runtime testing/ops testing/test_docs.py
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: junit-oldest-torch
          path: reports
          overwrite: true

  mi35x:
    needs: changes
    if: >-
      needs.changes.outputs.code == 'true' && vars.GPU_RUNNERS == 'true' &&
      (github.event_name == 'push' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, mi35x]
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/gpu-tests
        with:
          chip: gfx950

  mi300x:
    needs: changes
    if: >-
      needs.changes.outputs.code == 'true' && vars.GPU_RUNNERS == 'true' &&
      contains(github.event.pull_request.labels.*.name, 'mi300x') &&
      github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, mi300x]
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/gpu-tests
        with:
          chip: gfx942

  # The one check to require. It always runs, because a skipped check counts as passed.
  summary:
    needs: [changes, lint, docs, simulator, oldest-torch, mi35x, mi300x]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: junit-*
          path: reports
          merge-multiple: true
      - run: python3 .github/scripts/summary.py reports >> "$GITHUB_STEP_SUMMARY"
      - if: contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled')
        run: exit 1
