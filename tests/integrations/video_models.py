"""Small video transformers of diffusers, with seeded weights."""

import diffusers
import torch

from jitattn.integrations.diffusers.models import self_attention

LAYERS, VIDEO, TEXT = 3, 5 * 10 * 11, 80


def error(out, expected):
    return ((out - expected).norm() / expected.norm()).item()


def group_keys(model):
    """Give a Wan's first head keys of two kinds, scattered through the video, as content order likes."""
    for block in model.blocks:
        for projection in (block.attn1.to_q, block.attn1.to_k, block.attn1.to_v):
            projection.weight.data[:128] = block.attn1.to_k.weight.data[0]


class Wan:
    def __init__(self, device="cpu", dtype=torch.bfloat16, head_dim=128, heads=2):
        torch.manual_seed(0)
        sizes = {
            "num_attention_heads": heads,
            "attention_head_dim": head_dim,
            "in_channels": 4,
            "out_channels": 4,
        }
        self.model = self.build(sizes).eval().to(device, dtype)
        inputs = {
            "hidden_states": torch.randn(2, 4, 5, 20, 22),
            "encoder_hidden_states": torch.randn(2, TEXT, 16),
        }
        self.inputs = {
            name: x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x
            for name, x in (inputs | self.more_inputs()).items()
        }
        # Attention has to be sharp and weigh much in the output, or no mistake in it would show.
        for _, layer, _ in self_attention(self.model):
            layer.norm_q.weight.data *= 2
            layer.to_v.weight.data *= 8

    def build(self, sizes):
        return diffusers.WanTransformer3DModel(text_dim=16, ffn_dim=32, num_layers=LAYERS, **sizes)

    def more_inputs(self):
        return {}

    def timesteps(self, timestep):
        return torch.tensor([timestep] * 2)

    def __call__(self, timestep=500, grad=False):
        timesteps = self.timesteps(timestep).to(self.model.device)
        with torch.set_grad_enabled(grad):
            return self.model(timestep=timesteps, return_dict=False, **self.inputs)[0].float()


class Hunyuan(Wan):
    def __init__(self, device="cpu", lengths=(7, 70), heads=2):
        super().__init__(device, heads=heads)
        self.inputs["pooled_projections"] = torch.randn(2, 8).to(device, torch.bfloat16)
        mask = torch.arange(TEXT) < torch.tensor(lengths)[:, None]
        self.inputs["encoder_attention_mask"] = mask.to(device, torch.bfloat16)

    def build(self, sizes):
        layers = {"num_layers": 1, "num_single_layers": LAYERS - 1, "num_refiner_layers": 1}
        return diffusers.HunyuanVideoTransformer3DModel(
            text_embed_dim=16,
            pooled_projection_dim=8,
            mlp_ratio=0.25,
            guidance_embeds=False,
            **layers,
            **sizes,
        )


def text_mask(*lengths, slots=TEXT):
    return (torch.arange(slots) < torch.tensor(lengths)[:, None]).long()


class Vace(Wan):
    def build(self, sizes):
        return diffusers.WanVACETransformer3DModel(
            text_dim=16, ffn_dim=32, num_layers=LAYERS - 1, vace_layers=[0], vace_in_channels=4, **sizes
        )

    def more_inputs(self):
        return {"control_hidden_states": torch.randn(2, 4, 5, 20, 22)}


class Animate(Wan):
    def build(self, sizes):
        motion = {"size": 8, "dim": 8, "channel_sizes": {"4": 8, "8": 8}}
        return diffusers.WanAnimateTransformer3DModel(
            **sizes | {"in_channels": 12},
            **{f"motion_encoder_{name}": value for name, value in motion.items()},
            latent_channels=4,
            text_dim=16,
            image_dim=8,
            ffn_dim=32,
            num_layers=LAYERS,
            motion_style_dim=8,
            motion_dim=4,
            face_encoder_hidden_dim=8,
            inject_face_latents_blocks=LAYERS,
        )

    def more_inputs(self):
        return {
            "hidden_states": torch.randn(2, 12, 5, 20, 22),
            "encoder_hidden_states_image": torch.randn(2, 5, 8),
            "pose_hidden_states": torch.randn(2, 4, 4, 20, 22),
            "face_pixel_values": torch.randn(2, 3, 13, 8, 8),
        }


