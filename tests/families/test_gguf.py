"""A GGUF file gives the model of the checkpoint that it was made from, or is refused."""

import json
import math
import random
import shutil
import struct
from functools import cache
from pathlib import Path

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from tenuto import Engine
from tenuto.api import load_model
from tenuto.errors import InvalidInput, NotFound, TenutoError
from tenuto.kernels.quantised import Quantised
from tenuto.kernels.reference import ReferenceDecoder
from tenuto.models.fused import Weights, load_decoder
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.tokenizer import read_tokenizer
from tenuto.models.gguf.weights import GGUFWeights, is_finite
from tenuto.models.hub import find_model, short_name
from tests.gguf_files import write_gguf
from tests.kernels.extended import EXTENDED, tiny_extended
from tests.kernels.harness import Pages, reference
from tests.tiny_models import tiny_checkpoint

TOKENS = [random.Random(i).randrange(3, 259) for i in range(50)]
GREEDY = {"max_tokens": 6, "temperature": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen2": {},
    "qwen3": {"rope_scaling": YARN},
    "gemma3": {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [], "hidden_size": 64},
    "qwen3_5": {"hidden_size": 64, "linear_num_value_heads": 6, "linear_value_head_dim": 16},
    "qwen3_5_moe": {"hidden_size": 64},
    "gemma4": {"hidden_size": 64},
    "gemma4_small": {"hidden_size": 64},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(kind):
        make = tiny_extended if kind in EXTENDED else tiny_checkpoint
        return make(tmp_path_factory.mktemp(kind), kind, dtype=torch.float32, **KINDS[kind])

    return save


@pytest.fixture
def write(tiny_folder, tmp_path):
    return lambda name="tiny.gguf", **how: write_gguf(tiny_folder, tmp_path / name, **how)


def opened(path):
    return GGUFWeights(GGUFFile(path))


def logits(decoder):
    return torch.from_numpy(Pages(decoder).last(TOKENS)[0])


def plain_logits(weights):
    return logits(ReferenceDecoder(weights.architecture, weights.read, torch.float32))


def reply_of(model, **options):
    with Engine(model, **options) as engine:
        return engine.session().send("Hello", **GREEDY)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_family_gives_the_logits_of_its_checkpoint(saved, tmp_path, kind, joined):
    weights = opened(write_gguf(saved(kind), tmp_path / "m.gguf", joined=joined))
    decoder, _ = load_decoder(weights, kv_dtype=torch.float32)
    expected = logits(reference(saved(kind)))
    torch.testing.assert_close(logits(decoder), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(plain_logits(weights), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe", "gemma4_small"])
def test_quantised_matrices_stay_so_on_a_cpu_and_are_widened_for_a_gpu(saved, tmp_path, kind):
    weights = opened(write_gguf(saved(kind), tmp_path / "m.gguf", type=Type.Q8_0, joined=True))
    source, (read, stored) = Weights(saved(kind)), weights.gpu_readers()
    for role, layer in [("embedding", 0), *weights.architecture.linears]:
        if isinstance(weights.read_stored(role, layer), Quantised):
            assert torch.equal(stored(role, layer), weights.read(role, layer).bfloat16())
            if not role.startswith("delta"):
                assert (read(role, layer) - source.read(role, layer)).abs().max() < 0.02
    assert isinstance(weights.read_stored("query", 1), Quantised)
    ours, exact = logits(load_decoder(weights, kv_dtype=torch.float32)[0]), plain_logits(weights)
    assert (ours - exact).norm() < 0.15 * exact.norm()


def test_experts_of_mixed_types_and_ragged_panels_take_an_adapter(tmp_path):
    """Each token takes every expert, so that rounding cannot change its choice."""
    sizes = {"hidden_size": 64, "num_experts": 3, "norm_topk_prob": True, "mlp_only_layers": []}
    folder = tiny_extended(tmp_path, "qwen3_moe", dtype=torch.float32, **sizes)
    types = {"gate_exps": Type.MXFP4, "up_exps": Type.Q5_1, "attn_k": Type.BF16}
    weights = opened(write_gguf(folder, tmp_path / "m.gguf", type=Type.Q4_0, types=types))
    shape, generator, lora = weights.architecture, torch.Generator().manual_seed(0), {}
    for role in ("query", "expert_gate", "expert_up", "expert_down"):
        *experts, outputs, inputs = shape.shape(role, 0)
        pair = (*experts, 2, inputs), (*experts, outputs, 2)
        lora[role, 0] = tuple(torch.randn(each, generator=generator) / 4 for each in pair)
    plain = ReferenceDecoder(shape, weights.read, torch.float32)
    ours, exact = (
        torch.from_numpy(Pages(each).last(TOKENS, adapter=each.adapter(lora, 1.0))[0])
        for each in (load_decoder(weights, kv_dtype=torch.float32)[0], plain)
    )
    assert (ours - exact).norm() < 0.1 * (logits(plain) - exact).norm()


def test_llama_3s_scaling_comes_from_a_tensor(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    folder = tiny_checkpoint(tmp_path, "llama", rope_scaling=scaling)
    slowed = Weights(folder).architecture.rope.frequencies(16)
    divisors = {"rope_freqs.weight": 1e4 ** -(torch.arange(8) / 8) / slowed}
    path = write_gguf(folder, tmp_path / "m.gguf", edit=lambda each: each.update(divisors))
    torch.testing.assert_close(
        plain_logits(opened(path)), logits(reference(folder)), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(("trained_on", "divisor"), [(4096, 2), (1024, 5)])
def test_long_rope_takes_the_factors_for_the_whole_context(write, trained_on, divisor):
    keys = {"type": "longrope", "original_context_length": trained_on, "attn_factor": 1.25}
    sets = {"short": 2.0, "long": 5.0}
    factors = {f"rope_factors_{name}.weight": torch.full([8], each) for name, each in sets.items()}
    path = write(
        keys={f"llama.rope.scaling.{key}": value for key, value in keys.items()},
        edit=lambda each: each.update(factors),
    )
    rope = opened(path).architecture.rope
    assert (rope.frequencies(16)[0], rope.amplitude) == (1 / divisor, 1.25)


def test_a_drafting_head_is_left_out(write):
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    head = {"blk.2.nextn.enorm.weight": torch.ones(64)}
    drafting = opened(write("mtp.gguf", keys=keys, edit=lambda each: each.update(head)))
    assert drafting.architecture == opened(write()).architecture


@pytest.mark.parametrize("type", [Type.F32, Type.BF16])
def test_a_chat_is_that_of_the_checkpoint(write, tiny_model, type):
    ours, theirs = reply_of(write(type=type)), reply_of(tiny_model)
    assert ours.token_ids == theirs.token_ids
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_a_stored_chat_opens_with_the_same_weights_in_any_files(write, tmp_path):
    whole, first = write(type=Type.Q8_0), write("parts.gguf", type=Type.Q8_0, part=8)
    with Engine(whole, store=tmp_path / "store") as engine:
        engine.session("a").send("Hello", **GREEDY)
    shutil.copy(whole, tmp_path / "sha256-1a2b")
    for name in ("sha256-1a2b", first.name, "parts-00003-of-00003.gguf"):
        with Engine(tmp_path / name, store=tmp_path / "store") as engine:
            assert engine.session("a").send("More", **GREEDY).usage.cached_tokens > 0
    other = write("other.gguf", type=Type.Q4_0)
    with (
        Engine(other, store=tmp_path / "store") as engine,
        pytest.raises(TenutoError, match="weights"),
    ):
        engine.session("a")


def test_no_mapping_of_the_file_outlives_the_load(write):
    model = load_model(path := write(type=Type.Q4_0))
    before = reply_of(model)
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert reply_of(model).logprobs == before.logprobs


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_an_adapter_does_what_it_does_to_the_checkpoint(saved, tmp_path, kind):
    source, tensors, generator = Weights(saved(kind)), {}, torch.Generator().manual_seed(0)
    modules = {place: module for module, place in source.projections().items()}
    for (role, layer, _), module in modules.items():
        outputs, inputs = source.architecture.shape(role, layer)
        for name, shape in (("A", (2, inputs)), ("B", (outputs, 2))):
            key = f"base_model.model.{module}.lora_{name}.weight"
            tensors[key] = torch.randn(shape, generator=generator) / 8
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": "all-linear"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    replies = []
    for model in (write_gguf(saved(kind), tmp_path / "m.gguf"), saved(kind)):
        with Engine(model, adapters={"tuned": tmp_path}, kv_dtype="float32") as engine:
            replies.append(engine.session(adapter="tuned").send("Hello", **GREEDY).logprobs)
            plain = engine.session().send("Hello", **GREEDY).logprobs
    assert replies[0] == pytest.approx(replies[1], abs=2e-4) != plain


def test_a_folder_gives_its_only_model_or_the_one_with_the_tag(write, tmp_path):
    write("Tiny-1B.Q4_0.gguf", type=Type.Q4_0)
    write("mmproj-F16.gguf", keys={"general.architecture": "clip"})
    (tmp_path / "config.json").write_text("{}")
    only = load_model(tmp_path).identity
    write("Tiny-1B-Q8_0.gguf", type=Type.Q8_0, part=12)
    assert (
        load_model(f"{tmp_path}:q4_0").identity == only != load_model(f"{tmp_path}:Q8_0").identity
    )
    with pytest.raises(InvalidInput, match=r"It has Q4_0, Q8_0$"):
        load_model(tmp_path)
    with pytest.raises(NotFound, match=r"'Q4'\. It has Q4_0, Q8_0$"):
        load_model(f"{tmp_path}:Q4")
    with pytest.raises(InvalidInput, match="no revisions"):
        load_model(f"{tmp_path}:Q8_0", revision="main")
    with pytest.raises(NotFound, match="there is no file"):
        load_model(tmp_path / "absent.gguf")


def test_a_download_may_keep_its_folder_of_parts_and_its_calibration_data(write, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    first = write("Q8_0/Tiny-Q8_0-imatrix.gguf", type=Type.Q8_0, part=12)
    (tmp_path / "Tiny-imatrix.gguf").touch()
    assert find_model(tmp_path) == first


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "'mamba'.*one of llama"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"llama.pooling_type": 3}, "pooling_type"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
        ({"llama.block_count": "two"}, "must be an integer"),
        ({"llama.block_count": 2**31 - 1}, "too few tensors"),
        ({"llama.block_count": 1}, r"the tensor blk\.1\."),
        ({"llama.feed_forward_length": 96}, r"ffn_gate.weight of shape \(128, 64\)"),
        ({"llama.rope.scaling.type": "ntk"}, "'ntk'"),
        ({"tokenizer.ggml.model": "bert"}, "'bert'"),
        ({"tokenizer.ggml.pre": "novel"}, "'novel'.*pre-tokenizers"),
        ({"tokenizer.ggml.pre": None}, "how its tokenizer splits"),
        ({"tokenizer.ggml.token_type": [1]}, "259 items"),
    ],
)
def test_what_is_unknown_is_refused_by_name(write, keys, cause):
    with pytest.raises(InvalidInput, match=cause):
        load_model(write(keys=keys))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda each: each.update({"output.bias": torch.ones(259)}), "the tensor output.bias"),
        (lambda each: each.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up"),
        (lambda each: each["blk.1.ffn_up.weight"][5].fill_(1e30), "ffn_up.weight.*not finite"),
        (lambda each: each["blk.0.attn_norm.weight"][5:].fill_(math.nan), "not finite"),
        (lambda each: each["output_norm.weight"].zero_(), "all zeros"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_wrong_tensors_are_refused_by_name(write, edit, cause):
    with pytest.raises(InvalidInput, match=cause):
        load_model(write(type=Type.Q8_0, edit=edit))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_type_has_sound_blocks_taken_for_damaged():
    generator = torch.Generator().manual_seed(0)
    for type in gguf.quants._type_traits.keys() - {Type.BF16}:
        sizes = 256, gguf.GGML_QUANT_SIZES[type][1]
        blocks = torch.randint(256, sizes, generator=generator, dtype=torch.uint8)
        sound = Quantised(blocks, type).dequantised().isfinite().all(1)
        assert is_finite(Quantised(blocks[sound], type)), type


def with_type(data, number):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file.*DOCTYPE"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:10], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:4] + b"\4" + data[5:], "version 4"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged"),
        (lambda data: with_type(data, 99), "token_embd.weight in type 99"),
        (lambda data: with_type(data, Type.I8), "in type I8"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(write, spoil, cause):
    path = write()
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InvalidInput, match=cause):
        load_model(path)


def test_any_byte_of_a_header_may_be_wrong(saved, tmp_path):
    path, rng = write_gguf(saved("gemma4"), tmp_path / "m.gguf"), random.Random(0)
    data, refusals = path.read_bytes(), 0
    header = min(entry.offset for entry in GGUFFile(path).tensors.values())
    for _ in range(150):
        at = rng.randrange(header)
        path.write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            GGUFWeights(file := GGUFFile(path))
            read_tokenizer(file)
        except InvalidInput:
            refusals += 1
    assert refusals > 75


def test_a_server_names_a_model_without_its_folders(write, tmp_path):
    names = [write("Tiny-1.5B-F32.gguf", part=12), f"{tmp_path}:F32", "maker/model:F32"]
    expected = ["Tiny-1.5B-F32", f"{tmp_path.name}:F32", "maker/model:F32"]
    assert [short_name(str(name)) for name in names] == expected


def test_a_split_model_must_be_whole(write, tmp_path):
    first = write(part=8)
    second, third = (tmp_path / f"tiny-0000{number}-of-00003.gguf" for number in (2, 3))
    shutil.copy(first, tmp_path / "renamed.gguf")
    with pytest.raises(InvalidInput, match="has 3 parts"):
        load_model(tmp_path / "renamed.gguf")
    third.replace(second)
    with pytest.raises(NotFound, match=f"{third.name} is not beside it"):
        load_model(first)
    shutil.copy(second, third)
    with pytest.raises(InvalidInput, match="is not part 2"):
        load_model(first)
