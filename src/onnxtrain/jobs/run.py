"""A run's folder, from Python."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.choices import ExportFormat
from onnxtrain.data.given_rows import GivenRows
from onnxtrain.files import StrPath
from onnxtrain.jobs import evaluating, exporting, predicting, talking
from onnxtrain.jobs.progress import Progress
from onnxtrain.models.generation import Generator, Sampling, turns_for
from onnxtrain.training.run_folder import RunFolder


@explained
class Run:
    """What `finetune` left at `path`. `base` is the model that it started from, if that has moved.

    Attributes:
        summary: What the command's `--json` prints, if this process has just finished the run.
    """

    def __init__(self, path: StrPath, *, base: StrPath | None = None) -> None:
        self.path, self._base = Path(path).absolute(), base
        self._folder = RunFolder(self.path)
        self._folder.describe()
        self.summary: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return self._folder.records()

    @property
    def model(self) -> Path:
        """The folder that deploys."""
        return self._folder.model

    @property
    def finished(self) -> bool:
        """Whether it has made all its steps or stopped early, and has written its model."""
        return self._folder.shipped_step is not None

    def evaluate(self, data: GivenRows | None = None, **options: Any) -> dict[str, Any]:
        """Scores on `data`, or else on the validation rows. The options are the command's."""
        return evaluating.evaluate(self.path, data, base=self._base, **options)

    def generate(
        self,
        prompt: str,
        *,
        system: str | None = None,
        max_tokens: int = 128,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """The tuned model's answer. By default it takes the likeliest token each time."""
        with Progress() as observer:
            model = talking.tuned_model(self.path, None, observer)
        generator = Generator(model, Sampling(temperature, top_p, seed))
        return generator.answer(turns_for(prompt, system), max_tokens)

    def predict(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The task's answer for each row, such as a `label` with its `score`."""
        return predicting.answers_for(self.path, rows)

    def export(
        self,
        format: ExportFormat | None = None,
        output: StrPath | None = None,
        *,
        data: GivenRows | None = None,
        adapter_bits: int | None = None,
        step: int | None = None,
    ) -> Path:
        """Write the result in another form, and return its folder."""
        written = exporting.export(
            self.path,
            format,
            output,
            data=data,
            base=self._base,
            adapter_bits=adapter_bits,
            step=step,
        )
        return Path(written["output"])
