#!/bin/bash
# Runs a program as one JAX process per Slurm task. Ask for one GPU per task:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 \
#       examples/multihost/slurm.sbatch examples/train_moe.py
#   sbatch --ntasks=11 --gpus-per-task=1 examples/multihost/slurm.sbatch -m jax_ep.bench
#
# The program must call jax_ep.launch.initialize(). PYTHON and PORT replace the defaults.
#
# Slurm's default is one CPU for a task, which NVSHMEM's spinning proxy thread would take from JAX.
# Pass sbatch a larger --cpus-per-task if the nodes have more for each GPU.
#SBATCH --job-name=jax-ep
#SBATCH --cpus-per-task=4
set -euo pipefail

if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} || -z ${SLURM_NTASKS:-} ]]; then
    echo "usage: sbatch (--ntasks=P | --ntasks-per-node=N) [options] slurm.sbatch" \
        "(script.py | -m module) [args ...]" >&2
    exit 2
fi

# Task 0 runs on the first node. Jobs that share that node get different ports.
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export JAX_COORDINATOR_ADDRESS=${nodes%%$'\n'*}:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export JAX_NUM_PROCESSES=$SLURM_NTASKS
# JAX's preemption service would swallow SIGTERM.
export JAX_ENABLE_PREEMPTION_SERVICE=${JAX_ENABLE_PREEMPTION_SERVICE:-false}
export PYTHONUNBUFFERED=1

# Peer access needs all of a node's GPUs to stay visible, so JAX picks one, and Slurm binds none.
# Some releases of srun do not inherit sbatch's --cpus-per-task.
exec srun --label --kill-on-bad-exit=1 --gpu-bind=none --cpu-bind=none \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} sh -c '
    export JAX_PROCESS_ID=$SLURM_PROCID JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID
    exec "$@"' sh "${PYTHON:-python}" "$@"
