#!/bin/bash
# sbatch [--nodes N ...] runner/train.sbatch CONFIG [--set KEY=VALUE ...]
#
# Ten minutes before the time limit the run saves and stops with status 75. The job then goes back
# into the queue, and resumes from trainer.save_dir. Submit from the environment that has megatrain.
#SBATCH --job-name=megatrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The shell handles a signal only while it waits for a job in the background.
megatrain launch --set runner.runner_type=slurm "$@" &
launcher=$!
cancelled=
trap 'interrupted=yes; kill -USR1 "$launcher"' USR1
trap 'interrupted=yes; cancelled=yes; kill -TERM "$launcher"' TERM

interrupted=yes
while [ -n "$interrupted" ]; do
    interrupted=
    wait "$launcher"
    status=$?
done

if [ "$status" = 75 ] && [ -z "$cancelled" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
