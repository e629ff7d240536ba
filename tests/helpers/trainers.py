"""Tiny Transformers jobs, to run under the stock trainer and ours."""

import copy

import peft
import quick_exports  # noqa: F401
import torch
import transformers as tf

from onnxtrain.transformers import ORTTrainer, ORTTrainingArguments

VOCABULARY, CLASSES = 97, 3


def _bert(kind, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 32}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(tf.BertConfig(vocab_size=VOCABULARY, **{"num_hidden_layers": 1} | sizes | options))


def _distilbert(kind, **options):
    quiet = dict.fromkeys(
        ["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0.0
    )
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    return kind(tf.DistilBertConfig(vocab_size=VOCABULARY, **sizes, **quiet, **options))


def _gpt2(**options):
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    return tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=VOCABULARY, **sizes | quiet | options))


def _llama_with_peft():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=VOCABULARY, **sizes, **heads))
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, lora)


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return tf.T5ForConditionalGeneration(config)


def _resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    return tf.ResNetForImageClassification(tf.ResNetConfig(num_labels=CLASSES, **sizes))


_LABELS = {"num_labels": CLASSES}
MODELS = {
    "bert sequence": lambda **more: _bert(tf.BertForSequenceClassification, **_LABELS, **more),
    "bert token": lambda: _bert(tf.BertForTokenClassification, **_LABELS),
    "bert answer": lambda: _bert(tf.BertForQuestionAnswering),
    "distilbert sequence": lambda: _distilbert(tf.DistilBertForSequenceClassification, **_LABELS),
    "distilbert token": lambda: _distilbert(tf.DistilBertForTokenClassification, **_LABELS),
    "distilbert answer": lambda: _distilbert(tf.DistilBertForQuestionAnswering),
    "gpt2 causal": _gpt2,
    "bloom causal": lambda: tf.BloomForCausalLM(
        tf.BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2)
    ),
    "peft causal": _llama_with_peft,
    "t5 translation": _t5,
    "resnet image": _resnet,
}


def model_of(name, **options):
    torch.manual_seed(0)
    return MODELS[name](**options)


def rows_of(name, count=21):
    """Of uneven lengths. In batches of four, the last of an epoch has one row."""
    random, task = torch.Generator().manual_seed(0), name.split()[1]

    def draw(limit, *shape):
        return torch.randint(1 if limit == VOCABULARY else 0, limit, shape, generator=random)

    rows = []
    for _ in range(count):
        ids = draw(VOCABULARY, length := 3 + int(draw(9)))
        row = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if task == "image":
            row = {"pixel_values": torch.randn(3, 24, 24, generator=random)}
        if task == "answer":
            row |= {"start_positions": draw(length), "end_positions": draw(length)}
        elif task == "translation":
            row["labels"] = draw(VOCABULARY, 2 + int(draw(5)))
            row["decoder_input_ids"] = torch.cat([torch.zeros(1).long(), row["labels"][:-1]])
        else:
            by_task = {"token": draw(CLASSES, length), "causal": ids}
            row["labels"] = by_task.get(task, draw(CLASSES))
        rows.append(row)
    return rows


def collate(rows):
    def padded(name):
        parts = [row[name] for row in rows]
        if parts[0].dim() != 1:
            return torch.stack(parts)
        return torch.nn.utils.rnn.pad_sequence(parts, True, -100 if name == "labels" else 0)

    return {name: padded(name) for name in rows[0]}


def trainer_for(name, folder, *, ours, model=None, kinds=None, extras=None, **options):
    """`extras` go to the trainer, and `options` to its arguments."""
    usual = (ORTTrainer, ORTTrainingArguments) if ours else (tf.Trainer, tf.TrainingArguments)
    trainer, arguments = kinds or usual
    if not ours:
        options.pop("use_module_with_loss", None)
    options = {
        **{"max_steps": 20, "learning_rate": 3e-3, "logging_steps": 1, "save_strategy": "no"},
        **{"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True},
        **options,
    }
    return trainer(
        copy.deepcopy(model) if model else model_of(name),
        arguments(str(folder), **options),
        data_collator=collate,
        train_dataset=rows_of(name),
        eval_dataset=rows_of(name, 9),
        **extras or {},
    )


def logged(trainer, key="loss"):
    return [record[key] for record in trainer.state.log_history if key in record]


def exports(trainer):
    return trainer._engines.plain.exports + trainer._engines.with_loss.exports
