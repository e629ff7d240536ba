"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

MODEL = Argument(metavar="MODEL", help="A folder, an .onnx file or a Hub name.")
Model = Annotated[str, MODEL]
Target = Annotated[
    str,
    Argument(metavar="RUN|MODEL", help="A run, to compare its base and tuned models; or a model."),
]
Run = Annotated[Path, Argument(metavar="RUN", help="The --output of a finetune.")]
Subfolder = Annotated[str | None, Option(metavar="PATH", help="The model's place inside MODEL.")]
Base = Annotated[
    str | None,
    Option(metavar="MODEL", help="The model that the run started from, if it has moved."),
]
Scored = Annotated[
    str | None, Option(metavar="FILE", help="Rows to score. Default: the run's validation rows.")
]
TextColumn = Annotated[str | None, Option(metavar="NAME", help="The column or key of the text.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column or key of the label.")]
PairColumn = Annotated[str | None, Option(metavar="NAME", help="That of a pair's second text.")]
PromptColumn = Annotated[str | None, Option(metavar="NAME", help="That of the question.")]
CompletionColumn = Annotated[str | None, Option(metavar="NAME", help="That of the answer.")]
System = Annotated[str | None, Option(help="A system prompt.")]
MaxTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Temperature = Annotated[
    float | None, Option(help="Sample, more freely the higher it is. Default: the likeliest token.")
]
TopP = Annotated[
    float | None, Option(help="Sample among the likeliest tokens that have this much probability.")
]
SamplingSeed = Annotated[int | None, Option(min=0, help="The same seed gives the same sample.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of text files, such as cp1250. Default: detected.")
]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="Count bad rows and go on, instead of stopping.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Train = Annotated[
    str | None,
    Option(
        metavar="lora|last:N|all|PATTERN",
        help="Commas join several, and !PATTERN leaves out. "
        "Default: lora for a language or quantized model, else all.",
    ),
]
LoraTargets = Annotated[
    str | None,
    Option(metavar="NAMES", help="Such as q_proj,v_proj. Default: the blocks' linear layers."),
]
Rank = Annotated[int, Option(min=1, help="LoRA's rank.")]
Alpha = Annotated[float, Option(help="LoRA's update is scaled by alpha/rank.")]
