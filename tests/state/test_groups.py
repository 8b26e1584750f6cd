"""A PagedKV in some of a pool's groups, sinks, and transformers' view of one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

import tenuto
from tenuto import CorruptSnapshot, InvalidInput
from tenuto.ops import Call, Model
from tenuto.state import CacheGroup, PagedKV, PagePool, State
from tests.state.test_kv import GROUP, rows, spelt


def test_it_takes_pages_and_numbers_layers_only_in_its_own_groups(tmp_path):
    def new_state():
        pool = PagePool(CacheGroup(5, 1, 4), GROUP)
        return pool, State(thinker=PagedKV(pool, groups=[0]), talker=PagedKV(pool, groups=[1]))

    pool, state = new_state()
    assert state.talker.sequence.bytes_needed(40) == 2 * GROUP.page_bytes
    state.talker.commit(rows(range(40)))
    assert (pool.budget.resident, len(state.talker.view())) == (2 * GROUP.page_bytes, 2)
    state.talker.truncate(35)
    state.talker.drop_front(33)
    state.talker.commit()
    state.save(tmp_path / "state")
    loaded = new_state()[1].load(tmp_path / "state").talker
    loaded.commit(rows([7]))
    assert spelt(loaded) == [33, 34, 7]
    loaded.reset()
    loaded.allocate()
    loaded.commit(rows([8]))
    assert spelt(loaded) == [8]


@pytest.mark.parametrize("groups", [[], [1], [0, 0], [-1], [True], 0, "0"])
def test_groups_that_the_pool_lacks_are_refused(groups):
    with pytest.raises(InvalidInput, match="groups must be"):
        PagedKV(PagePool(GROUP), groups=groups)


def sliding(window, sink=0):
    return State(kv=PagedKV(PagePool(CacheGroup(2, 2, 6, window=window, sink=sink))))


@given(st.integers(1, 70), st.integers(0, 70), st.lists(st.integers(1, 80), max_size=8))
def test_a_group_reads_its_sink_and_its_window_and_frees_the_rest(window, sink, lengths):
    kv, seen = sliding(window, sink).kv, 0
    for length in lengths:
        kept = [n for n in range(seen) if n < sink or n >= seen - window]
        assert spelt(kv) == kept
        new = range(seen, seen := seen + length)
        kv.sequence.reserve(length)
        for layer, (keys, values) in enumerate(zip(*rows(new), strict=True)):
            assert kv.update(layer, keys, values)[0][:, 0, 0].tolist() == [*kept, *new]
        kv.sequence.advance()
        kv.commit()
        assert kv.is_valid(kv.freeze())
        assert kv.pool.held_pages <= (sink + window) // 32 + 3


def test_a_sink_needs_a_window_and_cannot_be_dropped():
    with pytest.raises(InvalidInput, match="needs a window"):
        CacheGroup(1, 1, 1, sink=4)
    kv = sliding(8, 4).kv
    kv.commit(rows(range(10)))
    with pytest.raises(InvalidInput, match="sink"):
        kv.drop_front(1)


@pytest.mark.parametrize("now", [(100, 4), (8, 40), (8, 0)])
def test_a_wider_window_or_another_sink_is_named_once_rows_are_gone(now, tmp_path):
    state = sliding(8, 4)
    state.kv.commit(rows(range(20)))
    state.save(tmp_path / "short")
    state.kv.commit(rows(range(20, 200)))
    state.save(tmp_path / "long")
    assert spelt(sliding(*now).load(tmp_path / "short").kv)[-8:] == list(range(12, 20))
    assert spelt(sliding(2, 4).load(tmp_path / "long").kv) == [0, 1, 2, 3, 198, 199]
    with pytest.raises(CorruptSnapshot, match=f"window={now[0]} and sink={now[1]}"):
        sliding(*now).load(tmp_path / "long")


def network(kind, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "head_dim": 8}
    heads = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, **sizes, **heads, **options)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


TOKENS = torch.randint(50, (1, 90), generator=torch.Generator().manual_seed(0))
# Its successor, `cache`, is not in every release that tenuto supports.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
MIXED = {
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


@pytest.mark.parametrize(
    ("kind", "options", "groups", "layers"),
    [
        ("llama", {}, [CacheGroup(3, 2, 8)], None),
        ("mistral", {"sliding_window": 12}, [CacheGroup(3, 2, 8, window=12)], None),
        ("gemma3_text", MIXED, [CacheGroup(3, 2, 8)], None),
        ("gemma3_text", MIXED, [CacheGroup(2, 2, 8, window=12), CacheGroup(1, 2, 8)], [0, 2, 1]),
    ],
)
def test_a_transformers_model_gives_the_logits_of_one_pass(kind, options, groups, layers):
    model, kv = network(kind, **options), PagedKV(PagePool(*groups))
    cache, logits = kv.as_transformers_cache(layers), []
    for piece in TOKENS.split([40, 1, 1, 30, 18], 1):
        logits.append(model(piece, past_key_values=cache).logits)
        kv.commit()
    torch.testing.assert_close(torch.cat(logits, 1), model(TOKENS).logits, atol=1e-5, rtol=0)
    kv.truncate(89)
    again = model(TOKENS[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(again, logits[-1][:, -1:], atol=1e-5, rtol=0)


def test_generate_runs_on_it():
    model, kv = network("llama"), PagedKV(PagePool(CacheGroup(3, 2, 8)))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    paged = model.generate(TOKENS, past_key_values=kv.as_transformers_cache(), **options)
    assert torch.equal(paged, model.generate(TOKENS, **options))
    with pytest.raises(InvalidInput, match="batch of 2"):
        model(TOKENS.expand(2, -1), past_key_values=kv.as_transformers_cache())


class Wrapped(Model):
    cache_groups = (CacheGroup(3, 2, 8),)
    identity = {"weights": "drawn"}  # noqa: RUF012

    def __init__(self):
        self.network = network("llama")

    def new_state(self, pool):
        return State(kv=PagedKV(pool))

    def turn(self, state, request):
        tokens, reserved = request
        return (yield Call(self.step, (state.kv, tokens), rows=[(state.kv, reserved)]))

    def step(self, items):
        logits = []
        for kv, tokens in items:
            cache = kv.as_transformers_cache()
            halves = [self.network(half, past_key_values=cache) for half in tokens.chunk(2, 1)]
            logits.append(halves[-1].logits[0, -1])
        return logits


def test_in_a_call_it_fills_the_reserved_rows():
    with tenuto.Engine(model := Wrapped()) as engine:
        session = engine.session("a")
        session.send((TOKENS[:, :50], 50))
        session.suspend()
        with pytest.raises(InvalidInput, match="more rows than the 30"):
            session.send((TOKENS[:, 50:], 30))
        logits = session.send((TOKENS[:, 50:], 40))
    torch.testing.assert_close(logits, model.network(TOKENS).logits[0, -1], atol=1e-5, rtol=0)
