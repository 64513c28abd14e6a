"""Fine-tunes distilgpt2 (a download of 350 MB) for a few steps, and reads joules per token back from MLflow."""

import os

import mlflow
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import e2am_track as e2am

e2am.autolog(project="distilgpt2")
mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"))

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
devices = {"phone": 3, "laptop": 40, "graphics card": 300, "large electric kettle": 3000}
texts = [
    f"A {device} draws {watts} watts, so in {hours} hours it uses {watts * hours} watt-hours."
    for hours in (2, 3, 12, 100)
    for device, watts in devices.items()
]
rows = [tokenizer(text) for text in texts]

arguments = TrainingArguments(
    "checkpoints",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    logging_steps=1,
    save_strategy="no",
    report_to="mlflow",
)
Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows).train()

logged = mlflow.last_active_run()
(run,) = e2am.load(f"mlflow:{logged.info.run_id}")
assert (run.samples, run.tokens) == (len(rows), sum(len(row["input_ids"]) for row in rows))  # padding is left out
print(f"{run.samples} samples, {run.tokens} tokens, {logged.data.metrics['e2am/energy_per_token_j']:.3f} J per token")
