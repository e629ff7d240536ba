"""Measure onnxtrain beside its peers, and write a table and a chart into the work folder.

Whatever is run replaces its own earlier results. The others stay in the report.
"""

import argparse
import datetime
import sys
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import measure, results, table
from benchmarks.processes import ROOT, RunError, machine, run
from benchmarks.rows import ROWS
from benchmarks.workspace import Workspace


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="rows and their contenders:\n"
        + "\n".join(f"  {r.name:12}{' '.join(c.name for c in r.contenders)}" for r in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names, add = [row.name for row in ROWS], parser.add_argument
    add(
        "data", type=Path, help="a folder with train.jsonl and valid.jsonl: see docs/performance.md"
    )
    add("--rows", nargs="*", choices=names, default=names, metavar="NAME", help="none: only report")
    add("--contenders", nargs="+", default=["*"], metavar="NAME", help="names, or 'onnxtrain*'")
    add("--rounds", type=positive, help="default: 2, or 1 for the rows that are about memory")
    add("--steps", type=positive, help="updates in a run, warm-up included; default: the row's")
    add("--no-scores", action="store_true", help="leave out the validation losses")
    add("--work", type=Path, default=ROOT / "runs" / "bench", help="default: runs/bench")
    options = parser.parse_args()
    for file in ("train.jsonl", "valid.jsonl"):
        if not (options.data / file).is_file():
            parser.error(f"{options.data} has no {file}")
    known = [each.name for row in ROWS if row.name in options.rows for each in row.contenders]
    for pattern in options.contenders:
        if known and not any(fnmatch(name, pattern) for name in known):
            parser.error(f"no contender is named {pattern}. Choose from: {', '.join(known)}")
    return options


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_row(row, options, workspace, file):
    """Let the contenders take turns. Returns whether all of onnxtrain's own runs finished."""
    playing = [c for c in row.contenders if any(fnmatch(c.name, p) for p in options.contenders)]
    sitting = {"began": datetime.datetime.now().isoformat(timespec="seconds"), "machine": machine()}
    entries = {contender.name: sitting | {"runs": []} for contender in playing}
    for number in range(options.rounds or row.rounds):
        for contender in playing:
            entry = entries[contender.name]
            if "failure" in entry:
                continue
            print(f"{row.name}, round {number + 1}, {contender.name}: ", end="", flush=True)
            scored = contender.scored and number == 0 and not options.no_scores
            try:
                outcome = measure.once(row, contender, workspace, options.steps, scored)
            except RunError as error:
                entry["failure"] = str(error)
                print(f"not run: {error}")
            else:
                entry["runs"].append(outcome)
                print(table.progress(row, outcome))
            results.store(file, row.name, contender.name, entry)
    return not any(each.ours and "failure" in entries[each.name] for each in playing)


def main():
    options = parse_options()
    workspace = Workspace(options.work.resolve(), options.data.resolve())
    file, report, chart = (workspace.folder / f"results.{kind}" for kind in ("json", "md", "svg"))
    finished = [run_row(row, options, workspace, file) for row in ROWS if row.name in options.rows]
    report.write_text(table.markdown(results.load(file)), encoding="utf-8")
    print(f"\n{report.read_text(encoding='utf-8')}\nThe table is in {report}")
    try:
        run([sys.executable, "-m", "benchmarks.chart", file, chart], workspace.log("chart"))
        print(f"The chart is in {chart}")
    except RunError as error:
        print(f"No chart was drawn: {error}")
    return 0 if all(finished) else 1


if __name__ == "__main__":
    sys.exit(main())
