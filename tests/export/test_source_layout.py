"""A folder that is laid out for transformers.js, from training to an answer under Node."""

import json
import shutil
import subprocess

import onnx
import pytest
from language import make_rows, stock_loss
from tiny_models import CHATML
from tools import installed

import onnxtrain
from onnxtrain import jobs

QUESTION, ANSWER = "what is the colour of a number", "green plus blue"
TURNS = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
ASK = """
import { env, pipeline } from "@huggingface/transformers";
env.allowRemoteModels = false;
const [folder, content] = process.argv.slice(1);
const generate = await pipeline("text-generation", folder, { dtype: "q4" });
const [result] = await generate([{ role: "user", content }], { max_new_tokens: 12 });
console.log(JSON.stringify(result.generated_text.at(-1).content));
"""


def files_of(folder):
    return {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(params=["one file", "weights apart"])
def source(request, original, built, tmp_path):
    """Its model stops at a token other than the one that ends a turn."""
    folder = tmp_path / "source"
    shutil.copytree(original("llama"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "onnx").mkdir()
    is_apart = request.param == "weights apart"
    place = {"save_as_external_data": is_apart, "location": "model_q4.onnx_data"}
    model = onnx.load(built() / "model.onnx")
    for cache in (each for each in model.graph.input if each.name.startswith("past")):
        cache.type.tensor_type.shape.dim[3].dim_value = 16  # transformers.js reads it there.
    onnx.save(model, folder / "onnx/model_q4.onnx", **place)
    for name in ("config.json", "generation_config.json"):
        config = json.loads((folder / name).read_text()) | {"eos_token_id": 0}
        config["transformers.js_config"] = {"use_external_data_format": is_apart}
        (folder / name).write_text(json.dumps(config))
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": CHATML}))
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.fixture
def run(source, tmp_path):
    options = {"steps": 40, "lr": 5e-3, "valid": [{"messages": TURNS}], "report_to": "none"}
    return onnxtrain.finetune(source, [{"messages": TURNS}], tmp_path / "run", **options)


def test_the_files_are_the_sources(source, run):
    before, after = files_of(source), files_of(run.export("source"))
    assert before.keys() == after.keys()
    changed = {name for name in before if before[name].read_bytes() != after[name].read_bytes()}
    assert changed == {"generation_config.json", *(name for name in before if "onnx" in name)}
    assert json.loads(after["generation_config.json"].read_text())["eos_token_id"] == [0, 2]
    old, new = (onnx.load(each["onnx/model_q4.onnx"]).graph for each in (before, after))
    assert (old.input, old.output) == (new.input, new.output)
    assert jobs.generate(run.path / "source", QUESTION)["answers"][0]["model"] == ANSWER


@pytest.mark.slow
def test_transformers_js_gives_the_tuned_answer(source, run):
    prefix, _ = installed("js/node_modules/@huggingface/transformers")

    def answer_of(folder):
        command = ["node", "--input-type=module", "--eval", ASK, folder, QUESTION]
        done = subprocess.run(command, cwd=prefix / "js", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout.splitlines()[-1])

    assert answer_of(source) != ANSWER
    assert answer_of(run.export("source")) == ANSWER
    assert answer_of(run.export("source", run.path / "small", adapter_bits=8)) == ANSWER


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "provider"), [(16, "cpu"), (3, "cuda")])
def test_adapters_in_8_bits_are_smaller_and_their_cost_is_reported(
    rank, provider, built, finetune, cli, chat_file, tmp_path
):
    folder = built("llama", "int4", "accuracy_level=0", provider=provider)
    finetune("--steps", 8, "--rank", rank, "--valid", chat_file, model=folder)
    arguments = "export", tmp_path / "run", "--format", "genai", "--json"
    report = json.loads(cli(*arguments, "--adapter-bits", 8).out)
    assert report["8_bit_adapters_loss"] != report["float_adapters_loss"]
    assert report["8_bit_adapters_loss"] == pytest.approx(report["float_adapters_loss"], rel=2e-3)
    small, usual = tmp_path / "run/genai", tmp_path / "run/model"
    assert "MatMul" not in {node.op_type for node in onnx.load(small / "model.onnx").graph.node}
    rows = make_rows()
    losses = [stock_loss(each / "model.onnx", rows) for each in (small, usual)]
    assert losses[0] == pytest.approx(losses[1], rel=5e-3)
    if rank == 16:
        sizes = [(each / "model.onnx.data").stat().st_size for each in (small, usual, folder)]
        assert sizes[0] - sizes[2] < (sizes[1] - sizes[2]) / 2
    assert "--adapter-bits takes 8" in cli(*arguments, "--adapter-bits", 4, fails=True).err
