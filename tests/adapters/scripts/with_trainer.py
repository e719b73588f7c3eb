import torch
import toy
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, set_seed


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def accuracy(found):
    labels = found.label_ids[:, 1:]
    return {"accuracy": float((found.predictions[:, :-1] == labels)[labels >= 0].mean())}


flags = toy.flags()
args = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    per_device_eval_batch_size=3,
    gradient_accumulation_steps=flags.accumulate,
    num_train_epochs=flags.epochs,
    max_steps=flags.steps,
    learning_rate=0.05,
    lr_scheduler_type="constant_with_warmup",
    warmup_steps=2,
    train_sampling_strategy="sequential" if flags.plain else "random",
    logging_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    load_best_model_at_end=True,
    fp16=flags.precision == "fp16",
    bf16=flags.precision == "bf16",
    dataloader_pin_memory=False,
    disable_tqdm=True,
    report_to=[],
)
set_seed(1)
rows = [{"input_ids": ids} for ids in toy.texts(flags.samples)]
trainer = Trainer(
    toy.language_model(flags.plain),
    args,
    collate,
    toy.Stream(rows) if flags.stream else rows,
    [{"input_ids": ids} for ids in toy.texts(11, seed=1)],
    compute_metrics=accuracy,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    callbacks=[EarlyStoppingCallback(5)],
)
output = trainer.train(resume_from_checkpoint=flags.resume)
if trainer.is_world_process_zero():
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy", "total_flos")
    curve = {n: [line[n] for line in trainer.state.log_history if n in line] for n in names}
    best = trainer.state.best_global_step
    mean = round(output.training_loss, 9)
    toy.write_result(trainer.model, **curve, best=best, steps=output.global_step, mean=mean)
