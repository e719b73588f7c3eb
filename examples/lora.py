"""LoRA on distilgpt2 with peft. Every token counts alike, however long its text is.

anyrank run examples/lora.py --nproc 2 -- --text my_lines.txt
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyrank

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, help="A text on each line. Default: made-up sums.")
options = parser.parse_args()

# The base model comes from the hub at every start, so checkpoints hold only the adapter.
run = anyrank.Run(batch=16, micro_batch=4, steps=200, save_frozen=False)

if options.text:
    texts = [line for line in options.text.read_text("utf-8-sig").splitlines() if line.strip()]
else:
    sums = ([random.randrange(10) for _ in range(random.randint(2, 6))] for _ in range(400))
    texts = [f"Add {' and '.join(map(str, terms))}. That makes {sum(terms)}." for terms in sums]
held_out, train = texts[::20], [text for number, text in enumerate(texts) if number % 20]

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
adapter = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapter)
model.to(run.device).train()
model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
run.track(model=model, optimizer=optimizer)


def tokenize(lines: list[str]) -> Any:
    return tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")


def token_losses(batch: Any) -> dict[str, Tensor]:
    is_text = batch["attention_mask"][:, 1:].bool()
    logits = model(**batch, use_cache=False).logits[:, :-1][is_text]
    return {"loss": F.cross_entropy(logits, batch["input_ids"][:, 1:][is_text], reduction="none")}


for step in run.steps(anyrank.TorchData(train, tokenize, lengths=list(map(len, train)))):
    for batch in step.micro_batches():
        losses = token_losses(batch)["loss"]
        step.backward(losses.mean(), weight=len(losses))
    optimizer.step()
    if step.every(50) or step.is_last:
        run.evaluate(anyrank.TorchData(held_out, tokenize), token_losses, best="loss")

run.restore("best")
if run.is_main:
    model.save_pretrained(str(run.folder / "adapter"))
