"""From an image's file to a model's pixels, as the model's own files or the user's flags say."""

import importlib.util
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta

from onnxtrain.data.corpus import Reading
from onnxtrain.data.records import BadRowError
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import typed
from onnxtrain.graph.storage import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS, _MOST_ASPECT = 80_000_000, 200
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
"""Pillow would start other programs for some of the rest."""
_BILINEAR, _BICUBIC, _UNCROPPED_FROM = 2, 3, 384
_FAMILIES = (
    *("", "Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1"),
    *("MobileNetV2", "MobileViT", "PoolFormer", "Siglip", "ViT"),
)
"""The processors whose results ours are tested against."""
_Side = Annotated[int, Meta(gt=0, le=8192)]


class _Size(msgspec.Struct, forbid_unknown_fields=True):
    height: _Side | None = None
    width: _Side | None = None
    shortest_edge: _Side | None = None


class _Stated(msgspec.Struct):
    """Transformers' `preprocessor_config.json`."""

    image_processor_type: str = ""
    feature_extractor_type: str = ""
    size: _Side | _Size | None = None
    crop_size: _Side | _Size | None = None
    crop_pct: Annotated[float, Meta(gt=0.1, le=1)] | None = None
    resample: Annotated[int, Meta(ge=0, le=5)] = _BILINEAR
    do_resize: bool = True
    do_center_crop: bool | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool | None = None
    include_top: bool = False
    do_flip_channel_order: bool = False
    image_mean: float | list[float] | None = None
    image_std: float | list[float] | None = None

    @property
    def family(self) -> str:
        name = self.image_processor_type or self.feature_extractor_type
        return re.sub("(ImageProcessor|FeatureExtractor).*", "", name)


