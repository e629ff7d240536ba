"""Giving an image one label."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.image_processing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Processing,
    opened,
    require_pillow,
)
from onnxtrain.data.images import Picture, Pictures, files_under, folders_of, is_image
from onnxtrain.data.records import BadRowError, Columns, Record, column_in
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import write_json
from onnxtrain.models.folder import PREPROCESSOR
from onnxtrain.models.image_encoder import ImageEncoder
from onnxtrain.observer import Observer
from onnxtrain.tasks.classify import Classify
from onnxtrain.tasks.encoder_task import pieces
from onnxtrain.tasks.task import Recipe

_PATHS = ("path", "image", "file", "file_name")


class ClassifyImages(Classify):
    opens = ImageEncoder
    options = ("image_size", "image_mean", "image_std", "label_smoothing")
    find = staticmethod(folders_of)
    scored_together = 32
    fixed_statistics = True
    """A batch's own would make the loss depend on the size of a micro-batch."""
    model: ImageEncoder

    def __init__(
        self, model: ImageEncoder, reading: Reading, recipe: Recipe, observer: Observer
    ) -> None:
        super().__init__(model, reading, recipe, observer)
        require_pillow()
        self._stated = self._stated_processing()
        processing = replace(self._stated or self._usual_processing(), channels=model.channels)
        if model.takes_bytes:  # It scales them itself.
            processing = replace(processing, scale=1, mean=(0.0,), std=(1.0,))
        model.processing = processing.overruled(reading)
        if processing.unknown and recipe.trains:
            observer.notify(
                f"{processing.unknown}'s processor is not known, so only its size, crop, mean and "
                "deviation are followed. Check that your app prepares images in that way."
            )
        if model.size not in (None, model.processing.size):
            raise OnnxTrainError(
                f"{model.folder.graph} takes images of {model.size}, and they are prepared as "
                f"{model.processing.size}. Check --image-size and {PREPROCESSOR}."
            )

    def dataset(self, files: list[Path], progress: Progress) -> Pictures:
        return Pictures(files[0], self.reading, self.head.classes or None, progress)

    def first_row(self) -> dict[str, Any]:
        row: Any = self.corpus.train[0]
        text = "{} at {} x {}".format(row.path.name, *self.model.processing.size)
        return {"ids": [0], "label": row.label, "pieces": pieces(text, row.label)}

    def describe(self, root: Path) -> None:
        super().describe(root)
        if self.model.processing != self._stated or not (root / PREPROCESSOR).exists():
            write_json(root / PREPROCESSOR, self.model.processing.as_config())

    @property
    def question_columns(self) -> Columns:
        return Columns(_PATHS, 'a header that has "path"')

    def question_rows(self, path: Path) -> Iterator[Record]:
        """A folder's images, one image, or a table of paths."""
        if not path.is_dir() and not is_image(path):
            return super().question_rows(path)
        files = files_under(path) if path.is_dir() else [path]
        if others := sum(not is_image(file) for file in files):
            self.observer.notify(f"{path}: {others} files are not named as images, and left out.")
        images = enumerate(filter(is_image, files), 1)
        return (Record(number, {"path": str(file)}.copy, "image") for number, file in images)

    def question(self, fields: dict[str, Any]) -> Picture:
        path = Path(str(fields[column_in(fields, _PATHS, 'the name "path"')]))
        try:
            opened(path)
        except BadRowError as error:
            raise BadRowError(f"{path}: {error}") from None
        return Picture(path)

    def answers(self, questions: Iterable[Picture], most_tokens: int) -> Iterator[dict[str, Any]]:
        for some in self.grouped(questions):
            yield from map(self.answer, self.deployed(some))

    def _stated_processing(self) -> Processing | None:
        folder = self.model.folder
        if config := folder.config(PREPROCESSOR):
            return Processing.stated(config, folder.root / PREPROCESSOR)
        timm = self.model.config.get("pretrained_cfg")
        return Processing.of_timm(timm, folder.root / "config.json") if timm else None

    def _usual_processing(self) -> Processing:
        model, reading, side = self.model, self.reading, self.reading.image_size
        if (size := (side, side) if side else model.size) is None:
            raise OnnxTrainError(
                f"{model.folder.graph} has no {PREPROCESSOR}, and takes images of any size. "
                "Pass the one that it was trained on as --image-size."
            )
        mean, std = (IMAGENET_MEAN, IMAGENET_STD) if model.channels == 3 else ((0.0,), (1.0,))
        is_guess = not (reading.image_mean and reading.image_std) and not model.takes_bytes
        if is_guess and self.recipe.trains:
            self.observer.notify(
                f"The model has no {PREPROCESSOR}. Where --image-mean or --image-std is missing, "
                f"pixels from 0 to 1 get a mean of {mean} and a deviation of {std}."
            )
        return Processing(size=size, resized=size, mean=mean, std=std)
