"""Fine-tune a Transformers classifier on a CSV file with `ORTTrainer`.

    python examples/text_classification.py --model distilbert/distilbert-base-uncased \\
        --train_file train.csv --valid_file test.csv --output_dir run --use_module_with_loss

Every option of `ORTTrainingArguments` works, such as --fp16, and --deepspeed under torchrun.
"""

import csv
from dataclasses import dataclass
from pathlib import Path

import transformers

from onnxtrain.transformers import ORTTrainer, ORTTrainingArguments


@dataclass
class Job:
    model: str
    train_file: str
    valid_file: str | None = None
    text_column: str = "text"
    label_column: str = "label"
    max_length: int = 128


def read(path, job):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if missing := {job.text_column, job.label_column} - set(reader.fieldnames or ()):
            raise SystemExit(f"{path} has no column {min(missing)}. It has: {reader.fieldnames}.")
        return [(row[job.text_column], row[job.label_column]) for row in reader]


def main():
    parser = transformers.HfArgumentParser((Job, ORTTrainingArguments), description=__doc__)
    job, arguments = parser.parse_args_into_dataclasses()
    transformers.set_seed(arguments.seed)
    train, valid = read(job.train_file, job), read(job.valid_file, job) if job.valid_file else []
    classes = sorted({label for _, label in train + valid})
    numbers = {label: index for index, label in enumerate(classes)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)

    def encoded(rows):
        cut = {"truncation": True, "max_length": job.max_length}
        return [{**tokenizer(text, **cut), "labels": numbers[label]} for text, label in rows]

    trainer = ORTTrainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(
            job.model, id2label=dict(enumerate(classes)), label2id=numbers
        ),
        arguments,
        train_dataset=encoded(train),
        eval_dataset=encoded(valid) or None,
        processing_class=tokenizer,
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(-1) == p.label_ids).mean()},
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()
    if valid:
        trainer.save_metrics("eval", trainer.evaluate())
    trainer.accelerator.wait_for_everyone()  # A rank that leaves at once may abort in gloo.
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
