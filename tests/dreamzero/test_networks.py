"""Each part of the model against upstream's output for it."""

from dataclasses import replace

import pytest
import torch

from tenuto.models.dreamzero import observation, sampling
from tenuto.models.dreamzero.dit import Pass, Registers
from tests.dreamzero.vectors import assert_within


class DenseCache:
    """Keeps what a pass was shown, for a later pass to start from."""

    def __init__(self, kept=None):
        self.kept, self.shown = kept, []

    def update(self, layer, keys, values):
        rows = torch.stack([keys, values])
        self.shown.append(rows if self.kept is None else torch.cat([self.kept[layer], rows], 1))
        return tuple(self.shown[-1])


@pytest.fixture(scope="module")
def dit_cases(vectors, networks):
    """Each reference case as a pass, with the flows that it gives alone."""
    tensors, cases = vectors.dit, {}
    text, image = tensors["context"][0], tensors["clip"][0]
    for case in vectors.dit_cases:
        prefix = case["name"] + "."
        given = {k.removeprefix(prefix): v[0] for k, v in tensors.items() if k.startswith(prefix)}
        registers = None
        if "action" in given:
            registers = Registers(given["action"], given["t_action"], given["state"][0])
        kv = DenseCache(cases[case["cache_from"]][0].kv.shown if case["cache_from"] else None)
        one = Pass(given["x"], given["y"], given["t"], case["start"], text, image, kv, registers)
        cases[case["name"]] = (one, networks.dit([one])[0])
    return cases


def assert_flows_match(vectors, name, flows):
    assert_within(flows.video, vectors.dit[f"{name}.video_out"][0], 1e-4)
    no_actions = torch.empty(1, 0, 32)
    assert_within(flows.actions, vectors.dit.get(f"{name}.action_out", no_actions)[0], 1e-4)


def test_the_dit_matches_upstream_in_every_case(vectors, dit_cases):
    assert len(dit_cases) == 11
    for name, (_, flows) in dit_cases.items():
        assert_flows_match(vectors, name, flows)
    cache = torch.stack(dit_cases["prefill_1"][0].kv.shown)
    assert_within(cache, vectors.dit["prefill_1.cache_out"][:, :, 0], 1e-4)


def test_one_ragged_batch_gives_each_pass_what_it_gets_alone(vectors, networks, dit_cases):
    passes = [replace(one, kv=DenseCache(one.kv.kept)) for one, _ in dit_cases.values()]
    stranger = replace(
        passes[1],
        text=vectors.encoders["negative_context"][0],
        image=-vectors.encoders["clip"][0],
        kv=DenseCache(),
    )
    first, *rest = networks.dit([stranger, *passes])
    for name, flows in zip(dit_cases, rest, strict=True):
        assert_flows_match(vectors, name, flows)
    (alone,) = networks.dit([replace(stranger, kv=DenseCache())])
    assert_within(first.actions, alone.actions, 1e-5)
    assert (first.actions - rest[1].actions).abs().max() > 0.01


@pytest.mark.parametrize(("ids", "context"), [("0", "context"), ("negative", "negative_context")])
def test_the_text_encoder_matches_upstream(vectors, networks, ids, context):
    tokens = vectors.transform[f"{ids}.ids"][vectors.transform[f"{ids}.mask"].bool()]
    assert_within(networks.text_encoder(tokens.tolist()), vectors.encoders[context][0], 1e-4)


def test_a_windows_first_frame_is_encoded_as_upstream_does(vectors, networks):
    ((image, guide, _),) = networks.anchors(list(vectors.transform["0.stitched"]))
    assert_within(image, vectors.encoders["clip"][0], 1e-4)
    assert_within(guide, vectors.encoders["ys"][0], 1e-4)


@pytest.fixture
def nine_frames(vectors):
    return observation.to_pixels(vectors.transform["2.stitched"][[0, 0, 0, 1, 1, 2, 2, 3, 3]])[None]


def test_the_vae_matches_upstream(vectors, networks, nine_frames):
    latents = vectors.encoders["latents"]
    assert_within(networks.vae.encode(nine_frames), latents, 1e-4)
    decoded = networks.vae.decode(latents[:, :, :2, :4, :4])
    assert_within(decoded, vectors.encoders["decoded"], 1e-4)


def test_encoding_chunk_by_chunk_equals_encoding_the_clip(vectors, networks, nine_frames):
    caches = []
    for index, chunk in enumerate(nine_frames.split([1, 4, 4], dim=2)):
        before = [cache.clone() for cache in caches]
        latent, after = networks.vae.encode_next(chunk, caches)
        assert_within(latent[:, :, 0], vectors.encoders["latents"][:, :, index], 1e-4)
        assert all(torch.equal(*pair) for pair in zip(caches, before, strict=True))
        caches = after


def test_the_solver_has_upstreams_grid(vectors):
    solver = sampling.new_solver()
    assert torch.equal(solver.timesteps, vectors.scheduler["timesteps"])
    assert_within(solver.sigmas, vectors.scheduler["sigmas"], 1e-5)


def test_the_sampler_follows_flows_as_upstream_does(vectors):
    given = vectors.scheduler
    sampler = sampling.Sampler(*given["sample"][0].split([4, 2]), "all16")
    for _, flow, expected in zip(sampler, given["flows"], given["samples_out"], strict=True):
        sampler.follow(*flow[0].split([4, 2]))
        assert_within(torch.cat([sampler.video, sampler.actions]), expected[0], 1e-5)


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ("mask5", [0, 1, 2, 7, 12]),
        ("mask6", [0, 1, 5, 10, 14, 15]),
        ("mask7", [0, 1, 2, 6, 10, 14, 15]),
        ("mask8", [0, 1, 2, 6, 10, 13, 14, 15]),
        ("dynamic", [0, 1, 6, 11]),
    ],
)
def test_a_schedule_runs_its_steps_and_still_reaches_the_end(vectors, schedule, steps):
    sampler = sampling.Sampler(torch.ones(4), torch.ones(2), schedule)
    timesteps = []
    for timestep in sampler:
        timesteps.append(timestep)
        sampler.follow(torch.ones(4), torch.ones(2))
    assert timesteps == vectors.scheduler["timesteps"][steps].tolist()
    assert_within(sampler.actions, (1 - vectors.scheduler["sigmas"][0]).expand(2), 1e-5)


def test_the_default_seed_draws_upstreams_noise(vectors):
    for name in ("noise_video", "noise_action"):
        expected = vectors.episode[name][0]
        assert_within(sampling.noise(tuple(expected.shape), sampling.SEED), expected, 1e-6)
