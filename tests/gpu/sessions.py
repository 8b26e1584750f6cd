"""Engines on the GPU: the pool, the pinned tier, and snapshots that change device."""

import asyncio
import gc
import sys
import unittest
from functools import cache
from unittest.mock import Mock, patch

import numpy as np
import torch

import tenuto
from tenuto.api import load_model
from tenuto.engine.limits import default_budget
from tenuto.kernels.cuda.decoder import CudaDecoder
from tenuto.kernels.cuda.network import Network
from tenuto.memory.pinned import PinnedPages
from tenuto.state import CacheGroup, PagedKV, PagePool, State
from tests.engine.support import Scripted
from tests.gpu import simulator
from tests.gpu.support import GREEDY, SIMULATED, assert_alike, new_folder
from tests.tiny_models import tiny_checkpoint

GROUPS = CacheGroup(1, 2, 8, torch.bfloat16), CacheGroup(3, 2, 8, torch.bfloat16)
PAGE = 4096
"""Bytes, in the model below."""


@cache
def folder():
    return tiny_checkpoint(new_folder(), "llama", dtype=torch.float32, num_hidden_layers=1)


@cache
def model(device):
    return load_model(folder(), device=device)


def filled(pool, tokens, seed=0):
    kv, layers = PagedKV(pool), sum(group.layers for group in pool.groups)
    rows = torch.randn(2, layers, tokens, 2, 8, generator=torch.Generator().manual_seed(seed))
    kv.commit(tuple(rows))
    return kv


def contents(kv):
    return [tensor.cpu().tolist() for layer in kv.view() for tensor in layer]


class Pool(unittest.TestCase):
    def test_pages_hold_what_they_do_on_the_cpu_and_are_stored_alike(self):
        paths, states = [new_folder() / "state" for _ in range(2)], []
        for device, path in zip(("cpu", "cuda"), paths, strict=True):
            state = State(kv=filled(PagePool(*GROUPS, memory="1MiB", device=device), 45))
            fork = state.fork()
            for seed, each in enumerate((state, fork)):  # The second has to copy the last page.
                each.kv.commit(tuple(torch.full((2, 4, 30, 2, 8), seed + 1.0)))
            fork.save(path)
            states.append((state, fork))
        for on_cpu, on_gpu in zip(*states, strict=True):
            assert contents(on_cpu.kv) == contents(on_gpu.kv)
        assert set(states[1][0].nbytes_by_device()) == {"cuda:0"}
        for (state, fork), path in zip(states, reversed(paths), strict=True):
            state.load(path)
            assert contents(state.kv) == contents(fork.kv)

    def test_reserved_rows_are_zero_in_a_page_that_was_used_before(self):
        pool = PagePool(*GROUPS, memory="1MiB", device="cuda")
        filled(pool, 64)
        kv = filled(pool, 5)
        before = contents(kv)
        kv.sequence.reserve(40)
        kv.sequence.advance()
        assert not any(part[5:].any() for layer in kv.view() for part in layer)
        kv.truncate(5)
        assert contents(kv) == before

    def test_float16_rows_saturate(self):
        kv = PagedKV(PagePool(CacheGroup(1, 1, 2, torch.float16), memory="1MiB", device="cuda"))
        kv.commit(tuple(torch.tensor([1e6, -1e6]).expand(2, 1, 1, 1, 2)))
        assert contents(kv) == [[[[65504, -65504]]]] * 2

    def test_either_group_can_fill_the_one_budget(self):
        groups = [CacheGroup(layers, 2, 8) for layers in (1, 3)]
        pool = PagePool(*groups, memory=12 * 4096, device="cuda")
        assert sum({arena.slab: arena.slab.data.nbytes for arena in pool.arenas}.values()) == 49152
        for group, pages in ((0, 12), (1, 4), (0, 12)):
            spans = [pool.allocate(group, 0, 32) for _ in range(pages)]
            slots = pool.arenas[group].slots[[span.page.id for span in spans]]
            assert sorted(slots.ravel()) == list(range(12))
            with self.assertRaises(tenuto.OverBudget):
                pool.allocate(0, 0, 32)
            del spans
        pool.audit()

    def test_the_default_budget_leaves_room_beside_every_slab(self):
        groups = [CacheGroup(1, 2, width) for width in (8, 16)]
        for buffers, shares in ((False, 2), (True, 3)):
            needs = Mock(cache_device="cuda", cache_groups=groups, buffers_on_device=buffers)
            assert shares * default_budget(needs) <= torch.cuda.mem_get_info(0)[1] // 2

    def test_pinned_memory_is_bounded_and_forgets_the_oldest(self):
        pool = PagePool(CacheGroup(1, 2, 8), memory="1MiB", device="cuda")
        pinned, kv = PinnedPages(pool, 5 * 4096), filled(pool, 8 * 32)
        spans = kv.freeze().chunks
        simulator.waits.clear()
        for number, span in enumerate(spans):
            pinned.keep(bytes([number]), span)
        back = [pinned.recall(bytes([number])) for number in range(8)]
        assert not simulator.waits
        assert back[:3] == [None] * 3 and pinned.nbytes == 5 * 4096
        assert [kv.encode(span) for span in back[3:]] == [kv.encode(span) for span in spans[3:]]


