#!/bin/bash
# Runs repros/ on two nodes of four GPUs. From the checkout, with its environment active:
#
#     sbatch examples/repros.sbatch
#
# Load your site's modules first, as your training jobs do: they are part of what is tested.
#SBATCH --job-name=distrepro
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=01:00:00
set -euo pipefail

backend=${BACKEND:-nccl}
ranks=${RANKS:-8}
results=results/$SLURM_JOB_ID
mkdir -p "$results"

# One task a node, which starts that node's ranks and so needs all of its cores.
on_every_node() {
  srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" "$@"
}

status=0
on_every_node distrepro env --multinode --backend "$backend" --ranks "$ranks" || status=$?
on_every_node pytest repros/ --dist-multinode --dist-backend="$backend" --dist-ranks="$ranks" \
  --dist-repeat="${REPEATS:-6}" \
  --dist-report="$results/report.json" --dist-report="$results/report.html" \
  --dist-artifacts="$results/artifacts" --dist-emit="$results/reproducers" "$@" || status=$?

# Fails if every test was skipped.
python .github/summary.py "$results/report.json" --backend "$backend" >"$results/summary.md"
exit "$status"
