"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, an .onnx file or a Hub name.")]
Target = Annotated[
    str,
    Argument(metavar="RUN|MODEL", help="A run, to compare its base and tuned models; or a model."),
]
Subfolder = Annotated[str | None, Option(metavar="PATH", help="The model's place inside MODEL.")]
Base = Annotated[
    str | None,
    Option(metavar="MODEL", help="The model that the run started from, if it has moved."),
]
Scored = Annotated[
    Path | None, Option(metavar="FILE", help="Rows to score. Default: the run's validation rows.")
]
TextColumn = Annotated[str | None, Option(metavar="NAME", help="The column or key of the text.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column or key of the label.")]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="Count bad rows and go on, instead of stopping.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