class Sessions(unittest.TestCase):
    def test_snapshots_go_from_the_cpu_to_the_gpu_and_back(self):
        assert model("auto").cache_device == "cuda:0"
        assert model("auto").identity == model("cpu").identity
        store, path = new_folder(), new_folder() / "chat.tenuto"
        with tenuto.Engine(model("cpu"), store=store) as cpu:
            cpu.session("ada").send("One", **GREEDY)
            twin = cpu.session("ada").fork()
            expected = [twin.send(text, **GREEDY) for text in ("Two", "Three")]
        with tenuto.Engine(model("auto"), store=store, memory="1MiB") as gpu:
            assert_alike(gpu.session("ada").send("Two", **GREEDY), expected[0])
            gpu.session("ada").save(path)
        with tenuto.Engine(model("cpu")) as cpu:
            assert_alike(cpu.load(path).send("Three", **GREEDY), expected[1])

    def test_forks_rewinds_and_spills_give_what_the_cpu_does(self):
        async def talk(device):
            async with tenuto.AsyncEngine(model(device), memory=6 * PAGE) as engine:
                ada, bob = await engine.session(), await engine.session()
                replies = [await ada.send("One", **GREEDY)]
                fork = await ada.fork()
                replies += await engine.send_all([(ada, "Two"), (fork, "Three")], **GREEDY)
                replies.append(await bob.send("Four " * 20, **GREEDY))
                await ada.rewind(1)
                replies.append(await ada.send("Five", **GREEDY))
                assert (await engine.stats()).spills
                return replies

        for got, want in zip(asyncio.run(talk("auto")), asyncio.run(talk("cpu")), strict=True):
            assert_alike(got, want)

    def test_a_spilled_session_wakes_from_pinned_memory_or_else_from_the_store(self):
        replies = []
        for host_memory, pages_read in ((None, 0), (0, 1)):
            options = {"memory": "1MiB", "host_memory": host_memory, "prefix_cache": False}
            with tenuto.Engine(model("auto"), **options) as engine:
                chat, pool = engine.session(), engine._runtime.pool
                chat.send("One", max_tokens=1, temperature=0)
                chat.suspend()
                pool.arenas[0].slab.data.fill_(torch.nan)
                with patch.object(pool.arenas[0], "restore", wraps=pool.arenas[0].restore) as read:
                    replies.append(chat.send("Two", max_tokens=1, temperature=0))
                assert read.call_count == pages_read and replies[-1].usage.cached_tokens
            assert pool.arenas[0].slab._data is None, "a closed engine keeps the GPU's memory"
        assert_alike(*replies)

    def test_an_erase_reaches_pinned_memory(self):
        with tenuto.Engine(model("auto"), memory=4 * PAGE - 1, host_memory="1MiB") as engine:
            (chat := engine.session()).send("a" * 20, max_tokens=1, temperature=0)
            chat.suspend()
            engine._runtime.pool.trim()
            assert engine._runtime._pinned._copies
            chat.delete(erase=True)
            assert not engine._runtime._pinned._copies
            assert engine.session().send("a" * 20, max_tokens=1).usage.cached_tokens == 0

    def test_turns_capture_no_graph_and_may_run_under_any_stream(self):
        def talk(engine):
            with engine.session() as chat:
                chat.send("One", **GREEDY)
                chat.suspend()
                return chat.fork().send("Two", **GREEDY).logprobs

        engine = self.enterContext(tenuto.Engine(model("auto"), memory="1MiB", prefix_cache=False))
        with patch("torch.cuda.CUDAGraph", side_effect=AssertionError("captured in a step")):
            want = talk(engine)
            with torch.cuda.stream(torch.cuda.Stream()):
                assert talk(engine) == want

    def test_any_models_turn_runs_on_the_stream_that_the_engines_threads_use(self):
        own = Scripted()
        own.cache_device = "cuda"
        with tenuto.Engine(own, memory="1MiB") as engine, torch.cuda.stream(torch.cuda.Stream()):
            used = engine.session().send(lambda state: torch.cuda.current_stream())
        assert used == torch.cuda.default_stream()

    def test_no_garbage_is_collected_during_a_capture(self):
        """It might be a dropped engine, with graphs to destroy."""

        class Garbage:
            def __del__(self):
                collected.append(torch.cuda.is_current_stream_capturing())

        def littering(*arguments, run=Network.run):
            garbage = Garbage()
            garbage.itself, garbage = garbage, None
            _enough_to_start_a_collection = [[] for _ in range(10_000)]
            return run(*arguments)

        collected, loaded = [], model("auto")
        with patch.object(Network, "run", littering):
            tenuto.Engine(loaded, memory="1MiB").close()
        assert set(collected) == {False} and gc.isenabled()

    if not SIMULATED:

        def test_closing_gives_back_pinned_memory(self):
            def pinned():
                return torch.cuda.host_memory_stats()["allocated_bytes.current"]

            with tenuto.Engine(model("auto"), memory="1MiB", host_memory="1GiB") as engine:
                chat = engine.session()
                chat.send("One", **GREEDY)
                chat.suspend()
                assert pinned() >= 64 * 2**20
            assert pinned() < 2**20

    def test_an_evicted_prefix_comes_back_from_pinned_memory_with_no_store(self):
        with tenuto.Engine(model("auto"), memory=4 * PAGE - 1, host_memory="1MiB") as engine:
            replies = []
            for text in ("a" * 20, "b" * 50, "a" * 20):
                with engine.session() as chat:
                    replies.append(chat.send(text, max_tokens=1, temperature=0))
            assert replies[2].usage.cached_tokens == 32, replies[2].usage
            np.testing.assert_allclose(replies[2].logprobs, replies[0].logprobs, atol=0.02)


