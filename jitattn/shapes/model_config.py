"""A Hugging Face `config.json`: where it is, its fields under their many names, and its kinds of layer."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from jitattn.core.errors import ShapesError, brief

# A quantised model may list every tensor, and DeepSeek V3 has 45,000 with a few values each.
MAX_BYTES = 8 << 20
MAX_VALUES = 400_000  # which bound the memory: a value of two bytes can take a hundred once it is parsed
MAX_LAYERS = 4096

HEADS = ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "attention_heads")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "hidden_size_per_head", "d_head")
_HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "embed_dim")
_TEXT_CONFIGS = ("thinker_config", "llm_config", "language_config", "text_config")
_TOWERS = ("vision_config", "audio_config")
_TOWER_HEADS = (*HEADS[:1], "num_heads", "vt_num_attention_heads", "encoder_attention_heads", "heads")
# A tower's `hidden_size` may be that of its output.
_TOWER_WIDTH = ("qkv_hidden_size", "vt_hidden_size", "embed_dim", "width", "d_model", "hidden_size")
_CONFIG_FILES = ("config.json", "transformer/config.json")  # the second is a diffusers pipeline's
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")
_MODELOPT_FILE = "hf_quant_config.json"  # beside the config; `read` makes it a field of that name
_QUANTIZATION = ("quantization_config", "compression_config", _MODELOPT_FILE)
_CACHE_FIELDS = ("kv_cache_scheme", "kv_cache_quant_algo")
_CACHES = dict.fromkeys(("fp8", "fp8_e4m3", "float8"), "fp8") | dict.fromkeys(("nvfp4", "float4"), "nvfp4")
_NO_CACHE = ("", "{}", "none", "auto", "bf16", "bfloat16", "fp16", "float16")

# Older releases of transformers left out of a nested config whatever equals its class's default.
NESTED_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {"num_attention_heads": 32, "hidden_size": 4096},
    "qwen2": {"num_attention_heads": 32, "hidden_size": 4096},
    "gemma": {"num_attention_heads": 16, "head_dim": 256},
    "gemma2": {"num_attention_heads": 8, "head_dim": 256, "attn_logit_softcapping": 50.0},
    "gemma3_text": {"num_attention_heads": 8, "head_dim": 256},
}
# Fields that replace others in a model's sliding or global layers.
_OTHER_LAYERS = (
    {"global_head_dim": "head_dim"},
    {"num_sliding_attention_heads": HEADS[0]},
    {"swa_num_attention_heads": HEADS[0], "swa_head_dim": "head_dim", "swa_v_head_dim": "v_head_dim"},
)


class Config:
    """A config, or a part of one. `source` starts each message, and says which."""

    def __init__(self, fields: MutableMapping[str, Any], source: str) -> None:
        self.fields, self.source = fields, source

    def error(self, cause: str) -> ShapesError:
        return ShapesError(f"{self.source}: {cause}")

    def first(self, *names: str) -> str | None:
        """The first of these fields that is set."""
        return next((name for name in names if self.fields.get(name) is not None), None)

    def integer(self, *names: str, least: int = 1) -> int:
        """The value of the first of these fields that is set. A message names the first of all."""
        if (name := self.first(*names)) is None:
            raise self.error(f"the field {names[0]} is missing")
        value = self.fields[name]
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise self.error(f"{name} must be a whole number from {least} to 2**31 - 1, got {brief(value)}")
        return int(value)

    def head_dim(self, heads: int) -> int:
        if self.first(*_HEAD_DIM):
            return self.integer(*_HEAD_DIM)
        if not (name := self.first(*_HIDDEN_SIZE)):
            raise self.error("the field head_dim is missing, and so is hidden_size, which would give it")
        if (hidden_size := self.integer(name)) % heads:
            raise self.error(f"the field head_dim is missing, and {heads} heads do not divide {name}")
        return hidden_size // heads

    def nesting(self) -> list[Config]:
        """This config, and those inside it down to the language model's."""
        chain = [self]
        while name := chain[-1].first(*_TEXT_CONFIGS):
            inner = chain[-1]._part(name, chain[-1].fields[name])
            defaults = NESTED_DEFAULTS.get(str(inner.fields.get("model_type")), {})
            chain.append(Config({**defaults, **inner.fields}, inner.source))
        return chain

    def tower_head_dims(self) -> Iterator[int]:
        """Of the vision and audio towers in this config, and of its own encoder, as in Whisper."""
        towers = [self._part(name, self.fields[name]) for name in filter(self.first, _TOWERS)]
        for tower in towers + [self] * bool(self.first("encoder_attention_heads")):
            given = tower.first("head_dim")
            yield (
                tower.integer(given)
                if given
                else tower.integer(*_TOWER_WIDTH) // tower.integer(*_TOWER_HEADS)
            )

    def declared_cache(self) -> str | None:
        """`fp8` or `nvfp4` if the checkpoint asks for such a KV cache, in any form that an engine honours."""
        for name in filter(self.first, _QUANTIZATION):
            outer = self._part(name, self.fields[name]).fields
            for scope, field in itertools.product([outer.get("quantization"), outer], _CACHE_FIELDS):
                scheme = scope.get(field) if isinstance(scope, dict) else None
                if isinstance(scheme, dict) and scheme:
                    scheme = f"{scheme.get('type')}{scheme.get('num_bits')}".removesuffix(".0")
                if (spelling := str(scheme).strip().lower()) in _CACHES:
                    return _CACHES[spelling]
                if spelling not in _NO_CACHE:
                    raise self.error(
                        f"{name}: {field} must be FP8, NVFP4 or null, got {brief(scheme)}: "
                        "correct it, or pass the server's cache dtype as --kv-dtype"
                    )
        return None

    def layers(self) -> Iterator[Config]:
        """The config as it stands, and then as each other kind of layer sees it."""
        yield self
        for names in _OTHER_LAYERS:
            if changes := {usual: self.integer(name) for name, usual in names.items() if self.first(name)}:
                yield self._changed(Config(changes, f"{self.source}: {self.first(*names)}"))
        for name, heads in self._per_layer("num_attention_heads_per_layer"):
            yield self._changed(self._part(name, {HEADS[0]: heads}))
        for name, changes in self._per_layer("per_layer_config"):
            yield self._changed(self._part(name, changes))

    def _per_layer(self, name: str) -> list[tuple[str, Any]]:
        values = self.fields.get(name) or []
        if not isinstance(values, list | Mapping) or len(values) > MAX_LAYERS:
            raise self.error(f"{name} must be a list or a mapping of at most {MAX_LAYERS} layers")
        pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
        return [(f"{name}[{brief(layer)}]", value) for layer, value in pairs]

    def _part(self, name: str, fields: object) -> Config:
        if not isinstance(fields, dict):
            raise self.error(f"{name} must be a mapping, got {brief(fields)}")
        return Config(fields, f"{self.source}: {name}")

    def _changed(self, changes: Config) -> Config:
        return Config(ChainMap(changes.fields, self.fields), changes.source)


