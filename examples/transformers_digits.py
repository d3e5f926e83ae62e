"""A Trainer that logs from compute_loss and a callback, and keeps its most accurate checkpoint.

python examples/transformers_digits.py
"""

import tempfile

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from hooklog.adapters.transformers import HookLogMixin


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)

    def forward(self, images, labels):
        logits = self.head(self.body(images).relu())
        return {"loss": cross_entropy(logits, labels), "logits": logits}


class DigitsTrainer(HookLogMixin, Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        hits = outputs["logits"].argmax(1) == inputs["labels"]
        # accuracy_step and accuracy_epoch in training, eval_accuracy in evaluation
        self.logbook.log("accuracy", hits.float().mean(), on_epoch=True, weight=len(hits))
        return (loss, outputs) if return_outputs else loss


class HeadNorm(TrainerCallback):
    def on_epoch_end(self, args, state, control, model, logbook, **kwargs):
        logbook.log("head_norm", model.head.weight.norm())


def set_up(folder, cls=DigitsTrainer, callback=HeadNorm):
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    rows = [{"images": x.float() / 16, "labels": y} for x, y in zip(images, labels, strict=True)]
    args = TrainingArguments(
        str(folder),
        num_train_epochs=5,
        learning_rate=0.02,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        gradient_accumulation_steps=2,
        logging_steps=10,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="accuracy",
        load_best_model_at_end=True,
        report_to="tensorboard",
        disable_tqdm=True,
        use_cpu=True,
    )
    return cls(
        Net(),
        args,
        train_dataset=rows[:1500],
        eval_dataset=rows[1500:],
        callbacks=[callback(), EarlyStoppingCallback(early_stopping_patience=3)],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trainer = set_up(folder)
        trainer.train()
        print(f"best accuracy {trainer.state.best_metric:.3f}")
