"""Token ids equal Transformers', and exactly the answers and their end markers are supervised."""

import numpy as np
import pytest
from rows import TODAY, answers, row_of
from tiny_models import CHATML, make_tokenizer
from tokenizers import processors

from onnxtrain import OnnxTrainError
from onnxtrain.data.records import BadRowError
from onnxtrain.data.tokenizer import Tokenizer

# Model-written templates, each with the habits of one style.
STYLES = {
    "chatml": (CHATML, "{}<|im_end|>"),
    "llama 3: a start token, a date, trimming": (
        "{{ bos_token }}{{ strftime_now('%Y') | length }}{% for m in messages %}"
        "<h>{{ m.role }}</h>\n\n{{ m.content | trim }}<eot>{% endfor %}"
        "{% if add_generation_prompt %}<h>assistant</h>\n\n{% endif %}",
        "{}<eot>",
    ),
    "phi-3: another ending for the whole text": (
        "{% for m in messages %}{{ '<h>' + m.role + '\n' + m.content + '<eot>\n' }}{% endfor %}"
        "{{ '<h>assistant\n' if add_generation_prompt else eos_token }}",
        "{}<eot>",
    ),
    "gemma: the system prompt joins the first turn": (
        "{{ bos_token }}{% for m in messages[1:] %}"
        "<h>{{ 'model' if m.role == 'assistant' else m.role }}"
        "{{ '\n' + (messages[0].content + '\n\n' if loop.first else '') + m.content | trim }}"
        "{{ '<eot>\n' }}{% endfor %}{{ '<h>model\n' if add_generation_prompt }}",
        "{}<eot>",
    ),
    "mistral: the system prompt moves to the last question": (
        "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\n\n' if loop.revindex <= 2 }}{{ m.content }}[/INST]"
        "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}",
        " {}<|im_end|>",
    ),
    "generation tags": (
        "{% for m in messages %}<h>{{ m.role }}</h>{% if m.role == 'assistant' %}"
        "{%- generation -%}{{ m.content }}<eot>{%- endgeneration -%}"
        "{% else %}{{ m.content }}<eot>{% endif %}{% endfor %}"
        "{{ '<h>assistant</h>' if add_generation_prompt }}",
        "{}<eot>",
    ),
}
CONVERSATION = [
    {"role": "system", "content": "red"},
    {"role": "user", "content": "red"},
    {"role": "assistant", "content": "red"},
    {"role": "user", "content": "what is é plus 🙂"},
    {"role": "assistant", "content": "blue 🙂\nassistant"},
]


def load(folder, template):
    theirs = make_tokenizer(template)
    theirs.add_tokens(["<h>", "</h>", "<eot>"], special_tokens=True)
    theirs.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    theirs.save_pretrained(folder)
    return Tokenizer(folder, TODAY), theirs


@pytest.mark.parametrize("style", STYLES)
def test_ids_and_supervised_tokens(style, tmp_path):
    template, form = STYLES[style]
    ours, theirs = load(tmp_path, template)
    row = row_of(ours, messages=CONVERSATION)
    assert row.ids.tolist() == theirs.apply_chat_template(CONVERSATION)["input_ids"]
    assert answers(ours, row) == [form.format(turn["content"]) for turn in CONVERSATION[2::2]]


def test_what_the_template_adds_to_an_answer_is_supervised(tmp_path):
    thinking = "{{ '<think></think>' if loop.last and message.role == 'assistant' }}"
    template = CHATML.replace(" + message['content']", " }}" + thinking + "{{ message['content']")
    ours, _ = load(tmp_path, template)
    first, last = answers(ours, row_of(ours, messages=CONVERSATION))
    assert first == "red<|im_end|>"
    assert last.startswith("<think></think>blue")


def test_a_tool_call_is_supervised(tmp_path):
    calls = "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    ours, _ = load(tmp_path, CHATML.replace(" + '<|im_end|>", " }}" + calls + "{{ '<|im_end|>"))
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "é"}]}
    row = row_of(
        ours, messages=[CONVERSATION[1], call, {"role": "tool", "content": "3"}, CONVERSATION[2]]
    )
    assert answers(ours, row) == ['{"name": "é", "arguments": {}}<|im_end|>', "red<|im_end|>"]


def test_prompt_and_completion_are_a_turn_each(tmp_path):
    ours, _ = load(tmp_path, CHATML)
    row, expected = (
        row_of(ours, prompt="red", completion="red"),
        row_of(ours, messages=CONVERSATION[1:3]),
    )
    np.testing.assert_array_equal([row.ids, row.supervised], [expected.ids, expected.supervised])


def test_without_a_template(tmp_path):
    ours, _ = load(tmp_path, None)
    row = row_of(ours, prompt="what is", completion=" red")
    assert ours.decode(row.ids.tolist()) == "<|im_start|>what is red<|im_end|>"
    assert answers(ours, row) == [" red<|im_end|>"]
    assert answers(ours, row_of(ours, text="what is red")) == ["what is red<|im_end|>"]
    with pytest.raises(BadRowError, match="no chat template"):
        row_of(ours, messages=CONVERSATION)


def test_a_template_runs_in_the_sandbox(tmp_path):
    with pytest.raises(OnnxTrainError, match=r"chat_template\.jinja.*unsafe"):
        load(tmp_path, "{{ messages.__class__.__name__ }}")