def _locate(path: str) -> str:
    if not os.path.isdir(path):
        return path
    for name in _CONFIG_FILES:
        if os.path.lexists(file := os.path.join(path, name)):
            return file
    raise ShapesError(f"{path}: this folder has neither config.json nor transformer/config.json")


def _download(name: str) -> str:
    """A folder with only the model's configs. The client has the user's token, cache and offline mode."""
    try:
        from huggingface_hub import snapshot_download

        return snapshot_download(name, allow_patterns=[*_CONFIG_FILES, _MODELOPT_FILE])
    except ImportError:
        raise ShapesError(f"{name}: no such path; for a model's name, pip install huggingface_hub") from None
    except Exception as error:  # the client's own classes, and its HTTP library's
        raise ShapesError(f"{name}: no such path, and the Hugging Face Hub gave: {error}") from None


def read(path: str) -> Config:
    """The config in a file, in a model's folder or a diffusers pipeline's, or of a model on the Hub."""
    named = _HUB_NAME.fullmatch(path) and not os.path.lexists(path)
    fields = _load(file := _locate(_download(path) if named else path))
    if os.path.isfile(beside := os.path.join(os.path.dirname(file), _MODELOPT_FILE)):
        fields[_MODELOPT_FILE] = _load(beside)
    return Config(fields, file)


def _load(file: str) -> dict[str, Any]:
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShapesError(f"{file}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ShapesError(f"{file}: the file is over the limit of {MAX_BYTES >> 20} MiB for a config.json")
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ShapesError(f"{file}: the file is over the limit of {MAX_VALUES} values")
    try:
        fields = json.loads(data)
    except json.JSONDecodeError as error:
        raise ShapesError(f"{file}:{error.lineno}: not valid JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise ShapesError(f"{file}: not valid JSON: {error}") from None
    except (RecursionError, ValueError):
        raise ShapesError(f"{file}: its JSON is nested too deeply, or has too long a number") from None
    if not isinstance(fields, dict):
        raise ShapesError(f"{file}:1: a config must be a JSON object, got {brief(fields)}")
    return fields
