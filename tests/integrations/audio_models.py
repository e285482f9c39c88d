"""A seeded Whisper with a letter for each token, sounds for it, and its right answers from transformers."""

import torch
import transformers

_MARKS = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
RATE = 16000


def save(folder):
    """Its sizes are those at which each sound gets a text of its own."""
    vocab = {word: i for i, word in enumerate([*_MARKS, *_LETTERS])}
    tokenizer = transformers.WhisperTokenizer(vocab, [], extra_special_tokens=_MARKS[1:])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos")},
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        vocab_size=len(vocab),
        d_model=128,
        init_std=0.16,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.proj_out.weight.data[: len(_MARKS)] = 0  # so that it says only letters
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def sounds():
    """Rising tones of several lengths, as 16-bit samples."""
    times = [torch.arange(seconds * RATE, dtype=torch.float64) / RATE for seconds in (2, 11, 29)]
    return [(9000 * torch.sin(20000 * t * t / t[-1])).short().numpy() for t in times]


@torch.no_grad()
def choice_error(folder, texts):
    """How far each text's letters fall below the likeliest, in log-probability."""
    judge = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    errors = []
    for sound, text in zip(sounds(), texts, strict=True):
        heard = transformers.WhisperFeatureExtractor()(sound / 2**15, sampling_rate=RATE, return_tensors="pt")
        tokens = [len(_MARKS) + _LETTERS.index(x) for x in text]
        truth = judge(**heard, decoder_input_ids=torch.tensor([[1, 2, 3, 4, *tokens[:-1]]])).logits[0, 3:]
        errors.append(truth.amax(1) - truth[range(len(truth)), tokens])
    return float(torch.cat(errors).max())
