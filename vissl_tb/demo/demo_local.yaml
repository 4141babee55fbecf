# vissl-tb launch configs/demo_local.yaml
ENTRYPOINT: vissl_tb.demo.train:main
LOG_FREQUENCY: 5
CHECKPOINT:
  DIR: runs/digits
HOOKS:
  TENSORBOARD_SETUP:
    USE_TENSORBOARD: true
    LOG_PARAMS_EVERY_N_ITERS: 25
    CSV: true
MONITORING:
  MONITOR_ACTIVATION_STATISTICS: 25
DISTRIBUTED:
  BACKEND: gloo
  NUM_PROC_PER_NODE: 2
DEMO:  # not a key of vissl_tb: it passes through to the entry point
  STEPS: 600
  CHECKPOINT_EVERY: 50
  BATCH_SIZE: 48  # of all ranks together
  LR: 0.03
