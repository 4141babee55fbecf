"""transformers_job.py FOLDER KILL_AT"""

import os
import signal
import sys

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from vissl_tb.integrations.transformers import TensorboardCallback

folder, kill_at = sys.argv[1], int(sys.argv[2])
os.makedirs(folder, exist_ok=True)
callback = TensorboardCallback(log_params_every_n_iters=10, follow_checkpoint=True)


class Killer(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == kill_at:
            callback.state()  # so that the abandoned steps are on disk
            os.kill(os.getpid(), signal.SIGKILL)


torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))
data = [{"input_ids": torch.randint(20, (5,)), "labels": index % 2} for index in range(24)]
arguments = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    max_steps=30,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=5,
    eval_on_start=True,
    save_steps=10,
    report_to="none",
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=data, eval_dataset=data, callbacks=[callback, Killer()]
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
trainer.evaluate(metric_key_prefix="test")
