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

# Without --signals-to-handle, USR2 kills torchrun. With it, the workers have 30 s to checkpoint.
srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=1 \
    --master-addr="$head_node" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR2 \
    "$@"
status=$?

# SLURM requeues a preempted job only if it is still there when its GraceTime ends.
while scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; do sleep 5; done
exit $status
