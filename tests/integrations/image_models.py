"""A seeded Gemma 3 whose images are 16 tokens, prompts for it, and its right answers from transformers."""

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TOWER = {"hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8, "vision_use_head": False}
# Each is a text and the number of images in it. The last starts as the second does, for the prefix cache.
PROMPTS = [("ab" * 9, 0), ("c" * 50 + "<start_of_image>de", 1), ("<start_of_image>f<start_of_image>g", 2)]
PROMPTS += [("c" * 50 + "<start_of_image>ha<start_of_image>b", 2)]


def save(text_fields, folder):
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_MARKS.values(), *"abcdefgh"]
    words += ["\n" * n for n in range(1, 5)]
    vocab = {word: i for i, word in enumerate(words)}
    tokenizer = transformers.GemmaTokenizer(vocab, [("\n", "\n")], extra_special_tokens=_MARKS)
    pixels = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    texts = "{% for turn in messages %}{% for part in turn.content %}{{ part.text }}{% endfor %}{% endfor %}"
    processor = transformers.Gemma3Processor(pixels, tokenizer, chat_template=texts, image_seq_length=16)
    processor.save_pretrained(folder)
    marks = {f"{name}_index": vocab[word] for name, word in _MARKS.items()}
    config = transformers.Gemma3Config(
        text_config=text_fields, vision_config=_TOWER, mm_tokens_per_image=16, **marks
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.1)  # it starts as zeros
    model.bfloat16().save_pretrained(folder)
    # vLLM reads the tower's weights only under the names that Google's checkpoints have.
    weights = load_file(file := folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in weights.items()}
    save_file(renamed, file, {"format": "pt"})
    return str(folder)


def images(count):
    noise = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return [Image.fromarray(x.numpy()) for x in noise[:count]]


@torch.no_grad()
def logprob_error(folder, answers):
    """Each answer is a prompt's tokens, the greedy ones after it, and their log-probabilities."""
    judge = transformers.Gemma3ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    prepare, errors = transformers.Gemma3Processor.from_pretrained(folder).image_processor, []
    for (_, count), (prompt, tokens, told) in zip(PROMPTS, answers, strict=True):
        ids = torch.tensor([prompt + tokens[:-1]])
        pixels = prepare(images(count), return_tensors="pt").pixel_values if count else None
        inside = (ids == judge.config.image_token_id).long()
        truth = judge(ids, pixels, token_type_ids=inside).logits[0, -len(tokens) :].log_softmax(1)
        errors.append(truth[range(len(tokens)), tokens] - torch.tensor(told))
    return float(torch.cat(errors).abs().max())
