"""One run of one contender."""

import shutil

from benchmarks.processes import records, run


def once(row, contender, workspace, steps, scored):
    """The run's updates and peak memory, and whatever else its row reports."""
    name = f"{row.name}-{contender.name}"
    command = [
        *workspace.command(contender.command),
        "--steps",
        steps or contender.steps or row.steps,
    ]
    outcome = {}
    if contender.is_finetune:
        folder = workspace.folder / f"run-{name}"
        shutil.rmtree(folder, ignore_errors=True)
        output, outcome["peak"] = run([*command, "--output", folder, "--json"], workspace.log(name))
        summary = records(output)[-1]
        outcome |= {"state": max(summary["state_by_rank"]), "precision": summary["precision"]}
        lines = records((folder / "metrics.jsonl").read_text())
        if scored:
            outcome["stock_losses"] = {
                "base": _stock_loss(workspace["smol"], workspace),
                "exported": _stock_loss(folder / "model", workspace),
            }
        shutil.rmtree(folder)
    else:
        valid = ["--valid", workspace["valid"]] if scored else []
        output, outcome["peak"] = run([*command, *valid], workspace.log(name))
        lines = records(output)
        if scored:
            outcome["valid_loss"] = lines[-1]["valid_loss"]
    outcome["updates"] = [line for line in lines if "loss" in line]
    if row.operations:
        # Measured after every run, since a virtual machine's speed drifts.
        outcome["sgemm"] = _ask(workspace, "sgemm")
    return outcome


def _stock_loss(model, workspace):
    return _ask(workspace, "stock_score", model, workspace["valid"])["valid_loss"]


def _ask(workspace, worker, *arguments):
    command = [workspace["python"], "-m", f"benchmarks.workers.{worker}", *arguments]
    return records(run(command, workspace.log(worker))[0])[-1]
