"""Sol-Attn on a trained encoder's activations: the default beside a calibration from another clip.

python benchmarks/trained.py SEEN.mp4 UNSEEN.mp4 [MORE.mp4 ...]

Each layer is calibrated on the first clip, to the error that the default has there. Every layer is judged on
the dense model's activations, and the drift on runs that are sparse throughout. With `--model
facebook/dinov2-small`, an image encoder, the frames' tokens are joined, and there is no drift to report.
It needs transformers and opencv-python-headless. Times need a GPU.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import cv2
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import jitattn
from jitattn.harness import timing
from jitattn.ops.sol_attn.calibrate import measure
from jitattn.ops.sol_attn.curves import Curves, choose

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, which both models expect
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor | None]
Figures = dict[str, float]


def read_clip(path: str, frames: int, size: int) -> Tensor:
    """The central square of the first frames, as [frames, 3, size, size]."""
    video, squares = cv2.VideoCapture(path), []
    while len(squares) < frames:
        found, frame = video.read()
        if not found:
            raise SystemExit(f"{path} gives {len(squares)} frames, and --frames is {frames}")
        side = min(frame.shape[:2])
        top, left = ((x - side) // 2 for x in frame.shape[:2])
        squares.append(torch.from_numpy(frame[top : top + side, left : left + side]))
    pixels = torch.stack(squares).to(DEVICE).permute(0, 3, 1, 2).flip(1) / 255  # OpenCV gives BGR
    pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    mean, deviation = pixels.new_tensor([MEAN, DEVIATION])[..., None, None]
    return ((pixels - mean) / deviation).to(DTYPE)


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*(x.to(DTYPE).transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


class Encoder:
    def __init__(self, name: str, size: int) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        self.takes_video = config.model_type == "vjepa2"
        config.crop_size = size  # from which V-JEPA 2 takes each token's position
        transformers.AttentionInterface.register("trained", self._attention)
        load = partial(transformers.AutoModel.from_pretrained, attn_implementation="trained", dtype=DTYPE)
        self.model = load(name, config=config).to(DEVICE)

    def features(self, clip: Tensor, attend: Attend) -> Tensor:
        """`attend` takes each layer's number, q, k and v. Where it returns None, the layer is dense."""
        self._attend, self._layers = attend, count()
        out = self.model(clip[None], skip_predictor=True) if self.takes_video else self.model(clip)
        return out.last_hidden_state.float()

    def _attention(self, _: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any) -> Any:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        joined = (x.flatten(0, 1)[None].bfloat16().contiguous() for x in (q, k, v))
        out = self._attend(next(self._layers), *joined)
        return (dense(q, k, v) if out is None else out.to(DTYPE)).contiguous(), None


def judge(q: Tensor, k: Tensor, v: Tensor, calibration: jitattn.Calibration) -> Figures:
    """Of one layer. Errors are squared, so that each figure's mean over the layers is the model's."""
    default = partial(jitattn.sol_attn, q, k, v)
    afresh = partial(default, calibration=calibration)
    expected, figures = dense(q, k, v).float(), {}
    for name, call in (("default", default), ("calibrated", afresh)):
        out, density = call(return_density=True)
        squares = (out - expected).square().sum((0, 1, 3)) / expected.square().sum((0, 1, 3))
        figures |= {f"{name} error": squares.mean().item(), f"{name} density": density.mean().item()}
    if q.is_cuda:
        order = partial(jitattn.sol_attn_order, q, k, calibration=calibration)
        calls = {"default": default, "afresh": afresh, "kept": partial(afresh, order=order()), "order": order}
        rounds = timing.take_turns(calls | {"dense": partial(dense, q, k, v)}, 1, turn_microseconds=0)
        figures |= {name: statistics.median(times) / 1000 for name, times in rounds.items()}
    return figures


def report(layers: Sequence[Figures]) -> None:
    whole = {name: statistics.mean(x[name] for x in layers) for name in layers[0]}
    rows = [("error", "default error", "calibrated error", 0.5, max)]
    rows += [("exact blocks", "default density", "calibrated density", 1, max)]
    if "afresh" in whole:
        rows += [(f"ms, order {name}", "default", name, 1, min) for name in ("afresh", "kept")]
    print(f"{'':18}{'default':>9}{'calibrated':>12}{'ratio':>8}{'worst layer':>13}")
    for label, default, calibrated, power, worst in rows:
        sign = 1 if worst is max else -1  # times are given as speed-ups
        ratio, *ratios = ((x[calibrated] / x[default]) ** (sign * power) for x in (whole, *layers))
        print(
            f"{label:18}{whole[default] ** power:9.3f}{whole[calibrated] ** power:12.3f}{ratio:8.2f}"
            f"{worst(ratios):8.2f} ({ratios.index(worst(ratios))})"
        )
    if "afresh" in whole:
        print(f"dense attention takes {whole['dense']:.3f} ms, and the order alone {whole['order']:.3f}")


def compare(encoder: Encoder, clip: Tensor, calibrations: Sequence[jitattn.Calibration]) -> None:
    layers: list[Figures] = []
    expected = encoder.features(clip, lambda layer, *qkv: layers.append(judge(*qkv, calibrations[layer])))
    report(layers)
    if not encoder.takes_video:
        return
    sparse: dict[str, Attend] = {
        "default": lambda layer, *qkv: jitattn.sol_attn(*qkv),
        "calibrated": lambda layer, *qkv: jitattn.sol_attn(*qkv, calibration=calibrations[layer]),
    }
    for name, attend in sparse.items():
        features = encoder.features(clip, attend)
        drift = (features - expected).norm() / expected.norm()
        cosine = F.cosine_similarity(features, expected, dim=-1).mean()
        print(f"final features, {name}: relative L2 {drift:.3f}, mean cosine {cosine:.3f}", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seen", help="the clip to calibrate on")
    parser.add_argument("unseen", nargs="+", help="the clips to judge on")
    parser.add_argument("--model", default="facebook/vjepa2-vitl-fpc64-256")
    parser.add_argument("--frames", type=int, default=64)
    parser.add_argument("--size", type=int, default=512, help="of a frame's side, in pixels")
    parser.add_argument(
        "--error", type=float, help="one budget for the whole model, in place of each layer's"
    )
    options = parser.parse_args()
    seen, *unseen = (read_clip(x, options.frames, options.size) for x in (options.seen, *options.unseen))
    encoder = Encoder(options.model, options.size)

    curves: list[Curves] = []
    tokens = encoder.features(seen, lambda layer, *qkv: curves.append(measure(*qkv)))[..., 0].numel()
    if options.error is None:
        calibrations = [choose([x], error=x.predict(1.0)[0])[0] for x in curves]
    else:
        calibrations = choose(curves, error=options.error)
    content = statistics.mean(order == "content" for x in calibrations for order in x.order)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{options.model} on {card}: {tokens} tokens, {content:.0%} of the heads in content order")
    for path, clip in zip(options.unseen, unseen, strict=True):
        print(f"\n{path}, calibrated on {options.seen}")
        compare(encoder, clip, calibrations)


if __name__ == "__main__":
    main()
