#!/bin/bash
# usage: sbatch train.sbatch CONFIG.yaml [key=value …]
#
# Five minutes before the time limit, Slurm sends the ranks SIGUSR1. They save and exit with 75,
# the job goes back into the queue, and the same command resumes it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" trainer "$@"
status=$?
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
