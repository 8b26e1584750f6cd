"""Each part of the model against upstream's output for it."""

import pytest
import torch
from safetensors.torch import load_file

from tenuto.models.dreamzero import observation, sampling
from tenuto.models.dreamzero.dit import Pass, Registers
from tests.dreamzero.checkpoints import Size, shapes
from tests.dreamzero.vectors import assert_within


class DenseCache:
    """Keeps what a pass was shown, for a later pass to start from."""

    def __init__(self, kept=None):
        self.kept, self.shown = kept, []

    def join(self, layer, keys, values):
        rows = torch.stack([keys, values])
        self.shown.append(rows if self.kept is None else torch.cat([self.kept[layer], rows], 2))
        return tuple(self.shown[-1])


def test_the_dit_matches_upstream_in_every_case_that_a_call_can_reach(vectors, networks):
    tensors, shown = vectors.dit, {}
    conditions = networks.dit.condition(tensors["context"], tensors["clip"][0])
    for case in vectors.dit_cases:
        name = case["name"]
        if name in ("mixed_times", "registers_9_cut"):
            continue
        given = {k.split(".")[1]: v[0] for k, v in tensors.items() if k.startswith(f"{name}.")}
        registers = Registers(given["action"], given["state"][0]) if "action" in given else None
        cache, time = DenseCache(shown.get(case["cache_from"])), int(given["t"][0])
        flows = networks.dit(
            Pass(given["x"], given["y"], case["start"], conditions, cache, time, registers)
        )
        assert_within(flows.video[0], given["video_out"], 1e-4)
        assert_within(flows.actions[0], given.get("action_out", torch.empty(0, 32)), 1e-4)
        shown[name] = cache.shown
    assert len(shown) == 9
    assert_within(torch.stack(shown["prefill_1"]), tensors["prefill_1.cache_out"], 1e-4)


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


def test_the_drawn_checkpoints_have_upstreams_layout(vectors):
    size = Size((32, 48), 512, (64, 112, 2, 3), (32, 56, 4, 2), 160, (48, 3), 6)
    files = [load_file(path) for path in vectors.checkpoint.glob("*.safetensors")]
    theirs = {name: tuple(tensor.shape) for file in files for name, tensor in file.items()}
    unused = ("visual.head", "log_scale")
    assert shapes(size) == {name: s for name, s in theirs.items() if not name.endswith(unused)}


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
