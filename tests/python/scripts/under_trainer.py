"""usage: under_trainer.py FOLDER SHARDING [CHECKPOINT]. A lone process uses no lockstep."""

import os
import sys

import torch
import transformers

folder, sharding, ranks = sys.argv[1], sys.argv[2], int(os.environ.get("WORLD_SIZE", 1))
# Otherwise the Trainer's device is "cpu:0", to which its resume cannot load.
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
transformers.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
config = transformers.Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=1)
model = transformers.AutoModelForCausalLM.from_config(config)
data = [
    {"input_ids": tokens, "labels": tokens.where(torch.arange(9) < 3 + index % 7, -100)}
    for index, tokens in enumerate(torch.randint(50, (32, 9)))
]
args = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    ddp_backend="gloo" if ranks > 1 else None,
    per_device_train_batch_size=4 // ranks,
    gradient_accumulation_steps=2,
    train_sampling_strategy="sequential",
    learning_rate=1e-2,
    adam_epsilon=1e-3,
    weight_decay=0.1,
    max_grad_norm=0.5,
    max_steps=4,
    save_steps=2,
    logging_steps=1,
    disable_tqdm=True,
    report_to=[],
)
trainer = transformers.Trainer(model, args, train_dataset=data)
if ranks > 1:
    import lockstep

    lockstep.DistributedDataParallel(model, sharding=sharding).prepare_trainer(trainer)
trainer.train(*sys.argv[3:])
trainer.save_model()
trainer.accelerator.end_training()
