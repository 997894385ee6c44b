#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --output=train-%j.log
# Start again after a preemption or a failure of a node, and keep the log.
#SBATCH --requeue
#SBATCH --open-mode=append
# End two minutes before the time limit, which leaves time to write the state.
#SBATCH --signal=B:TERM@120

# One rank for each GPU. Without GPUs, ask for --ntasks-per-node instead: one rank for each task.
# With exec, the batch script's signals go to horovodrun.
exec horovodrun --resume-dir "${RESUME_DIR:-resume-$SLURM_JOB_ID}" python train.py "$@"
