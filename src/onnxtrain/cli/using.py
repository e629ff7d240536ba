"""The commands that use a trained model."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxtrain import jobs
from onnxtrain.cli import reports
from onnxtrain.cli.options import (
    AsJson,
    Base,
    CompletionColumn,
    Encoding,
    LabelColumn,
    MaxTokens,
    PairColumn,
    PromptColumn,
    Run,
    SamplingSeed,
    Scored,
    SkipBadRows,
    Subfolder,
    System,
    Target,
    Temperature,
    TextColumn,
    TopP,
)
from onnxtrain.cli.reports import show
from onnxtrain.errors import OnnxTrainError, plain


def evaluate(
    target: Target,
    data: Scored = None,
    base: Base = None,
    subfolder: Subfolder = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    pair_column: PairColumn = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    exact_match: Annotated[
        bool, Option("--exact-match", help="Also generate each answer, and count the equal ones.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score a run or a model on rows that have their answers."""
    options = dict(locals())
    del options["as_json"]
    show(jobs.evaluate(**options), as_json, reports.show_scores)


def predict(
    run: Run,
    data: Annotated[str, Option(metavar="FILE", help="Rows that need no answers.")],
    output: Annotated[Path, Option(metavar="FILE", help="A .jsonl, .csv or .tsv file to write.")],
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    max_tokens: MaxTokens = 128,
    as_json: AsJson = False,
) -> None:
    """Write each row with the answer of RUN/model beside it."""
    options = dict(locals())
    del options["as_json"]
    show(jobs.predict(**options), as_json)


def generate(
    target: Target,
    prompt: Annotated[list[str], Option(help="A user's turn. Repeat it for several answers.")],
    system: System = None,
    max_tokens: MaxTokens = 128,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: SamplingSeed = None,
    base: Base = None,
    subfolder: Subfolder = None,
    as_json: AsJson = False,
) -> None:
    """Answer prompts, each on its own."""
    options = dict(locals())
    del options["as_json"]
    show(jobs.generate(**options), as_json, reports.show_answers)


def chat(
    target: Annotated[str, Argument(metavar="RUN|MODEL", help="A run, or any language model.")],
    system: System = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: SamplingSeed = None,
    subfolder: Subfolder = None,
    as_json: AsJson = False,
) -> None:
    """Talk to a model. Each line that you type, or that a pipe gives, is a turn."""
    options = dict(locals())
    del options["as_json"]
    prompts = _typed() if sys.stdin.isatty() else _piped()
    result = jobs.chat(prompts=prompts, on_answer=None if as_json else _stream, **options)
    show(result, as_json, lambda _: None)


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows edits lines by itself.
        import readline  # noqa: F401
    print("Ctrl-C cuts an answer short, or ends the chat.", file=sys.stderr)
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return


def _piped() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    return filter(None, map(str.strip, sys.stdin))


def _stream(pieces: Iterator[str]) -> None:
    try:
        for piece in pieces:
            print(plain(piece), end="", flush=True)
    except (KeyboardInterrupt, OnnxTrainError) as error:
        if not sys.stdin.isatty():
            raise
        print(plain(str(error)), file=sys.stderr)  # A person can go on with another message.
