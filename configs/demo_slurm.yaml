# vissl-tb launch configs/demo_slurm.yaml SLURM.PARTITION=<yours>
# CHECKPOINT.DIR must be on a file system that the nodes share.
_BASE_: demo_local.yaml
DISTRIBUTED:
  NUM_NODES: 2
  NUM_PROC_PER_NODE: 1
SLURM:
  USE_SLURM: true
  NAME: digits
  TIME_HOURS: 0
  TIME_MINUTES: 10
  SIGNAL_DELAY_SEC: 60