class Hunyuan15(Wan):
    """Its samples have 5 tokens of an image, 7 and 70 of one text, and 3 and 0 of another."""

    def build(self, sizes):
        widths = {"text_embed_dim": 16, "text_embed_2_dim": 8, "image_embed_dim": 8}
        return diffusers.HunyuanVideo15Transformer3DModel(
            num_layers=LAYERS, num_refiner_layers=1, mlp_ratio=0.25, patch_size=2, **widths, **sizes
        )

    def more_inputs(self):
        return {
            "encoder_attention_mask": text_mask(7, 70),
            "encoder_hidden_states_2": torch.randn(2, 9, 8),
            "encoder_attention_mask_2": text_mask(3, 0, slots=9),
            "image_embeds": torch.randn(2, 5, 8),
        }

    def timesteps(self, timestep):
        return super().timesteps(timestep).to(self.model.dtype)


class Ltx2(Wan):
    """Its audio is as long as its video, with heads as wide, so shapes cannot tell its layers apart."""

    def build(self, sizes):
        width = sizes["num_attention_heads"] * sizes["attention_head_dim"]
        sizes = sizes | {"cross_attention_dim": width}
        audio = {f"audio_{name}": size for name, size in sizes.items()}
        return diffusers.LTX2VideoTransformer3DModel(num_layers=LAYERS, caption_channels=16, **sizes, **audio)

    def more_inputs(self):
        return {
            "hidden_states": torch.randn(2, VIDEO, 4),
            "audio_hidden_states": torch.randn(2, VIDEO, 4),
            "audio_encoder_hidden_states": torch.randn(2, TEXT, 16),
            "encoder_attention_mask": text_mask(7, 70),
            "num_frames": 5,
            "height": 10,
            "width": 11,
            "audio_num_frames": VIDEO,
        }


class MiniMax(Wan):
    """One sequence of text, a given first frame, audio and the video. Its timesteps rise from 0 to 1."""

    FRAME, AUDIO = 110, 30

    def build(self, sizes):
        del sizes["out_channels"]
        widths = {"hidden_size": 64, "ffn_dim": 32, "time_embed_hidden_dim": 16, "time_embed_dim": 16}
        return diffusers.MiniMaxH3Transformer3DModel(
            num_layers=LAYERS, num_refiner_layers=1, audio_in_channels=4, text_dim=16, **widths, **sizes
        )

    def more_inputs(self, text=TEXT):
        lengths = torch.tensor([text, self.FRAME, self.AUDIO, VIDEO - self.FRAME])
        tags, levels = (torch.tensor(x).repeat_interleave(lengths) for x in ([1, 0, 2, 0], [0, 1, 0, 0]))
        video, texts, audio = ((tags == tag).nonzero()[:, 0] for tag in range(3))
        return {
            "hidden_states": torch.randn(2, VIDEO, 16),
            "audio_hidden_states": torch.randn(2, self.AUDIO, 4),
            "encoder_hidden_states": torch.randn(2, text, 16),
            "timestep_indices": levels,
            "token_tags": tags,
            "position_ids": torch.arange(len(tags))[:, None] // torch.tensor([110, 11, 1]) % 11,
            "video_indices": video,
            "audio_indices": audio,
            "text_indices": texts,
        }

    def timesteps(self, timestep):
        return torch.tensor([1 - timestep / 1000, 0.999])