class Choosing(unittest.TestCase):
    def test_what_the_gpu_cannot_do_is_refused_by_name(self):
        for message, options in {
            "the last GPU here": {"device": "cuda:999"},
            "int8": {"device": "cuda", "weights": "int8"},
            "cuda_graphs": {"cuda_graphs": "yes"},
            "host_memory": {"host_memory": "plenty"},
        }.items():
            with self.assertRaisesRegex(tenuto.InvalidInput, message):
                tenuto.Engine(folder(), **options)
        if not SIMULATED:  # The simulator would ask the host for it first.
            with self.assertRaisesRegex(tenuto.InvalidInput, "lower `memory`"):
                tenuto.Engine(model("auto"), memory="64TiB")

    def test_a_model_too_large_for_the_gpu_is_refused_or_takes_the_cpu(self):
        with patch("tenuto.kernels.cuda.decoder.Network", side_effect=torch.OutOfMemoryError):
            with self.assertRaisesRegex(tenuto.InvalidInput, "does not fit"):
                load_model(folder(), device="cuda")
            with self.assertLogs("tenuto", "WARNING"):
                assert load_model(folder()).cache_device == "cpu"

    def test_a_budget_too_large_for_the_gpu_is_refused_or_takes_the_cpu(self):
        memory = torch.cuda.mem_get_info(0)[1]
        with self.assertRaisesRegex(tenuto.InvalidInput, "lower `memory`"):
            tenuto.Engine(folder(), device="cuda", memory=memory)
        with self.assertLogs("tenuto", "WARNING"), tenuto.Engine(folder(), memory=memory) as engine:
            assert engine.model.cache_device == "cpu"

    def test_if_graphs_cannot_be_captured_auto_warns_and_takes_the_cpu(self):
        at_load = getattr(CudaDecoder._compile, "skipped", CudaDecoder._compile)
        with (
            patch.object(CudaDecoder, "_compile", at_load),
            patch("torch.cuda.CUDAGraph", side_effect=RuntimeError("an old driver")),
            self.assertLogs("tenuto", "WARNING") as logs,
        ):
            assert load_model(folder()).cache_device == "cpu"
        assert "an old driver" in logs.output[0]

    def test_without_triton_auto_warns_and_takes_the_cpu(self):
        model("cpu")  # What it imports must outlast the patch.
        with patch.dict(sys.modules, triton=None):
            sys.modules.pop("tenuto.kernels.cuda.decoder", None)
            with self.assertRaisesRegex(tenuto.TenutoError, r"\.\[cuda\]"):
                load_model(folder(), device="cuda")
            with self.assertLogs("tenuto", "WARNING") as logs:
                assert load_model(folder()).cache_device == "cpu"
        assert "triton" in logs.output[0]