@dataclass(frozen=True, kw_only=True)
class Processing:
    """Resize, cut the middle `size` out, scale, and normalise. Sizes are heights and widths."""

    size: tuple[int, int]
    resized: int | tuple[int, int] | None
    """One number is for the shorter side."""
    resample: int = _BILINEAR
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_bgr: bool = False
    channels: int = 3
    unknown: str | None = None
    """The processor's name, if it may do more than its keys say."""

    @classmethod
    def stated(cls, config: Mapping[str, Any], path: Path) -> Self:
        given = typed(config, _Stated, path)
        crops = given.crop_size is not None and given.do_center_crop is not False
        resized, crop = _sides(given.size), _sides(given.crop_size) if crops else None
        if isinstance(resized, int) and given.crop_pct and not crops:  # ConvNeXt's and ResNet's.
            crop = resized
            resized = int(crop / given.crop_pct) if crop < _UNCROPPED_FROM else (crop, crop)
        elif isinstance(resized, int) and given.family in ("Levit", "PoolFormer"):
            resized = int(resized / given.crop_pct if given.crop_pct else resized * (256 / 224))
        elif isinstance(given.size, int) and not crops:
            resized = given.size, given.size
        if (size := crop or resized) is None or given.rescale_offset:
            raise OnnxTrainError(
                f"{path} gives no size, or has a rescale_offset. Remove the file, and pass "
                "--image-size, --image-mean and --image-std."
            )
        usually = given.family != "MobileViT"
        normalises = usually if given.do_normalize is None else given.do_normalize
        mean, std = (given.image_mean, given.image_std or 1) if normalises else (0, 1)
        return cls(
            size=(size, size) if isinstance(size, int) else size,
            resized=resized if given.do_resize else None,
            resample=given.resample,
            scale=given.rescale_factor if given.do_rescale else 1,
            mean=tuple(np.ravel(mean or 0).tolist()),
            # EfficientNet's classifiers divide twice.
            std=tuple((np.ravel(std) ** (1 + given.include_top)).tolist()),
            is_bgr=given.do_flip_channel_order,
            unknown=None if given.family in _FAMILIES else given.family,
        )

    @classmethod
    def of_timm(cls, config: Mapping[str, Any], path: Path) -> Self:
        """From the `pretrained_cfg` of its `config.json`."""
        side, fraction = (config.get("input_size") or [None])[-1], config.get("crop_pct") or 1
        stated = {"size": side and int(side / fraction), "crop_size": side}
        stated |= {"image_mean": config.get("mean"), "image_std": config.get("std")}
        resample = _BICUBIC if config.get("interpolation") == "bicubic" else _BILINEAR
        return cls.stated(stated | {"resample": resample}, path)

    def overruled(self, reading: Reading) -> Self:
        """By the flags. A crop stays the same fraction of the image."""
        changes: dict[str, Any] = {}
        if side := reading.image_size:
            grown = np.multiply(self.resized or self.size, side) // np.array(self.size)
            is_short = isinstance(self.resized, int)
            resized = int(grown[0]) if is_short else tuple(grown.tolist())
            changes = {"size": (side, side), "resized": resized}
        for name, text in {"mean": reading.image_mean, "std": reading.image_std}.items():
            try:
                changes |= {name: tuple(map(float, text.split(",")))} if text else {}
            except ValueError:
                raise OnnxTrainError(
                    f"--image-{name} takes numbers, such as 0.5,0.5,0.5."
                ) from None
        result = replace(self, **changes)
        fits = {len(result.mean), len(result.std)} <= {1, self.channels}
        if not fits or not np.isfinite(result.mean + result.std).all() or min(result.std) <= 0:
            raise OnnxTrainError(
                f"The images' mean and deviation are {result.mean} and {result.std}. Pass "
                f"--image-mean and a positive --image-std, each with 1 or {self.channels} numbers."
            )
        return result

    def as_config(self) -> dict[str, Any]:
        """For Transformers' most general processor, which is CLIP's."""
        sides = ("height", "width")
        resized = self.resized or self.size
        size = (
            {"shortest_edge": resized}
            if isinstance(resized, int)
            else zip(sides, resized, strict=True)
        )
        return {
            "image_processor_type": "CLIPImageProcessor",
            **{"do_resize": bool(self.resized), "size": dict(size), "resample": self.resample},
            **{"do_center_crop": True, "crop_size": dict(zip(sides, self.size, strict=True))},
            **{"do_rescale": True, "rescale_factor": self.scale, "do_normalize": True},
            "image_mean": np.resize(self.mean, self.channels).tolist(),
            "image_std": np.resize(self.std, self.channels).tolist(),
            **{"do_convert_rgb": self.channels == 3, "do_flip_channel_order": self.is_bgr},
        }

    def pixels(self, path: Path) -> Array:
        """As `[height, width, channels]`."""
        try:
            image = opened(path).convert("RGB" if self.channels == 3 else "L")
        except BadRowError as error:
            raise OnnxTrainError(f"{path} has changed since it was checked: {error}.") from None
        if isinstance(self.resized, int):
            width, height = (self.resized * side // min(image.size) for side in image.size)
            image = image.resize((width, height), self.resample)
        elif self.resized:
            image = image.resize(self.resized[::-1], self.resample)
        height, width = self.size
        left, top = (image.width - width) // 2, (image.height - height) // 2
        pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + width, top + height))))
        mean, std = (np.array(each, np.float32) for each in (self.mean, self.std))
        scaled = (pixels * np.float32(self.scale) - mean) / std
        return np.asarray(scaled[..., ::-1] if self.is_bgr else scaled)


def require_pillow() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise OnnxTrainError("Reading images needs the `images` extra (onnxtrain[images]).")


def opened(path: Path) -> "Image":
    """As a viewer shows it: upright, at 8 bits, and over white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            short, long = sorted(file.size)
            if short * long > MOST_PIXELS or long > _MOST_ASPECT * short:
                raise BadRowError(f"it has {file.width} x {file.height} pixels. Make it smaller")
            image = ImageOps.exif_transpose(file)
    except BadRowError:
        raise
    except Image.DecompressionBombError:
        raise BadRowError(f"it has more than {MOST_PIXELS:,} pixels. Make it smaller") from None
    except Exception as error:  # Each decoder has errors of its own.
        cause = "its format is not known" if isinstance(error, UnidentifiedImageError) else error
        raise BadRowError(f"it cannot be read ({cause}). Save it again as JPEG or PNG") from None
    if image.mode == "F":
        raise BadRowError("its pixels are floats, of no known range. Save it at 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image


def _sides(size: int | _Size | None) -> int | tuple[int, int] | None:
    if not isinstance(size, _Size):
        return size
    return (size.height, size.width) if size.height and size.width else size.shortest_edge
