"""A language model and padded data, small enough to train in a moment."""

import transformers

LENGTHS = [3, 8, 5, 2, 7, 8, 4, 6, 3, 5]
ROWS = [
    {
        "input_ids": [*range(1, length + 1), *[0] * (8 - length)],
        "attention_mask": [1] * length + [0] * (8 - length),
        "labels": [*range(1, length + 1), *[-100] * (8 - length)],
    }
    for length in LENGTHS
]


def tiny_gpt():
    transformers.set_seed(0)
    sizes = {"vocab_size": 10, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def trainer_for(callbacks=(), **options):
    usual = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "save_strategy": "no", "report_to": "none"}
    arguments = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **usual | options)
    return transformers.Trainer(tiny_gpt(), arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=list(callbacks))
