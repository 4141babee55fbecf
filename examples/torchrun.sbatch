#!/bin/bash
# PreemptionGuard under your own batch script:
#   sbatch examples/torchrun.sbatch examples/train_torchrun.py configs/demo_local.yaml
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=10
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# SLURM signals every process. The workers' guards take USR2, and torchrun must ignore it, or it would die.
srun --kill-on-bad-exit=1 bash -c 'trap "" USR2; exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=1 \
    --master-addr="$head_node" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
    "$@"
status=$?

# Before 24.05, SLURM requeues a preempted job only if it is still there when its GraceTime ends.
if ((status && $(scontrol --version | sed -E 's/[^0-9]*([0-9]+)\.([0-9]+).*/\1\2/') < 2405)); then
    # A busy controller may fail to answer, so only a clear "not preempted" ends the wait.
    until job=$(scontrol show job "$SLURM_JOB_ID") && [[ $job != *PreemptTime=[0-9]* ]]; do sleep 5; done
fi
exit $status
