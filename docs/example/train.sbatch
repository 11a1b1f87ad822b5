#!/bin/bash
#SBATCH --job-name=transformer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Slurm may put a preempted job back in the queue, and its log then goes on in the same file.
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, the tasks get SIGTERM, as they do on preemption. They save and exit.
#SBATCH --signal=TERM@300

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" .venv/bin/transformer train --coordinator auto \
    --preset base --train /shared/a.en /shared/a.de --valid /shared/v.en /shared/v.de --out /shared/de
status=$?

# 143 means that SIGTERM stopped the run. After scancel this line isn't reached, since the shell gets SIGTERM too.
if [ "$status" -eq 143 ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
