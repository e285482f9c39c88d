"""The bytes of sparse decode's caches, written and read in PyTorch. docs/mla.md has their layouts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.ops.mla.formats import FORMATS

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_E4M3_MAX, _E4M3_MIN = 448.0, 2.0**-9
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E2M1_SIGN = len(_E2M1)


class _Encoding(NamedTuple):
    group: int  # the elements that share a scale
    scale: torch.dtype  # e4m3 scales go with e2m1 codes, and the others with e4m3 codes
    plain: torch.dtype | None = None  # of the last 64 elements, if they have no scale


_ENCODINGS = {
    "V32": _Encoding(128, torch.float32, torch.bfloat16),
    "V4": _Encoding(64, _E8M0, torch.bfloat16),
    "V41": _Encoding(32, _E8M0),
    "V41_FP4": _Encoding(16, _E4M3),
    "V32_NO_ROPE": _Encoding(128, torch.float32),
    "NVFP4": _Encoding(16, _E4M3, _E4M3),
}


@dataclass(frozen=True)
class Layout:
    """A format, and for V4.1's two whether each token's scales follow it or all trail the page."""

    name: str
    interleaved: bool = False

    def _parts(self, cache: Tensor) -> list[Tensor]:
        """Views [pages, P, bytes] of the codes, their scales and the unscaled elements."""
        data, size = cache.view(torch.uint8)[:, :, 0], cache.shape[1]
        if self.name in ("V32", "V32_NO_ROPE"):
            return [data[..., :512], data[..., 512:528], data[..., 528:]]
        if self.name == "NVFP4":  # its scales are stored as the transpose of 8 x 4
            return [data[..., :256], data[..., 320:].unflatten(-1, (4, 8)).mT, data[..., 256:320]]
        row, codes, scales = {"V4": (576, 448, 7), "V41": (512, 512, 16), "V41_FP4": (256, 256, 32)}[
            self.name
        ]
        if self.interleaved and self.name != "V4":
            rows, trailers = data.tensor_split([row], -1)
        else:
            rows, trailers = (
                x.unflatten(1, (size, -1)) for x in data.flatten(1).tensor_split([row * size], 1)
            )
        return [rows[..., :codes], trailers[..., :scales], rows[..., codes:]]

    def read(self, cache: Tensor, positions: Tensor) -> Tensor:
        """The bf16 keys [n, d] at positions [n]."""
        encoding, size = _ENCODINGS[self.name], cache.shape[1]
        parts = (part[positions // size, positions % size] for part in self._parts(cache))
        codes, scales, plain = (part.flatten(1).contiguous() for part in parts)
        values = _from_e2m1(codes) if encoding.scale == _E4M3 else codes.view(_E4M3).bfloat16()
        keys = values * scales.view(encoding.scale).bfloat16().repeat_interleave(encoding.group, -1)
        return torch.cat([keys, plain.view(encoding.plain).bfloat16()], -1) if encoding.plain else keys

    def dequantize(self, cache: Tensor) -> Tensor:
        pages, size = cache.shape[:2]
        return self.read(cache, torch.arange(pages * size, device=cache.device)).view(pages, size, 1, -1)

    def quantize(self, keys: Tensor) -> Tensor:
        encoding, rows = _ENCODINGS[self.name], keys[:, :, 0].float()
        cache = keys.new_zeros((*keys.shape[:3], FORMATS[self.name].token_bytes), dtype=torch.uint8)
        codes, scales, plain = self._parts(cache)
        if encoding.plain:
            limit = _E4M3_MAX if encoding.plain == _E4M3 else torch.inf
            plain.copy_(
                rows[..., -64:].clamp(-limit, limit).to(encoding.plain).contiguous().view(torch.uint8)
            )
            rows = rows[..., :-64]
        groups = rows.unflatten(-1, (-1, encoding.group))
        largest = groups.abs().amax(-1)
        if encoding.scale == _E4M3:
            scale = (largest / _E2M1[-1]).clamp(_E4M3_MIN, _E4M3_MAX).to(_E4M3).float()
            codes.copy_(_to_e2m1((groups / scale[..., None]).flatten(-2)))
        else:
            scale = (largest / _E4M3_MAX).clamp(min=1e-4).log2().ceil().exp2()
            codes.copy_((groups / scale[..., None]).flatten(-2).to(_E4M3).contiguous().view(torch.uint8))
        scales.copy_(scale.to(encoding.scale).contiguous().view(torch.uint8).view(scales.shape))
        return cache.view(_E4M3)


def _from_e2m1(pairs: Tensor) -> Tensor:
    values = torch.tensor(_E2M1, dtype=torch.bfloat16, device=pairs.device)
    return torch.cat([values, -values])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()]


def _to_e2m1(values: Tensor) -> Tensor:
    """To the nearest, with ties to the even code. The first of a pair takes the low half of its byte."""
    size = values.abs().nan_to_num(0)
    codes = (
        torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round().clamp(max=7)
    )
    codes = (codes + _E2M1_SIGN * values.signbit()).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4
