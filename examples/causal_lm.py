"""Fine-tune a Transformers language model on a text file with `ORTTrainer`.

    python examples/causal_lm.py --model distilbert/distilgpt2 --train_file book.txt \\
        --output_dir run --use_module_with_loss

Every option of `ORTTrainingArguments` works, such as --fp16, and --deepspeed under torchrun.
"""

from dataclasses import dataclass
from pathlib import Path

import transformers

from onnxtrain.transformers import ORTTrainer, ORTTrainingArguments


@dataclass
class Job:
    model: str
    train_file: str
    valid_file: str | None = None
    block_size: int = 256


def blocks(path, tokenizer, size):
    """The text in rows of one length. The last row reaches back, so that no token is left out."""
    ids = tokenizer(Path(path).read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    if len(ids) < 2:
        raise SystemExit(f"{path} has nothing to learn from.")
    starts = [min(start, max(0, len(ids) - size)) for start in range(0, len(ids), size)]
    return [dict.fromkeys(("input_ids", "labels"), ids[start : start + size]) for start in starts]


def main():
    parser = transformers.HfArgumentParser((Job, ORTTrainingArguments), description=__doc__)
    job, arguments = parser.parse_args_into_dataclasses()
    transformers.set_seed(arguments.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    trainer = ORTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(job.model),
        arguments,
        data_collator=transformers.default_data_collator,
        train_dataset=blocks(job.train_file, tokenizer, job.block_size),
        eval_dataset=blocks(job.valid_file, tokenizer, job.block_size) if job.valid_file else None,
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()
    if job.valid_file:
        trainer.save_metrics("eval", trainer.evaluate())
    trainer.accelerator.wait_for_everyone()  # A rank that leaves at once may abort in gloo.
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
