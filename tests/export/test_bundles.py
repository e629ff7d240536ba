"""Bundles, and the package in `js/` against the command. This runs that package's tests too."""

import datetime
import json
import os
import random
import shutil
import subprocess

import encoders
import numpy as np
import peft
import pytest
import reference
import safetensors.numpy
import tiny_models
import tools
from language import EXACT, read_log

import onnxtrain
from onnxtrain import jobs
from onnxtrain.data.examples import Mapped, draft_of
from onnxtrain.data.records import BadRowError
from onnxtrain.data.tokenizer import Tokenizer, encode
from onnxtrain.partition import stages
from onnxtrain.training import checkpoints
from tests.data.test_published_templates import TEMPLATES

JS = tools.ROOT / "js"
CHATS = [
    {"prompt": f"what is the colour of {n}", "completion": "red " * n + "a"} for n in (1, 2, 9)
]
CHATS.append({"text": "a number plus a number"})
LABELLED = [
    {"text": "the " * n + encoders.THINGS[n % 3], "label": encoders.COLOURS[n % 3]}
    for n in range(6)
]
TEXTS = [
    *("red", "what is a colour?", " a leading space", "a line\n", "<b>bold</b> and a < b"),
    *("Köln, 東京 🙂", "1. one\n2. two", "/think", "It's  3.14", "<|im_end|>", "assistant"),
]


def node(*arguments, **options):
    if not (JS / "dist").exists():
        tools.lacking("The JavaScript package is not built. Run `make tools`.")
    done = subprocess.run(["node", *arguments], cwd=JS, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_case(folder, model, rows, prompt, **options):
    """The same rows in each of three steps, by the command."""
    labels = sorted({row["label"] for row in rows if "label" in row})
    jobs.bundle(model, folder / "bundle", labels=labels, **options)
    options |= {"steps": 3, "lr": 3e-3, "schedule": "constant", "precision": "fp32"}
    run = onnxtrain.finetune(model, rows, folder / "run", valid="none", report_to="none", **options)
    answer = (
        run.predict([{"text": prompt}])[0]["label"]
        if labels
        else run.generate(prompt, max_tokens=6)
    )
    case = {"rows": rows, "lr": 3e-3, "losses": [line["loss"] for line in run.metrics]}
    scores = run.evaluate(rows)
    case |= {
        "loss": scores["loss"] if labels else scores["tuned_loss"],
        "prompt": prompt,
        "answer": answer,
    }
    (folder / "case.json").write_text(json.dumps(case))


@pytest.fixture(scope="module")
def cases(tmp_path_factory, built):
    root, bert = tmp_path_factory.mktemp("cases"), tmp_path_factory.mktemp("bert")
    encoders.export_bert(bert)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "STAGE_WEIGHTS", 20_000)
        for family in ("llama", "gemma2", "phi3-long", "qwen3.5-moe"):
            write_case(
                root / family, built(family, "int4", EXACT), CHATS, "what is a colour", rank=4
            )
        long = tiny_models.save_original("qwen2", root / "scratch", max_position_embeddings=512)
        rows = [*CHATS, {"text": "what is the colour of a number " * 50}]  # This one is recomputed.
        write_case(
            root / "long", tiny_models.build(long, long / "int4", "int4", [EXACT]), rows, "what"
        )
        write_case(root / "tied", built("llama", "fp32"), CHATS, "what", train="all")
        write_case(root / "classifier", bert, LABELLED, "the sky")
        write_case(root / "adapted classifier", bert, LABELLED, "the sky", train="lora", rank=2)
    node("--test", "test/trainer.test.mjs", env=os.environ | {"FIXTURES": str(root)})
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "phi3-long", "adapted classifier"])
def test_finetune_goes_on_from_what_javascript_saved(name, cases, tmp_path):
    run, case = (
        onnxtrain.Run(cases / name / "run"),
        json.loads((cases / name / "case.json").read_text()),
    )
    model = json.loads((run.path / "run.json").read_text())["settings"]["model"]
    options = {"adapter": cases / name / "saved", "precision": "fp32", "report_to": "none"}
    onnxtrain.finetune(model, case["rows"], tmp_path, steps=1, valid="none", **options)
    assert read_log(tmp_path)[0]["loss"] == pytest.approx(case["loss"], rel=1e-4)


