"""The generator against a plain reference, and through all that can happen to a stream."""

import ast
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import tenuto
from tenuto import Engine, InvalidInput
from tenuto.models import video_generation
from tests.video_generation import reference, tiny

CAT, DOG = "a cat", "the dog runs"
PROMPTS = [CAT] * 6 + [DOG] * 6
"""One for each chunk: past the window, the rotary table and all that the decoder remembers."""


def watch(session, prompts, **options):
    """Each chunk's frames and latents."""
    with session.stream(**options) as stream:
        for prompt in prompts:
            stream.send(prompt)
            yield next(stream), session.view("latents")[-1]


@pytest.fixture(scope="module")
def video(model):
    with Engine(model) as engine:
        frames, latents = zip(*watch(engine.session(), PROMPTS, seed=7), strict=True)
    return frames, torch.cat(latents, 1)[None]


def assert_same(frames, expected):
    assert np.array_equal(np.concatenate(frames), np.concatenate(expected))


def test_it_equals_a_reference_with_no_cache(folder, video):
    frames, latents = video
    assert latents.shape[2] > tiny.POSITIONS
    expected = reference.generate(folder, PROMPTS, 7, sink=1, window=4)
    torch.testing.assert_close(latents, expected, atol=1e-4, rtol=0)
    assert [len(each) for each in frames[:3]] == [9, 12, 12]
    pixels = reference.decode(folder, expected[:, :, :9]).numpy()
    assert pixels.std() > 10
    assert np.abs(np.concatenate(frames[:3]) - pixels).max() < 0.5 + 127.5e-4


def test_with_no_sink_its_positions_are_as_good_as_self_forcings(folder):
    with Engine(folder, size="48x32", sink=0, window=6) as engine:
        latents = [each for _, each in watch(engine.session(), [CAT] * 4, seed=1)]
    absolute = reference.by_place_in_video
    expected = reference.generate(folder, [CAT] * 4, 1, sink=0, window=2, attention=absolute)
    torch.testing.assert_close(torch.cat(latents, 1)[None], expected, atol=1e-4, rtol=0)


def test_the_same_bits_after_a_fork_a_stop_and_a_new_process(folder, model, video, tmp_path):
    frames, latents = video
    with Engine(model, store=tmp_path) as engine:
        session = engine.session("a")
        with session.stream(CAT, seed=7, ahead=2) as stream:
            assert_same(list(islice(stream, 5)), frames[:5])
            twin = session.fork()
            next(stream), next(stream)
            stream.stop(at=6)
        assert_same([twin.send(chunks=1)], frames[5:6])
        assert_same([session.send(DOG, chunks=5)], frames[6:11])
        assert len(session.view("latents")) < 11  # So the decoder is rebuilt from a part.
    resume = (
        "import sys, numpy, tenuto\n"
        "with tenuto.Engine(sys.argv[1], store='.', size='48x32', recipe='longlive') as engine:\n"
        "    session = engine.session('a', create=False)\n"
        "    assert session.view('decoder') is None\n"
        "    frames = session.send(chunks=1)\n"
        "    numpy.savez(sys.argv[2], frames, session.view('latents')[-1])\n"
    )
    saved = tmp_path.with_suffix(".npz")
    subprocess.run([sys.executable, "-c", resume, folder, saved], cwd=tmp_path, check=True)
    with np.load(saved) as last:
        assert_same([last["arr_0"]], frames[11:])
        assert np.array_equal(last["arr_1"], latents[0, :, -3:])


def test_the_decoders_cache_depends_only_on_its_reach(model):
    vae = model._networks.vae
    latents = torch.randn(1, 16, vae.decoder_reach + 3, 1, 1)
    _, whole = vae.decode_next(latents, [])
    _, rebuilt = vae.decode_next(latents[:, :, 3:], [])
    torch.testing.assert_close(rebuilt, whole, atol=0, rtol=0)


def test_memory_levels_off_under_the_estimate(model):
    with Engine(model, keep_turns=0) as engine:
        session = engine.session()
        sizes = [session.nbytes for _ in session.stream(CAT, chunks=28)]
        assert engine.stats().resident_bytes <= model.turn_bytes(None)
    # After 16 chunks of 18 tokens, the window lies on its pages as it did.
    assert sizes[26:] == sizes[10:12]


def test_eight_streams_get_equal_shares_and_their_own_bits(engine, video):
    streams = [engine.session().stream(CAT, seed=7, chunks=3, ahead=3) for _ in range(8)]
    assert_same(list(islice(streams[0], 3)), video[0][:3])
    # The others have had their shares meanwhile, and lack at most their last pass.
    steps = engine.stats().steps
    for stream in streams[1:]:
        assert_same(list(stream), video[0][:3])
    assert engine.stats().steps - steps <= 7


def test_a_clip_is_one_turn_and_a_seed_gives_it_another_future(engine):
    session = engine.session()
    assert session.send(CAT, chunks=2).shape == (21, 32, 48, 3)
    assert (session.turns, session.view("chunks"), session.view("prompt")) == (1, 2, CAT)
    same, other = (session.fork().send(chunks=1, seed=seed) for seed in (None, 2**40))
    assert_same([same], [session.send(chunks=1)])
    assert not np.array_equal(same, other)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "no prompt yet"),
        (" ", {}, "a prompt is text"),
        ([CAT], {}, "a prompt is text"),
        ("a" * 512, {}, "513 tokens"),
        ("a" * 10**6, {}, "1,000,000 characters"),
        (CAT, {"chunks": 0}, "chunks must be"),
        (CAT, {"chunks": 101}, "stream a longer video"),
        (CAT, {"seed": 1.5}, "seed must be"),
        (CAT, {"frames": 81}, "takes chunks, seed"),
    ],
    ids=range(9),
)
def test_a_bad_turn_is_refused(engine, prompt, options, message):
    session = engine.session()
    with pytest.raises(InvalidInput, match=message):
        session.send(prompt, **options)
    assert session.turns == 0


def test_a_bad_prompt_in_mid_stream_loses_nothing(engine):
    session = engine.session()
    with pytest.raises(InvalidInput, match="a prompt is text"):
        list(watch(session, [CAT, 5]))
    assert (session.view("chunks"), session.view("prompt")) == (1, CAT)


def test_it_imports_only_what_any_user_may():
    package = Path(video_generation.__file__).parent
    public = {each.__name__: each for each in (tenuto.identity, tenuto.ops, tenuto.state)}
    public["tenuto.errors"] = tenuto  # The layers forbid importing them from the top.
    own = ("tenuto.models.video_generation", "tenuto.models.wan")
    for file in [*package.glob("*.py"), *package.with_name("wan").glob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("tenuto") for each in node.names), file
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("tenuto"):
                allowed = getattr(public.get(node.module), "__all__", ())
                names = {each.name for each in node.names}
                assert node.module.startswith(own) or names <= set(allowed), (file, node.module)
