"""How an embedder makes one vector of a text's tokens, as Sentence Transformers' files state it."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import msgspec
import numpy as np

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import typed
from onnxtrain.graph.storage import Array
from onnxtrain.models.backbone import LOGITS, Backbone
from onnxtrain.models.encoder_head import TOKEN_OUTPUTS

SENTENCE_CONFIG = "sentence_bert_config.json"
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each mode's name, with its switch in older files."""
_POOLED = ("sentence_embedding", "text_embeds")


class _Module(msgspec.Struct):
    path: str
    type: str


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None


class Pooling:
    """`mode` is None if the graph's `output` is pooled already. `notice` tells of a guess."""

    def __init__(self, model: Backbone) -> None:
        folder, self.notice = model.folder, ""
        modules = _modules_in(model)
        self.normalises = not modules or "Normalize" in modules
        stated = typed(folder.config("config_sentence_transformers.json"), _Prompts, folder.root)
        prompts = stated.prompts or {}
        self.prompt = prompts.get(stated.default_prompt_name or "", "")
        self.query_prompt = prompts.get("query") or self.prompt
        others = filter(None, map(prompts.get, ("document", "passage", "corpus")))
        self.document_prompt = next(others, self.prompt)
        self.lowers = bool(folder.config(SENTENCE_CONFIG).get("do_lower_case"))
        names = [name for name in (*_POOLED, *TOKEN_OUTPUTS) if name in model.outputs]
        self.output = (names or model.outputs)[0]
        if self.output == LOGITS:
            raise OnnxTrainError(f"{folder.graph} gives only logits. Export it without its head.")
        self.mode: str | None = None
        self.includes_prompt = True
        if self.output in _POOLED or len(model.shapes[self.output]) == 2:
            return
        if missing := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise OnnxTrainError(
                f"The model has {listing(sorted(missing))} after its pooling, and {folder.graph} "
                "ends before that. Export it with the output sentence_embedding."
            )
        config = folder.config(file := f"{modules.get('Pooling', '1_Pooling')}/config.json")
        named = config.get("pooling_mode") or [
            mode for mode, key in _MODES.items() if config.get(key)
        ]
        modes = [named] if isinstance(named, str) else list(named)
        if not config:
            modes, self.notice = (
                ["mean"],
                f"The model has no {file}, so it takes the mean of its tokens.",
            )
        if len(modes) != 1 or modes[0] not in _MODES:
            raise OnnxTrainError(
                f"{folder.root / file} asks for {listing(map(str, modes)) or 'no pooling'}, and "
                "not for one known kind. Export the model with the output sentence_embedding."
            )
        self.mode, self.includes_prompt = modes[0], config.get("include_prompt", True)

    def prompted(self, text: str, prompt: str) -> str:
        text = (prompt + text).strip()
        return text.lower() if self.lowers else text

    def weights(self, output: Array, spans: Sequence[tuple[int, int]]) -> Array:
        """What to multiply the output by, before a sum over its tokens.

        A row's span is from after any prompt to its end. Rows that have none get zeros.
        """
        starts, ends = np.pad(spans, [(0, len(output) - len(spans)), (0, 0)]).T[..., None, None]
        if self.mode is None:
            return np.asarray(ends > 0, np.float32)
        places = np.arange(output.shape[1])[:, None]
        inside = (places >= starts) & (places < ends)
        if self.mode == "max":
            inside = inside & (places == np.where(inside, output, -np.inf).argmax(1, keepdims=True))
        elif self.mode in ("cls", "lasttoken"):
            inside = inside & (places == (starts if self.mode == "cls" else ends - 1))
        weights = inside * (places + 1 if self.mode == "weightedmean" else 1)
        total = np.maximum(weights.sum(1, keepdims=True), 1)
        return np.asarray(weights / total ** (0.5 if "sqrt" in self.mode else 1), np.float32)


def _modules_in(model: Backbone) -> dict[str, str]:
    """Each one's folder, by its class."""
    if not (path := model.folder.root / "modules.json").exists():
        return {}
    try:
        modules = msgspec.json.decode(path.read_bytes(), type=list[_Module])
    except msgspec.DecodeError as error:
        raise OnnxTrainError(f"{path} cannot be read ({error}). Restore the file.") from None
    return {each.type.rpartition(".")[2]: PurePosixPath(each.path).name for each in modules}
