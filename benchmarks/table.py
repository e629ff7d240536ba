"""The results as Markdown."""

from benchmarks.results import figures, ratio, speed
from benchmarks.rows import ROWS


def progress(row, run):
    rate = speed(row, run)
    return (
        f"{f'{rate:.1f} {row.unit}/s' if rate else 'only warmed up'}, {run['peak'] / 1e6:,.0f} MB, "
        f"first loss {run['updates'][0]['loss']:.4f}"
    )


def markdown(results):
    machines = sorted({entry["machine"] for row in results.values() for entry in row.values()})
    sections = [_section(row, results) for row in ROWS if row.name in results]
    return "\n\n".join([*machines, *sections]) + "\n"


def _section(row, results):
    found = figures(row, results)
    baseline = found[row.baseline]
    heads = ["", f"{row.unit.capitalize()} a second, by round", "Seconds a step", "Speed ratio"]
    heads += ["Peak memory", "Memory ratio", "Updates", "First loss", "Last loss"]
    lines = [heads, ["---"] * len(heads)]
    for each in found.values():
        cells = [each.contender.label, *(_cells(each, baseline) if each.runs else ["Not run"])]
        lines.append(cells + [""] * (len(heads) - len(cells)))
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    notes = [
        f"Ratios are to the line for {baseline.contender.label}. {_timed(row)}",
        *_lead(found),
        *_failures(found),
        *_sittings(found),
        *_compilations(found),
        *_exports(row, found),
        *_scores(found),
        *_loss_difference(row, found, results),
        *_shares_of_peak(row, found),
        *_states(found, baseline),
    ]
    return f"### {row.title}\n\n{table}\n\n" + "\n".join(f"- {note}" for note in notes)


def _cells(each, baseline):
    return [
        ", ".join(f"{value:,.1f}" for value in each.speeds),
        _number(each.step_seconds),
        _number(ratio(each.speed, baseline.speed)),
        f"{each.peak / 1e6:,.0f} MB",
        _number(ratio(each.peak, baseline.peak)),
        str(len(each.losses)),
        f"{each.losses[0]:.4f}",
        f"{each.losses[-1]:.4f}",
    ]


def _number(value):
    return "" if value is None else f"{value:.2f}"


def _timed(row):
    if not row.warmup:
        return "Speed includes the first, cold update."
    return f"Speed counts from update {row.warmup + 1}."


def _lead(found):
    peers = [each for each in found.values() if not each.contender.ours and each.speed]
    if len(peers) > 1 and (ours := found["onnxtrain"].speed):
        best = max(peers, key=lambda each: each.speed)
        precision = best.runs[0]["updates"][0].get("precision", "float32")
        yield (
            f"The fastest peer is {best.contender.label}, in {precision}. "
            f"onnxtrain runs at {ours / best.speed:.2f} times its speed."
        )


def _failures(found):
    for each in found.values():
        if cause := each.entry.get("failure"):
            what = f"failed in round {len(each.runs) + 1}" if each.runs else "was not run"
            yield f"{each.contender.label} {what}: {cause}"


def _sittings(found):
    if len({each.entry["began"] for each in found.values() if each.runs}) > 1:
        yield "These lines come from separate commands, so they were not interleaved."


def _compilations(found):
    for each in found.values():
        totals = [sum(u.get("compile_seconds", 0) for u in run["updates"]) for run in each.runs]
        if any(totals):
            yield (
                f"{each.contender.label}: the passes that compiled, or loaded cached code, took "
                f"{', '.join(f'{total:.0f}' for total in totals)} s by round, and are left out."
            )


def _exports(row, found):
    for each in found.values():
        if (
            "workers.trainer" in each.contender.command
            and each.contender.ours
            and each.step_seconds
        ):
            extra = [run["updates"][0]["seconds"] - each.step_seconds for run in each.runs]
            seconds = ", ".join(f"{value:.0f}" for value in extra)
            yield f"With its export, the first update takes {seconds} s longer, by round."


def _scores(found):
    for each in found.values():
        for run in each.runs:
            if stock := run.get("stock_losses"):
                yield (
                    f"On the stock runtime, the validation loss is {stock['base']:.4f} for the "
                    f"base model and {stock['exported']:.4f} for the one that onnxtrain exported."
                )
            if loss := run.get("valid_loss"):
                yield f"{each.contender.label} reaches a validation loss of {loss:.4f}."


def _loss_difference(row, found, results):
    for other in (other for other in ROWS if other.name == row.same_losses_as):
        ours, theirs = found["onnxtrain"].losses, figures(other, results)["onnxtrain"].losses
        if gaps := [abs(a - b) for a, b in zip(ours, theirs, strict=False)]:
            yield (
                f"Over {len(gaps)} updates, onnxtrain's losses differ from those with no cap by "
                f"at most {max(gaps):.1e}."
            )


def _states(found, baseline):
    states = {
        each.contender.label: run.get("state") for each in found.values() for run in each.runs
    }
    whole = states.get(baseline.contender.label)
    for label, state in states.items():
        if state and whole and state != whole:
            yield (
                f"{label}: a rank's weights, gradients and optimizer state take at most "
                f"{state / 1e6:,.0f} MB, which is {state / whole:.3f} of {whole / 1e6:,.0f} MB."
            )


def _shares_of_peak(row, found):
    runs = [run for each in found.values() for run in each.runs]
    rates = [(rate, name) for run in runs for name, rate in run.get("sgemm", {}).items()]
    if not rates:
        return
    peak, library = max(rates)
    yield (
        f"A step needs {row.operations / 1e9:.0f} GFLOP in matrix products. The machine's SGEMM "
        f"peak is {peak / 1e9:.0f} GFLOP/s, measured with {library}."
    )
    for each in found.values():
        # An int8 step's peak is another, which `benchmarks.kernels` measures.
        if each.step_seconds and each.runs[0].get("precision") != "int8":
            share = row.operations / each.step_seconds / peak
            yield f"{each.contender.label} reaches {share:.0%} of that peak."
