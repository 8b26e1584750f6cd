"""The recipe with no cache: every pass runs diffusers' own forward over the whole video."""

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanRotaryPosEmbed
from transformers import UMT5EncoderModel

from tenuto.identity import digest
from tests.dreamzero.checkpoints import tokenizer

SHAPE = (1, 16, 3, 4, 6)
CHUNK_TOKENS = 18
ROPE = WanRotaryPosEmbed(12, (1, 2, 2), 1024)


def seen_by(chunk, sink, window):
    return [each for each in range(chunk + 1) if each < sink or each > chunk - (window - sink)]


def by_place_in_window(sink, window):
    """Each chunk attends as if the chunks that it sees were a whole video."""

    def attend(attention, tokens, text, mask, rotary):
        chunks, rows = tokens.split(CHUNK_TOKENS, 1), []
        for number in range(len(chunks)):
            seen = [chunks[each] for each in seen_by(number, sink, window)]
            rotary = ROPE(torch.empty(1, 1, 3 * len(seen), *SHAPE[3:]))
            attended = WanAttnProcessor()(attention, torch.cat(seen, 1), None, None, rotary)
            rows.append(attended[:, -CHUNK_TOKENS:])
        return torch.cat(rows, 1)

    return attend


def by_place_in_video(sink, window):
    """As Self-Forcing has it: only a mask."""

    def attend(attention, tokens, text, mask, rotary):
        chunks = (torch.arange(tokens.shape[1]) // CHUNK_TOKENS).tolist()
        seen = {chunk: seen_by(chunk, sink, window) for chunk in set(chunks)}
        mask = torch.tensor([[key in seen[query] for key in chunks] for query in chunks])
        return WanAttnProcessor()(attention, tokens, None, mask, rotary)

    return attend


def features(folder, prompt):
    ids = tokenizer().encode(prompt).ids
    padded = torch.tensor([ids + [0] * (512 - len(ids))])
    encoder = UMT5EncoderModel.from_pretrained(folder / "text_encoder")
    return encoder(padded, padded != 0).last_hidden_state * (padded != 0)[..., None]


@torch.inference_mode()
def generate(folder, prompts, seed, *, sink, window, attention=by_place_in_window):
    """A chunk's latents for each prompt. `sink` and `window` count chunks."""
    model = WanTransformer3DModel.from_pretrained(folder / "transformer")
    model.rope = ROPE
    for block in model.blocks:
        block.attn1.set_processor(attention(sink, window))
    texts = {prompt: features(folder, prompt) for prompt in set(prompts)}
    video, context = [], []
    for number, prompt in enumerate(prompts):
        if number and prompt != prompts[number - 1]:
            context = [video[each] for each in seen_by(number, sink, window)[:-1]]
        random = torch.Generator().manual_seed(int.from_bytes(digest([seed, number])[:8]))
        clean = 0
        for timestep in (1000, 937.5, 833.3333, 625):
            sigma = timestep / 1000
            noisy = (1 - sigma) * clean + sigma * torch.randn(SHAPE, generator=random)
            times = torch.tensor([0.0] * len(context) + [timestep]).repeat_interleave(CHUNK_TOKENS)
            flow = model(torch.cat([*context, noisy], 2), times[None], texts[prompt]).sample
            clean = noisy - sigma * flow[:, :, -3:]
        video.append(clean)
        context.append(clean)
    return torch.cat(video, 2)


@torch.inference_mode()
def decode(folder, latents):
    """[frame, row, column, channel], from 0 to 255 but not rounded."""
    vae = AutoencoderKLWan.from_pretrained(folder / "vae")
    mean, std = (
        torch.tensor(each)[:, None, None, None]
        for each in (vae.config.latents_mean, vae.config.latents_std)
    )
    return (vae.decode(latents * std + mean).sample[0].permute(1, 2, 3, 0) + 1) * 127.5
