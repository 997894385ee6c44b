#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --output=train-%j.log
# Two minutes before the time limit, every rank gets SIGUSR1 and may save a checkpoint.
#SBATCH --signal=B:USR1@120

# One rank for each GPU. Without GPUs, ask for --ntasks-per-node instead: one rank for each task.
# With exec, the batch script's signals go to horovodrun.
exec horovodrun python train.py "$@"
