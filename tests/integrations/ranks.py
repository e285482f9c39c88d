"""Runs the switch under diffusers' context parallelism, in real processes over gloo.

`python ranks.py FOLDER` forks the ranks, which write their findings to FOLDER/RANK.json.
"""

import json
import multiprocessing
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import diffusers
import quick_linear
import torch
import torch.distributed as dist
import video_models as models
from torch.distributed.device_mesh import init_device_mesh

from jitattn import Calibration
from jitattn.integrations._shared.video import pieces
from jitattn.integrations.diffusers import calibrate_sol_attn, disable_sol_attn, enable_sol_attn

RANKS = 2


def wan(heads=2, size=(5, 20, 22)):
    run = models.Wan(heads=heads)
    run.inputs["hidden_states"] = run.inputs["hidden_states"][:, :, : size[0], : size[1], : size[2]]
    return run


def first_frame_given():
    """A timestep for each token. Those of the first rank are all 0."""
    run = wan(size=(2, 20, 22))
    run.timesteps = lambda timestep: (torch.arange(220) >= 110).expand(2, -1) * timestep
    return run


def odd_minimax():
    run = models.MiniMax()
    run.inputs = {name: x.bfloat16() if x.dim() == 3 else x for name, x in run.more_inputs(text=7).items()}
    return run


UNEVEN = {"ulysses_anything": True}
ULYSSES = {
    "wan": (wan, {}),
    "odd tokens and heads": (lambda: wan(heads=3, size=(5, 18, 22)), UNEVEN),
    "first frame given": (first_frame_given, {}),
    "minimax, odd tokens": (odd_minimax, UNEVEN),
}


def parallelize(run, plan=None, **degrees):
    config = diffusers.ContextParallelConfig(**degrees)
    config.mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    run.model.enable_parallelism(config=config, cp_plan=plan)
    # diffusers gives MiniMax-H3's text refiner the whole text on every rank, and still exchanges it, so the
    # refiner sees each key twice. That is the same average rounded otherwise, with or without Sol-Attn.
    for name, layer in run.model.named_modules():
        if name.startswith("token_refiner.") and hasattr(layer, "processor"):
            layer.processor._parallel_config = None


def all_gather(parts, tensor, group):
    """NCCL gathers parts of different sizes, and gloo does not."""
    parts[dist.get_rank(group)].copy_(tensor)
    for source, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=source)


def flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=None):
    """PyTorch has this op, which diffusers' ring calls, only for GPUs."""
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
    nothing = torch.empty(0)
    return out, lse, nothing, nothing, 0, 0, nothing, nothing, nothing


def ulysses(build, options, switch_first, shapes):
    """A dense step and a sparse one, alone and then among the ranks."""
    run, settings = build(), {"dense_steps": 1, "dense_layers": [1]}
    enable_sol_attn(run.model, **settings)
    dense, alone = run(500), run(499)
    whole, calls = shapes[-1], enable_sol_attn(run.model, **settings)
    if not switch_first:
        disable_sol_attn(run.model)
    parallelize(run, ulysses_degree=RANKS, **options)
    if not switch_first:
        calls = enable_sol_attn(run.model, **settings)
    errors = [models.error(run(500), dense), models.error(run(499), alone)]
    return {
        "errors": errors,
        "effect": models.error(alone, dense),
        "calls": calls,
        "shapes": [whole, shapes[-1]],
    }


def mixed(calibration):
    """With the second head alone in content order, so that each rank has orders of its own."""
    (part,) = calibration.transformers
    orders = ["content" if head == 1 else "raster" for head in range(part.layers[0].calibration.heads)]
    layers = tuple(x._replace(calibration=Calibration(x.calibration.tau, orders)) for x in part.layers)
    return replace(calibration, transformers=(part._replace(layers=layers),))


def calibrated(heads, options, folder):
    """A calibration made alone and one made among the ranks, and two steps under the second's file."""
    run, path = wan(heads, size=(4, 16, 20)), folder / f"{heads}-heads.json"
    models.group_keys(run.model)
    dense = run(499)
    alone = calibrate_sol_attn(run.model, run, density=0.7, progress=False)

    def two_steps(calibration):
        enable_sol_attn(run.model, dense_steps=0, calibration=calibration, keep_order=2)
        out = [run(500), run(499)][1]
        disable_sol_attn(run.model)
        return out

    expected = two_steps(mixed(alone))
    parallelize(run, ulysses_degree=RANKS, **options)
    together = calibrate_sol_attn(run.model, run, density=0.7)
    mixed(together).save(path)
    return {
        "choices": [
            [x.calibration.to_dict() for x in each.transformers[0].layers] for each in (alone, together)
        ],
        "error": models.error(two_steps(path), expected),
        "effect": models.error(expected, dense),
    }


def staying_dense():
    """The counters of the calls that Sol-Attn must leave alone."""
    outcomes = {}
    run = wan(size=(1, 8, 8))
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0)
    parallelize(run, ulysses_degree=RANKS)
    run(grad=True)
    outcomes["gradient"] = calls

    run = models.Hunyuan(lengths=(models.TEXT, models.TEXT))
    parallelize(run, {}, ulysses_degree=RANKS)
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0)
    run.inputs["hidden_states"] = run.inputs["hidden_states"][..., :1, :8, :8]
    run()
    outcomes["joint"] = calls

    run = wan()
    dense = run()
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0)
    run.model.set_attention_backend("_native_flash")
    parallelize(run, ring_degree=RANKS)
    return outcomes | {"ring": calls, "ring error": models.error(run(), dense)}


def rank(index, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "cpu:gloo", store=store, rank=index, world_size=RANKS, timeout=timedelta(seconds=120)
    )
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    dist.all_gather = all_gather
    torch.library.impl("aten::_scaled_dot_product_flash_attention", "CPU", flash_attention)
    shapes, sol_attn = [], pieces.sol_attn

    def spy(q, k, v, **options):
        shapes.append(list(q.shape))
        return sol_attn(q, k, v, **options)

    pieces.sol_attn = spy
    found = {name: ulysses(*case, turn % 2, shapes) for turn, (name, case) in enumerate(ULYSSES.items())}
    found["calibrated"] = [calibrated(2, {}, folder), calibrated(3, UNEVEN, folder)]
    (folder / f"{index}.json").write_text(json.dumps(found | staying_dense()))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.nn.Linear.forward = quick_linear.forward
    _ = (
        diffusers.WanTransformer3DModel,
        diffusers.MiniMaxH3Transformer3DModel,
    )  # imported once, before the fork
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, args=(index, Path(sys.argv[1]))) for index in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
