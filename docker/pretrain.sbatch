#!/bin/bash
# sbatch docker/pretrain.sbatch SLIDES OUT [options of `tilestream pretrain`]
# Each task is one rank, with one GPU. Submit it again, with the same number of tasks, to resume.

#SBATCH --job-name=tilestream-pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=256G
#SBATCH --time=24:00:00
# SIGTERM two minutes before the time is up, to save a checkpoint.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

usage="usage: sbatch pretrain.sbatch SLIDES OUT [options]"
slides=${1:?$usage}
out=${2:?$usage}
shift 2

if ((SLURM_NTASKS_PER_NODE != SLURM_GPUS_ON_NODE)); then
    echo "error: each GPU needs one task; give --ntasks-per-node and --gpus-per-node the same number" >&2
    exit 2
fi

# srun starts the ranks itself. torchrun would get SIGTERM from both SLURM and Apptainer, and a second signal stops
# it from waiting for the checkpoint. This script runs on the first node, where other jobs may need a port too.
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# Some versions of srun do not inherit --cpus-per-task. The ranks of a node divide its cores themselves.
# --wait ends the other ranks a minute after the first has ended.
# shellcheck disable=SC2016
exec srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --cpu-bind none --kill-on-bad-exit=0 --wait 60 \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' bash \
    apptainer run --nv "${TILESTREAM_IMAGE:-tilestream.sif}" pretrain "$slides" --out "$out" "$@"
