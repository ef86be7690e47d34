name: nightly

# Never on pull requests: they would run a stranger's code on the GPU runners.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

defaults:
  run:
    shell: bash

env:
  BACKEND: nccl
  REPEATS: 10
  JITTER_MS: 5
  EXAMPLES: 200
  SEARCH_SECONDS: 900

jobs:
  tests:
    name: tests, torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", newest, nightly]
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        id: install
        run: make .venv/ready
      - name: Private names and assumptions
        run: make check-torch
      - name: All tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: make --keep-going test test-slow test-virtual

  virtual:
    name: virtual GPUs, torch ${{ matrix.torch }}, ${{ matrix.ranks }} ranks
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", newest, nightly]
        ranks: [2, 8]
    env:
      TORCH: ${{ matrix.torch }}
      RANKS: ${{ matrix.ranks }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        id: install
        run: |
          make .venv/ready
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: What a rank loads
        run: |
          mkdir -p results
          distrepro env --virtual-gpus --ranks "$RANKS" | tee results/env.txt
      - name: Repros, repeated
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: >-
          pytest repros/ --dist-virtual-gpus --dist-ranks="$RANKS"
          --dist-repeat="$REPEATS" --dist-jitter="$JITTER_MS"
          --dist-report=results/report.json --dist-report=results/report.html
          --dist-artifacts=results/artifacts --dist-emit=results/reproducers
      - name: Search
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: >-
          distrepro search --virtual-gpus --ranks "$RANKS" --allow-frozen
          --examples "$EXAMPLES" --budget "$SEARCH_SECONDS"
          --out results/search --report results/search.html | tee results/search.txt
      - name: Summary, which fails if no test ran on virtual GPUs
        if: ${{ !cancelled() }}
        run: >-
          python .github/summary.py results/report.json --backend "virtual nccl"
          --quote results/env.txt --quote results/search.txt | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: virtual-gpus-${{ matrix.torch }}-${{ matrix.ranks }}
          path: results/

  gpu:
    name: torch ${{ matrix.torch }}, NCCL ${{ matrix.nccl }}, ${{ matrix.ranks }} ranks
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.14.1", newest, nightly]
        # No older than the one torch was built with, whose symbols it needs.
        nccl: [bundled, "2.32.3"]
        ranks: [2, 4, 8]
        exclude:
          - { torch: newest, nccl: "2.32.3" }
          - { torch: nightly, nccl: "2.32.3" }
    env:
      TORCH: ${{ matrix.torch }}
      NCCL: ${{ matrix.nccl }}
      RANKS: ${{ matrix.ranks }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        id: install
        run: |
          rm -rf "$RUNNER_TEMP/venv"
          make VENV="$RUNNER_TEMP/venv" "$RUNNER_TEMP/venv/ready"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Replace the bundled NCCL
        if: matrix.nccl != 'bundled'
        run: |
          cuda=$(python -c 'import torch; print(torch.version.cuda.split(".")[0])')
          pip install --quiet --no-deps "nvidia-nccl-cu$cuda==$NCCL"
      - name: What a rank loads
        run: |
          mkdir -p results
          distrepro env --backend "$BACKEND" --ranks "$RANKS" | tee results/env.txt
      - name: Repros, repeated
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: >-
          pytest repros/ --dist-backend="$BACKEND" --dist-ranks="$RANKS"
          --dist-repeat="$REPEATS" --dist-jitter="$JITTER_MS"
          --dist-report=results/report.json --dist-report=results/report.html
          --dist-artifacts=results/artifacts --dist-emit=results/reproducers
      - name: Search
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: >-
          distrepro search --backend "$BACKEND" --ranks "$RANKS" --allow-frozen
          --examples "$EXAMPLES" --budget "$SEARCH_SECONDS"
          --out results/search --report results/search.html | tee results/search.txt
      - name: Summary, which fails if no test ran on the backend
        if: ${{ !cancelled() }}
        run: >-
          python .github/summary.py results/report.json --backend "$BACKEND" --nccl "$NCCL"
          --quote results/env.txt --quote results/search.txt | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: torch-${{ matrix.torch }}-nccl-${{ matrix.nccl }}-ranks-${{ matrix.ranks }}
          path: results/

  compare:
    name: compare the jobs of ${{ matrix.ranks }} ranks
    needs: gpu
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        ranks: [2, 4, 8]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          pattern: "*-ranks-${{ matrix.ranks }}"
          path: jobs
      - name: Install
        run: pip install --quiet .
      - name: Outcomes and environments that differ
        working-directory: jobs
        run: distrepro compare ./*/report.json | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
