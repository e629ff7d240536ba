"""Whether onnxruntime-genai, which has a tokenizer of its own, will feed the tokens we train on."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Sequence

from onnxtrain.data.tokenizer import Tokenizer, encode
from onnxtrain.models.folder import GENAI_CONFIG, ModelFolder

_SECONDS = 60
# A process of its own, so that training never holds genai's memory.
_ENCODE = """
import json, sys, onnxruntime_genai
tokenizer = onnxruntime_genai.Tokenizer(sys.argv[1])
tokenizer.update_options(add_special_tokens="false")
print(json.dumps([tokenizer.encode(text).tolist() for text in json.load(sys.stdin)]))
"""


def difference(folder: ModelFolder, tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """A notice, if genai is installed and reads any of the texts as other tokens."""
    if not folder.config(GENAI_CONFIG) or not importlib.util.find_spec("onnxruntime_genai"):
        return None
    command = [sys.executable, "-P", "-c", _ENCODE, str(folder.tokenizer)]
    try:
        done = subprocess.run(
            command, input=json.dumps(texts).encode(), capture_output=True, timeout=_SECONDS
        )
        theirs = json.loads(done.stdout.splitlines()[-1]) if not done.returncode else None
    except subprocess.TimeoutExpired:
        return "onnxruntime-genai's tokenizer took too long, so ours is not compared with it."
    if theirs is None:
        cause = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        return f"onnxruntime-genai cannot load the tokenizer in {folder.tokenizer}: {cause}"
    ours = [each.ids for each in encode(tokenizer.backend, list(texts), special=False)]
    if not (pairs := [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]):
        return None
    is_same = [a == b for a, b in zip(*pairs[0], strict=False)]
    place = max(0, [*is_same, False].index(False) - 1)
    trained, fed = (
        [tokenizer.backend.id_to_token(each) for each in ids[place : place + 3]] for ids in pairs[0]
    )
    return (
        f"onnxruntime-genai splits {len(pairs)} of the first {len(texts)} rows into other tokens "
        f"than tokenizer.json does: {fed}, where training has {trained}. To give the deployed "
        "model what it learned, encode its prompts with tokenizer.json."
    )
