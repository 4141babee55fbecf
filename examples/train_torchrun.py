"""The demo's loop without submitit: torchrun train_torchrun.py CONFIG [KEY=VALUE ...]"""

import sys

import torch.distributed as dist

import vissl_tb
from vissl_tb.demo.train import main

if __name__ == "__main__":
    cfg = vissl_tb.load_config(sys.argv[1], sys.argv[2:])
    dist.init_process_group(cfg.DISTRIBUTED.BACKEND)
    main(cfg)
    dist.destroy_process_group()
