"""Converting safetensors to an int4 genai folder, once, with the genai builder."""

import hashlib
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import filelock

from onnxtrain.data.configs import read_config
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_folder, write_json
from onnxtrain.models.folder import LICENCES, companions_in, copy_files, fingerprint

_CACHE = ("onnxtrain", "int4")
_NEEDED = ("onnxruntime_genai", "torch", "transformers")
_DECODERS = ("ForCausalLM", "ForConditionalGeneration")


def obstacle(original: Path, name: object) -> OnnxTrainError | None:
    """Why the builder will not take a Transformers folder, if its configuration shows that."""
    config = read_config(path) if (path := original / "config.json").exists() else {}
    kinds = config.get("architectures")
    if not kinds or (kinds[0].endswith(_DECODERS) and _builder_may_know(kinds[0])):
        return None
    return OnnxTrainError(
        f"{name} holds no ONNX model, and the genai builder does not convert a {kinds[0]}. "
        "Give an ONNX export of it, or train it with `onnxtrain.transformers.ORTTrainer`."
    )


def _builder_may_know(architecture: str) -> bool:
    """The builder keeps no list, and importing it loads PyTorch. But its source names each one."""
    spec = importlib.util.find_spec("onnxruntime_genai")
    source = Path(spec.origin).parent / "models" / "builder.py" if spec and spec.origin else None
    return source is None or not source.exists() or f'"{architecture}"' in source.read_text("utf-8")


def converted(original: Path, notify: Callable[[str], None]) -> Path:
    """The cached conversion of a Transformers folder, made now if there is none."""
    import huggingface_hub

    weights = sorted(original.glob("*.safetensors*"))
    identity = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in weights]
    small = {str(f.relative_to(original)): fingerprint([f]) for f in companions_in(original)}
    key = hashlib.sha256(repr((identity, small)).encode()).hexdigest()[:16]
    target = huggingface_hub.cached_assets_path(*_CACHE, key) / "model"
    with filelock.FileLock(target.with_suffix(".lock")):
        if target.exists():
            return target
        if not all(map(importlib.util.find_spec, _NEEDED)):
            raise OnnxTrainError(
                f"{original} holds safetensors, which must be converted to ONNX first. "
                "Install the `convert` extra (onnxtrain[convert]), or give an ONNX model, "
                "as with --subfolder onnx."
            )
        notify(f"Converting the model to int4, once, into {target}")
        with new_folder(target) as partial:
            # A process of its own, so that training never holds PyTorch's memory.
            command = [sys.executable, "-m", __name__, str(original), str(partial)]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                cause = (result.stderr.strip().splitlines() or [f"exit {result.returncode}"])[-1]
                raise OnnxTrainError(
                    f"The genai builder could not convert {original}: {cause}\n"
                    "Give a model that is already in ONNX."
                )
            copy_files(companions_in(original, LICENCES), original, partial)
    return target


def is_conversion(graph: Path) -> bool:
    return graph.parts[-5:-3] == _CACHE


def build(
    original: Path,
    target: Path,
    precision: str = "int4",
    options: Sequence[str] = (),
    provider: str = "cpu",
) -> None:
    """Run the builder in this process."""
    import onnxruntime_genai

    # The builder imports its own parts as top-level modules.
    folder = str(Path(onnxruntime_genai.__file__).parent / "models")
    if folder not in sys.path:
        sys.path.append(folder)
    import builder

    with tempfile.TemporaryDirectory() as scratch:
        arguments = (None, str(original), str(target), precision, provider, f"{scratch}/cache")
        extra = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        config = extra["hf_details"]["hf_config"]
        text = config.get_text_config()  # A model that also sees images nests its decoder's.
        rotary = getattr(text, "rope_parameters", None) or {}
        if is_gemma3 := text.model_type == "gemma3_text" and "full_attention" in rotary:
            # Transformers 5 nests these by layer type, and the builder reads the older form.
            config.rope_local_base_freq = rotary["sliding_attention"]["rope_theta"]
            config.rope_parameters = rotary["full_attention"]
        with _local_positions_unscaled(builder.Model) if is_gemma3 else nullcontext():
            builder.create_model(*arguments, **extra)
    # genai refuses this class by its name, and reads the same tokenizer.json under the older one.
    path = target / "tokenizer_config.json"
    if (
        path.exists()
        and (tokenizer := read_config(path)).get("tokenizer_class") == "Qwen3_5Tokenizer"
    ):
        write_json(path, tokenizer | {"tokenizer_class": "Qwen2Tokenizer"})


def _local_positions_unscaled(model: Any) -> AbstractContextManager[object]:
    """Gemma 3 stretches only its global layers' positions, and the builder would stretch all."""
    from unittest import mock

    usual = model.make_rotary_embedding_caches

    def make_caches(self: Any, **names: str) -> Any:
        if names.get("cos_cache_name") == "cos_cache_local":
            self.rope_attrs["rescale_factors"] = 1
        return usual(self, **names)

    return mock.patch.object(model, "make_rotary_embedding_caches", make_caches)


if __name__ == "__main__":
    build(Path(sys.argv[1]), Path(sys.argv[2]))