@pytest.mark.slow
def test_peft_loads_what_javascript_saved(cases, original, built):
    folder = cases / "phi3-long"
    base = reference.transformers_model(original("phi3-long"), built("phi3-long", "int4", EXACT))
    loaded = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base, folder / "saved"))
    expected = peft.utils.load_peft_weights(str(onnxtrain.Run(folder / "run").export("peft")))
    assert loaded.keys() == expected.keys()
    assert max((loaded[name] - expected[name]).abs().max() for name in expected) < 1e-3


@pytest.mark.slow
def test_whole_weights_are_saved_under_their_own_names(cases):
    saved = safetensors.numpy.load_file(cases / "tied/saved/adapter_model.safetensors")
    expected = checkpoints.latest(cases / "tied/run/checkpoints", print).parameters
    assert saved.keys() == expected.keys()
    assert max(np.abs(saved[name] - expected[name]).mean() for name in saved) < 1e-5


@pytest.mark.slow
def test_the_page_in_a_browser(cases):
    if not (os.environ.get("CHROMIUM") or shutil.which("chromium")):
        tools.lacking("There is no chromium on the PATH, and CHROMIUM names none.")
    node("--test", "test/page.test.mjs", env=os.environ | {"FIXTURES": str(cases)})


def random_rows(draw):
    for _ in range(4):
        roles = ["system"] * draw.randint(0, 1) + ["user", "assistant"] * draw.randint(1, 3)
        yield {"messages": [{"role": role, "content": draw.choice(TEXTS[:7])} for role in roles]}
        yield {"prompt": draw.choice(TEXTS), "completion": draw.choice(TEXTS)}
        yield {"text": draw.choice(TEXTS) + draw.choice(TEXTS)}


def in_python(tokenizer, fields):
    try:
        draft = draft_of(dict(fields), tokenizer, Mapped())
    except BadRowError:
        return None
    row, _ = tokenizer.row(draft, encode(tokenizer.backend, [draft.text], special=False)[0])
    return {"ids": row.ids.tolist(), "supervised": row.supervised.tolist()}


@pytest.mark.slow
def test_a_row_has_pythons_tokens_and_spans_or_is_refused(built, tmp_path):
    jobs.bundle(built(), tmp_path / "bundle")
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    draw, asked, expected = random.Random(0), [], []
    for template in [None, *TEMPLATES.values()]:
        tiny_models.make_tokenizer(template and template.read_text("utf-8")).save_pretrained(
            tmp_path / "t"
        )
        if not template:
            (tmp_path / "t/chat_template.jinja").unlink(missing_ok=True)
        tokenizer, rows = Tokenizer(tmp_path / "t", datetime.date.today()), list(random_rows(draw))
        reading = tokenizer.described() | {"probes": manifest["reading"]["probes"][:1]}
        asked.append({"bundle": str(tmp_path / "bundle"), "reading": reading, "rows": rows})
        expected += [(template, row, in_python(tokenizer, row)) for row in rows]
    found = [
        row for rows in json.loads(node("test/encode.mjs", input=json.dumps(asked))) for row in rows
    ]
    for ours, (template, row, theirs) in zip(found, expected, strict=True):
        assert ours in (theirs, None), (template, row)
    assert found.count(None) < 0.2 * len(found)


def test_like_layers_share_their_graphs_and_weights_are_stored_once(
    cli, built, tmp_path, monkeypatch
):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)
    model = built("gemma3")
    cli("bundle", model, "--output", tmp_path, "--rank", 2)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert len({stage["forward"] for stage in manifest["schedule"]}) < len(manifest["schedule"]) - 1
    assert manifest["files"].keys() == {file.name for file in tmp_path.iterdir()} - {
        "manifest.json"
    }
    assert (
        manifest["files"]["weights.data"]["bytes"]
        < 1.02 * (model / "model.onnx.data").stat().st_size
    )
    assert "is a bundle" in cli("join", tmp_path, "--output", tmp_path / "a.onnx", fails=True).err


def test_wrong_labels_are_errors(cli, built, tmp_path):
    encoders.export_bert(bert := tmp_path / "bert")
    for model, labels, message in [
        (built(), "a,b", "no use for --labels"),
        (bert, "a", "two or more"),
        (bert, "a,a,b", "different labels"),
    ]:
        said = cli("bundle", model, "--output", tmp_path / "out", "--labels", labels, fails=True)
        assert message in said.err
    assert not (tmp_path / "out").exists()
