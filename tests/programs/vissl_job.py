"""vissl_job.py FOLDER KILL_AT PORT: a small supervised model, with training and test meters."""

import os
import signal
import sys
from importlib.resources import files

import torch
from omegaconf import OmegaConf
from vissl.utils.distributed_launcher import launch_distributed
from vissl.utils.hydra_config import convert_to_attrdict

from vissl_tb.integrations.vissl import hook_generator

folder, kill_at, port = sys.argv[1], int(sys.argv[2]), sys.argv[3]
node, nodes = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
SPLIT = f"""
    DATA_SOURCES: [synthetic]
    LABEL_SOURCES: [synthetic]
    LABEL_TYPE: standard
    RANDOM_SYNTHETIC_IMAGES: true
    DEFAULT_GRAY_IMG_SIZE: 32
    DATA_LIMIT: {8 * nodes}
    BATCHSIZE_PER_REPLICA: 2
    TRANSFORMS: [{{name: ToTensor}}]
"""
CHANGES = f"""
LOG_FREQUENCY: 1
TEST_MODEL: true
CHECKPOINT: {{DIR: {folder}, AUTO_RESUME: true, CHECKPOINT_FREQUENCY: 1}}
HOOKS:
  LOG_GPU_STATS: false
  MEMORY_SUMMARY: {{PRINT_MEMORY_SUMMARY: false}}
  TENSORBOARD_SETUP: {{USE_TENSORBOARD: true, LOG_PARAMS_EVERY_N_ITERS: -1, FOLLOW_CHECKPOINT: true,
    LOG_NORMS_EVERY_N_ITERS: 1}}
DATA:
  NUM_DATALOADER_WORKERS: 0
  PIN_MEMORY: false
  TRAIN:{SPLIT}
  TEST:{SPLIT}
METERS: {{name: accuracy_list_meter, accuracy_list_meter: {{num_meters: 1, topk_values: [1]}}}}
MODEL:
  GRAD_CLIP: {{USE_GRAD_CLIP: true, NORM_TYPE: 2, MAX_NORM: 0.001}}
  TRUNK: {{NAME: resnet, RESNETS: {{DEPTH: 50}}}}
  HEAD: {{PARAMS: [[mlp, {{dims: [2048, 4]}}]]}}
LOSS: {{name: cross_entropy_multiple_output_single_target}}
OPTIMIZER:
  num_epochs: 3
  param_schedulers: {{lr: {{name: linear, start_value: 0.0001, end_value: 0.0, update_interval: step}}}}
DISTRIBUTED:
  BACKEND: gloo
  NUM_NODES: {nodes}
  NUM_PROC_PER_NODE: 1
  INIT_METHOD: tcp
  RUN_ID: "127.0.0.1:{port}"
MACHINE: {{DEVICE: cpu}}
"""


def hooks_with_a_kill(cfg):
    hooks = hook_generator(cfg)
    _, ours = (hook for hook in hooks if "vissl_tb" in type(hook).__module__)
    assert not any(type(hook).__name__ == "SSLTensorboardHook" for hook in hooks)

    def on_step(task):
        if task.iteration == kill_at:
            task.get_classy_state()  # flushes, so that the abandoned steps are on disk
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    ours.on_step = on_step
    return hooks


if __name__ == "__main__":  # with several ranks, VISSL spawns
    defaults = OmegaConf.load(str(files("vissl") / "config" / "defaults.yaml"))
    del defaults["defaults"], defaults["hydra"]
    _, cfg = convert_to_attrdict(OmegaConf.merge(defaults, {"config": OmegaConf.create(CHANGES)}))
    try:
        launch_distributed(cfg, node_id=node, engine_name="train", hook_generator=hooks_with_a_kill)
    except torch.multiprocessing.ProcessExitedException as error:
        os.kill(os.getpid(), -error.exit_code)
