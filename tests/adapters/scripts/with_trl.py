import os

import toy
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

flags, is_dpo = toy.flags(), os.environ["METHOD"] == "dpo"
args = (DPOConfig if is_dpo else SFTConfig)(
    "out",
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=flags.accumulate,
    num_train_epochs=flags.epochs,
    learning_rate=0.05,
    train_sampling_strategy="sequential" if flags.plain else "random",
    logging_steps=3,
    eval_strategy="epoch",
    save_strategy="no",
    bf16=False,
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
words = Tokenizer(models.WordLevel({str(n): n for n in range(16)}, "0"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", eos_token="2")
texts = ["".join(f" {n}" for n in ids) for ids in toy.texts(flags.samples)]
columns = {"prompt": texts, "chosen": texts[::-1], "rejected": sorted(texts)}
data = Dataset.from_dict(columns if is_dpo else {"text": texts})
set_seed(1)
trainer = (DPOTrainer if is_dpo else SFTTrainer)(
    toy.language_model(flags.plain),
    args=args,
    train_dataset=data,
    eval_dataset=data.select(range(7)),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
)
trainer.train()
if trainer.is_world_process_zero():
    names = ("loss", "num_tokens", "mean_token_accuracy", "eval_loss", "eval_entropy")
    curve = {n: [line[n] for line in trainer.state.log_history if n in line] for n in names}
    toy.write_result(trainer.model, **curve, steps=trainer.state.global_step)