class Cosmos(Wan):
    def build(self, sizes):
        small = {"mlp_ratio": 0.25, "text_embed_dim": 16, "adaln_lora_dim": 8, "max_size": (8, 32, 32)}
        return diffusers.CosmosTransformer3DModel(
            num_layers=LAYERS, concat_padding_mask=False, **small, **sizes
        )


class Cosmos3(Wan):
    """Its text is causal, and comes before the video's own keys. Two query heads share each KV head."""

    SOUND = 0

    def __init__(self, device="cpu", heads=2):
        super().__init__(device, heads=heads)
        latents = self.inputs.pop("hidden_states")[:1]
        del self.inputs["encoder_hidden_states"]
        self.inputs["vision_tokens"] = [latents]
        self.inputs["vision_noisy_frame_indexes"] = [torch.arange(5, device=device)]
        if self.SOUND:
            self.inputs["sound_tokens"] = [torch.randn(4, self.SOUND).to(latents)]
            self.inputs["sound_noisy_frame_indexes"] = [torch.arange(self.SOUND, device=device)]
        for layer in self.model.layers:
            layer.self_attn.norm_added_q.weight.data *= 2
            layer.self_attn.add_v_proj.weight.data *= 8

    def build(self, sizes):
        heads = {"num_attention_heads": 2 * (n := sizes["num_attention_heads"]), "num_key_value_heads": n}
        widths = {"hidden_size": 64, "intermediate_size": 32, "latent_channel": 4, "patch_latent_dim": 16}
        return diffusers.Cosmos3OmniTransformer(
            num_hidden_layers=LAYERS, vocab_size=50, sound_gen=True, sound_dim=4, **heads, **widths
        )

    def more_inputs(self):
        tokens = torch.arange(TEXT + VIDEO + self.SOUND)
        text, video, sound = tokens.split([TEXT, VIDEO, self.SOUND])
        sounds = {"sound_token_shapes": [(self.SOUND, 1, 1)]}
        sounds |= {"sound_sequence_indexes": sound, "sound_mse_loss_indexes": sound}
        return (sounds if self.SOUND else {}) | {
            "input_ids": text % 50,
            "text_indexes": text,
            "position_ids": tokens // torch.tensor([[110], [11], [1]]) % 11,
            "und_len": TEXT,
            "sequence_length": len(tokens),
            "vision_token_shapes": [(5, 10, 11)],
            "vision_sequence_indexes": video,
            "vision_mse_loss_indexes": video,
        }

    @torch.no_grad()
    def __call__(self, timestep=500):
        timesteps = {
            f"{name}_timesteps": torch.full((count,), float(timestep), device=self.model.device)
            for name, count in (("vision", VIDEO), ("sound", self.SOUND))
        }
        (video,), sound, _ = self.model(return_dict=False, **timesteps, **self.inputs)
        self.sound = sound and sound[0].float()
        return video.float()


class Cosmos3Sound(Cosmos3):
    SOUND = 30


class CogVideo(Wan):
    """The switch does not know this model, which joins its text to the front and calls SDPA itself."""

    def build(self, sizes):
        small = {"text_embed_dim": 16, "time_embed_dim": 16, "max_text_seq_length": TEXT}
        return diffusers.CogVideoXTransformer3DModel(
            num_layers=LAYERS, use_rotary_positional_embeddings=True, **small, **sizes
        )

    def more_inputs(self):
        angles = torch.randn(VIDEO, 64).repeat_interleave(2, 1)
        rotation = torch.stack([angles.cos(), angles.sin()])
        return {"hidden_states": torch.randn(2, 5, 4, 20, 22), "image_rotary_emb": rotation}


class Mochi(Wan):
    """Nor this one, which drops its text's padding and calls SDPA once for each sample."""

    def build(self, sizes):
        small = {"text_embed_dim": 16, "time_embed_dim": 16, "pooled_projection_dim": 16}
        return diffusers.MochiTransformer3DModel(num_layers=LAYERS, **small, **sizes)

    def more_inputs(self):
        return {"encoder_attention_mask": text_mask(7, 70)}
