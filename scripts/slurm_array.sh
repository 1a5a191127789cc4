#!/usr/bin/env bash
# Run one server and one rank on each node. All ranks write to one OUT on a shared file system. From the checkout:
#   python -m pipeline.run --plan-only      # run this on a node that has a network
#   sbatch scripts/slurm_array.sh           # arguments go to pipeline.run
# To resume, submit the job again. The array may then have another size: sbatch --array=0-1 ...
# --exclusive gives a node's CPUs but not its memory; --mem=0 asks for all of that too.
#SBATCH --job-name=eagle3-data
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=2-00:00:00
#SBATCH --signal=B:TERM@300
set -euo pipefail

# Each task has its own port, and therefore also its own server log.
PORT=$((${FIRST_PORT:-30000} + SLURM_ARRAY_TASK_ID))
# SERVE_FLAGS holds more flags of `serve`, such as "--model Qwen/Qwen3-32B --tp-size 2". The shell splits it into words.
"${PYTHON:-python}" -m pipeline.serve --port "$PORT" ${SERVE_FLAGS:-}

# With `exec`, the SIGTERM that Slurm sends five minutes before the time limit reaches the run.
# Slurm ends the server when the job ends.
exec "${PYTHON:-python}" -m pipeline.run --base-url "http://127.0.0.1:$PORT" --grace 240 \
  --rank $((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN)) --world-size "$SLURM_ARRAY_TASK_COUNT" "$@"
