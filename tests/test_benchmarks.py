"""The benchmark's own logic: what it counts, and what it admits to."""

import json
import subprocess
import sys

import onnx
import pytest

from benchmarks import processes, results, table
from benchmarks.inputs import models, texts
from benchmarks.inputs.widening import widen


def entry(*rounds, peak=1e9, began="noon", losses=(3.0, 2.0, 1.0)):
    """Each round lists its steps' seconds. A step has 100 tokens."""
    runs = [
        {
            "peak": peak,
            "updates": [
                {"loss": loss, "seconds": each, "tokens": 100}
                for loss, each in zip(losses, seconds, strict=False)
            ],
        }
        for seconds in rounds
    ]
    return {"began": began, "machine": "a machine", "runs": runs}


def test_speed_leaves_out_the_warm_up_and_ratios_are_to_the_baseline():
    ours, peer = entry([50, 1, 1], [50, 0.25, 0.75]), entry([9, 2, 2], peak=4e9)
    report = table.markdown({"e2e": {"onnxtrain": ours, "peft": peer}})
    assert "| onnxtrain | 100.0, 200.0 | 0.75 | 3.00 | 1,000 MB | 0.25 | 3 | 3.0000 |" in report
    assert "not interleaved" not in report


def test_the_lead_is_also_given_over_the_fastest_peer():
    peers = {"peft": entry([9, 8]), "peft-tuned": entry([9, 3]), "peft-compile": entry([9, 4])}
    peers["peft-tuned"]["runs"][0]["updates"][0]["precision"] = "bfloat16"
    report = table.markdown({"e2e": {"onnxtrain": entry([9, 2]), **peers}})
    assert "PEFT tuned, in bfloat16. onnxtrain runs at 1.50 times its speed" in report


def test_a_run_that_only_warmed_up_has_no_speed():
    assert "| onnxtrain |  |  |  | 1,000 MB |" in table.markdown({"e2e": {"onnxtrain": entry([5])}})


def test_a_failed_peer_is_reported_with_its_cause(tmp_path):
    with pytest.raises(processes.RunError) as failure:
        processes.run([sys.executable, "-c", "import absent_peer"], tmp_path / "log.txt")
    report = table.markdown({"e2e": {"peft-nf4": entry() | {"failure": str(failure.value)}}})
    assert "| PEFT, bitsandbytes NF4 | Not run |" in report
    assert "was not run: ModuleNotFoundError: No module named 'absent_peer'" in report


def test_a_rerun_replaces_only_its_own_results_and_says_so(tmp_path):
    file = tmp_path / "results.json"
    results.store(file, "e2e", "onnxtrain", entry([1, 4]))
    results.store(file, "e2e", "peft", entry([1, 2]))
    results.store(file, "e2e", "onnxtrain", entry([1, 1], began="dusk"))
    report = table.markdown(results.load(file))
    assert "| onnxtrain | 100.0 | 1.00 | 2.00 |" in report
    assert "not interleaved" in report


def test_capped_losses_are_compared_with_the_free_ones():
    free, capped = entry([1, 1, 1]), entry([1, 1, 1], losses=(3.0, 2.25, 1.01))
    report = table.markdown({"e2e": {"onnxtrain": free}, "capped": {"onnxtrain": capped}})
    assert "by at most 2.5e-01" in report


def test_the_share_of_the_peak_is_against_the_best_library():
    ours = entry([9, 2])
    ours["runs"][0]["sgemm"] = {"onnxruntime": 150e9, "PyTorch": 300e9}
    report = table.markdown({"text": {"onnxtrain": ours}})
    assert "A step needs 304 GFLOP" in report
    assert "onnxtrain reaches 51% of that peak" in report


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no wait4")
def test_the_harness_adds_little_to_a_peak(tmp_path):
    script = (
        "import pathlib, sys, benchmarks.__main__ as harness\n"
        "for size in (200_000_000, 1):\n"
        "    child = [sys.executable, '-c', f'b\"x\" * {size}']\n"
        "    print(harness.run(child, pathlib.Path(sys.argv[1]))[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "log.txt"]
    large, small = map(int, subprocess.check_output(command, cwd=processes.ROOT).split())
    assert 200e6 < large < 250e6
    assert small < 50e6


def test_plain_rows_share_no_prefix(tmp_path):
    chat = {"messages": [{"role": "assistant", "content": "Always the same answer."}]}
    (tmp_path / "chats").write_text(json.dumps(chat))
    texts.write_plain(tmp_path / "chats", tmp_path / "plain")
    rows = [json.loads(line)["text"] for line in (tmp_path / "plain").read_text().splitlines()]
    assert len({row[0] for row in rows}) == len(rows) == 16
    assert min(len(row.split()) for row in rows) >= 4096


@pytest.mark.slow
def test_a_widened_model_has_the_form_that_the_builder_emits(tmp_path):
    def form(folder):
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        weights = {t.name: (t.data_type, list(t.dims)) for t in graph.initializer}
        values = {v.name: v.type for v in [*graph.input, *graph.output, *graph.value_info]}
        config = json.loads((folder / "genai_config.json").read_text())
        return list(graph.node), weights, values, config

    widen(models.build_phi3(tmp_path / "narrow", heads=2, layers=2), tmp_path / "widened", 2)
    built = models.build_phi3(tmp_path / "wide", heads=4, layers=2)
    assert form(tmp_path / "widened") == form(built)
