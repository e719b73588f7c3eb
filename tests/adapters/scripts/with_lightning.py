import lightning
import torch
import toy
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

flags = toy.flags()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.network(flags.plain)
        self.accuracy, self.val_accuracy = MulticlassAccuracy(2), MulticlassAccuracy(2)
        self.outputs = []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.val_accuracy.update(logits, batch[1])
        self.outputs.append(logits)
        self.log_dict({"val": cross_entropy(logits, batch[1]), "val_accuracy": self.val_accuracy})

    def on_validation_epoch_end(self):
        self.log("rows", float(len(torch.cat(self.outputs))))
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}


class Curve(lightning.Callback):
    def __init__(self):
        self.loss, self.accuracy, self.val, self.val_accuracy, self.rows = [], [], [], [], []

    def on_train_epoch_end(self, trainer, module):
        for name, values in vars(self).items():
            if isinstance(values, list):
                values.append(float(trainer.callback_metrics[name]))


lightning.seed_everything(1)
module, curve, items = Classifier(), Curve(), toy.pairs(flags.samples)
best = ModelCheckpoint(monitor="val", filename="{step}")
trainer = lightning.Trainer(
    default_root_dir="out",
    max_epochs=flags.epochs,
    max_steps=flags.steps,
    accumulate_grad_batches=flags.accumulate,
    gradient_clip_val=1.0,
    precision={"no": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}[flags.precision],
    callbacks=[curve, best, EarlyStopping("val", patience=5)],
    logger=lightning.pytorch.loggers.CSVLogger("out"),
    log_every_n_steps=1,
    enable_progress_bar=False,
    enable_model_summary=False,
)
data, shuffles = (toy.Stream(items), False) if flags.stream else (items, not flags.plain)
loaders = DataLoader(data, 2, shuffles), DataLoader(toy.pairs(11, 1), 3)
trainer.fit(module, *loaders, ckpt_path=flags.resume)
if trainer.is_global_zero:
    lists = {name: values for name, values in vars(curve).items() if isinstance(values, list)}
    saved = torch.load(best.best_model_path, weights_only=True)["global_step"]
    toy.write_result(module, **lists, best=saved, steps=trainer.global_step)
