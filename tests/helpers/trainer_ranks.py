"""One rank of the stock trainer and then ours: ENGINE FOLDER. Rank 0 writes what they logged."""

import functools
import json
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, DistributedType
from tools import ROOT
from trainers import exports, logged, model_of, trainer_for

from onnxtrain.runtime.stage import Stage

ZERO3 = json.loads((ROOT / "examples/zero3.json").read_text())


def options_for(engine):
    if engine == "ddp":
        return {"ddp_backend": "gloo"}
    if engine == "fsdp2":
        allow_fsdp_on_the_cpu()
        config = {"version": 2, "transformer_layer_cls_to_wrap": ["BertLayer"]}
        return {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": config}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    stage = ZERO3["zero_optimization"] if engine == "zero3" else {"stage": int(engine[-1])}
    return {"ddp_backend": "gloo", "deepspeed": ZERO3 | {"zero_optimization": stage}}


@functools.cache
def allow_fsdp_on_the_cpu():
    """Accelerate offers it only on accelerators, though FSDP2 itself runs on gloo."""
    usual = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        usual(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def gathered(model):
    """The numbers of whole parameters that this rank holds now."""
    return sum(p.numel() for p in model.parameters() if type(p) is torch.nn.Parameter)


def main(engine, folder):
    torch.set_num_threads(1)
    result, seen = {}, []
    layers = 4 if engine in ("fsdp2", "zero3") else 1  # These gather a layer at a time.
    for name, with_loss in (("stock", False), ("ours", False), ("ours with loss", True)):
        model = model_of("bert sequence", num_hidden_layers=layers)
        result["parameters"] = gathered(model)
        trainer = trainer_for(
            "bert sequence",
            Path(folder, name),
            ours=name != "stock",
            model=model,
            max_steps=6,
            use_module_with_loss=with_loss,
            optim="adamw_torch",
            **options_for(engine),
        )
        watch(trainer.model, seen)
        trainer.train()
        scores = trainer.evaluate()
        result[name] = [*logged(trainer), *logged(trainer, "grad_norm"), scores["eval_loss"]]
        result[f"{name} engine"] = getattr(trainer, "engine", None)
        result[f"{name} exports"] = name != "stock" and exports(trainer)
        result[f"{name} wrapper"] = type(trainer.model_wrapped).__name__
        if engine != "fsdp2":  # On a CPU, the stock trainer cannot save under it.
            trainer.save_model()
    if trainer.is_world_process_zero():
        Path(folder, "result.json").write_text(json.dumps(result | {"gathered": max(seen)}))
    # Gloo's threads abort the process if they let go of a tensor while Python shuts down.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def watch(model, seen, originals=(Stage.forward, Stage.backward, torch.export.export)):
    def watched(original):
        def call(*arguments, **keywords):
            seen.append(gathered(model))
            return original(*arguments, **keywords)

        return call

    Stage.forward, Stage.backward, torch.export.export = map(watched, originals)


if __name__ == "__main__":
    main(*sys.argv[1:])
