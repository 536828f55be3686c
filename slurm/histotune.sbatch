#!/usr/bin/env bash
# Runs one study on all the nodes of a SLURM job. Submit it from an environment in which histotune is on PATH:
#   sbatch --nodes=2 --gpus-per-node=4 slurm/histotune.sbatch hybrid_b3 --data /shared/tiles --out /shared/runs/first
#SBATCH --job-name=histotune
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 PYTHONUNBUFFERED=1
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
export RAY_TMPDIR=/tmp/histotune-$SLURM_JOB_ID # A job's TMPDIR can be too long for Ray's sockets.
# Set before the nodes' HOME changes below.
export HISTOTUNE_HOME=${HISTOTUNE_HOME:-$HOME/.histotune} HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export KERAS_HOME=${KERAS_HOME:-$HOME/.keras} AWS_SHARED_CREDENTIALS_FILE=${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}

# This script runs on the job's first node, which becomes the head.
head_port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
address=$(hostname):$head_port

start_node() {
  local address=$1
  # Unless this file is in its home directory, a head queries the cloud providers' metadata addresses.
  export HOME=$RAY_TMPDIR
  mkdir -p "$HOME" && chmod 700 "$HOME" && echo '{}' >"$HOME/ray_bootstrap_config.yaml"
  # Ray would count the whole machine, and its default ports may belong to another job.
  local flags=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
  flags+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 --object-store-memory=500000000)
  flags+=(--memory="$(python -c 'from histotune.execution.allocation import get_allocated_memory_bytes as f; print(f())')")
  if ((SLURM_NODEID == 0)); then
    exec ray start "${flags[@]}" --head --port="${address##*:}" --include-dashboard=false --disable-usage-stats
  fi
  until (: </dev/tcp/"${address%:*}"/"${address##*:}") 2>/dev/null; do sleep 1; done
  exec ray start "${flags[@]}" --address="$address"
}
export -f start_node

# --no-kill keeps the other nodes running if one fails. The step ends with this script.
srun --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'start_node "$0"' "$address" &

# A stage's resources follow from the nodes that are up, so wait for all of them.
export RAY_ADDRESS=$address
timeout 600 python - <<'PYTHON'
import os, socket, time

import ray

host, _, port = os.environ["RAY_ADDRESS"].rpartition(":")
while socket.socket().connect_ex((host, int(port))):
    time.sleep(1)
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON
exec histotune run "$@"
