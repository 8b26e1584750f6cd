"""Choices on the device, against `HostSampler`, which defines them."""

import unittest
from dataclasses import replace

import numpy as np
import torch

from tenuto.errors import InvalidInput, TenutoError
from tenuto.kernels.batch import Logits, Segment
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.sampler import MOST_TOP_LOGPROBS, DeviceSampler
from tenuto.kernels.cuda.sampling import choose
from tenuto.kernels.sampling import HostSampler, SamplingParams, likeliest
from tenuto.memory.devices import choose_device
from tests.gpu.support import SIMULATED
from tests.gpu.twins import prompt, twins

VOCAB, DRAWS = (70, 24) if SIMULATED else (151_936, 2048)


def mask_of(tokens, vocab):
    allowed = np.zeros(-(-vocab // 32) * 32, np.uint8)
    allowed[list(tokens)] = 1
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def draws(scores, params, positions):
    sampler = DeviceSampler(params, [], len(scores), choose_device("cuda"))
    choices = np.full((len(positions), plan.CHOICE_FIELDS), -1, np.int32)
    choices.view(np.int64)[:, 0], choices[:, plan.ARGUMENT] = sampler.address, positions
    logits = torch.tensor(scores, device="cuda").repeat(len(positions), 1)
    count = torch.tensor([len(positions)], dtype=torch.int32, device="cuda")
    picks, tops = (
        count.new_zeros(len(positions), 2),
        count.new_zeros(len(positions), MOST_TOP_LOGPROBS, 2),
    )
    choose(
        logits, torch.empty_like(logits), torch.tensor(choices, device="cuda"), count, picks, tops
    )
    picks = picks.cpu().numpy()
    return picks[:, 0], picks.view(np.float32)[:, 1]


def chances(scores, params):
    """Of each token, as `HostSampler` would draw it."""
    weights = np.exp((scores - scores.max()) / np.float32(params.temperature))
    kept, candidates = np.zeros(len(scores)), HostSampler(params, [])._candidates(weights)
    chosen = slice(None) if candidates is None else candidates
    kept[chosen] = weights[chosen] * (weights[chosen] >= params.min_p)
    return kept / kept.sum()


class Sampling(unittest.TestCase):
    def test_draws_follow_the_hosts_distribution(self):
        rng = np.random.default_rng(0)
        smooth = rng.standard_normal(VOCAB, np.float32) * (1 if SIMULATED else 3)
        tied = np.minimum(smooth, np.sort(smooth)[-9])
        # The best tokens all fall in one lane, where the search for the k-th starts furthest off.
        one_lane = smooth + 20 * (np.arange(VOCAB) % (32 if SIMULATED else 8192) == 3)
        cases = [
            (smooth, {"temperature": 0.7}),
            (smooth, {"top_p": 0.3}),
            (smooth, {"top_k": 6, "top_p": 0.6, "temperature": 2.0}),
            (smooth, {"min_p": 0.5, "top_p": 0.9}),
            (tied, {"top_k": 4, "top_p": 0.7}),
            (one_lane.astype(np.float32), {"top_k": 2, "temperature": 50.0}),
        ]
        if not SIMULATED:
            cases += [(smooth, {"top_k": k, "temperature": 9.0}) for k in (50, 1000, 20_000)]
        for scores, options in cases:
            with self.subTest(options):
                params = SamplingParams(1, seed=2**62 + 1, **options)
                tokens, _ = draws(scores, params, range(DRAWS))
                expected = chances(scores, params)
                assert expected[tokens].all(), "a token that the options rule out"
                # Kolmogorov and Smirnov's test, with the tokens in order of their scores.
                gaps = np.bincount(tokens, minlength=VOCAB) / DRAWS - expected
                assert np.abs(gaps[np.argsort(scores)].cumsum()).max() < 1.8 / DRAWS**0.5

    def test_a_draw_depends_on_the_seed_and_the_position_alone(self):
        scores, params = np.zeros(VOCAB, np.float32), SamplingParams(1, seed=1)
        tokens = draws(scores, params, [0, 1, 2, 2**30])[0].tolist()
        assert draws(scores, params, [2**30, 1])[0].tolist() == tokens[::-2]
        assert draws(scores, replace(params, seed=2**32 + 1), [0, 1, 2])[0].tolist() != tokens[:3]

    def test_scores_that_are_not_finite_give_nan(self):
        for fault in (np.nan, np.inf):
            scores = np.where(np.arange(VOCAB) == 5, fault, 0).astype(np.float32)
            assert np.isnan(draws(scores, SamplingParams(1, top_p=0.5), [0])[1]).all()

    def test_penalties_bias_masks_and_top_logprobs(self):
        pair, tokens, steps = twins("qwen2"), prompt(20), 3 if SIMULATED else 600
        greedy = SamplingParams(steps, temperature=0)
        cases = [
            replace(greedy, repetition_penalty=1.5, top_logprobs=20),
            replace(greedy, presence_penalty=2, frequency_penalty=1, logit_bias={9: 11, 3: -50}),
            replace(greedy, temperature=1e-30, frequency_penalty=-1, top_logprobs=2),
            replace(greedy, temperature=5, top_k=1, logit_bias={40: 100}),
        ]
        masks = {0: mask_of(tokens[:3], 259), 3: mask_of(range(41, 259), 259)}
        hosts = [HostSampler(params, tokens) for params in cases]
        segments = [
            Segment(
                [n],
                0,
                pair.tables(steps),
                1,
                sampler=pair.runner.sampler(params, tokens),
                masked=n in masks,
            )
            for n, params in enumerate(cases)
        ]
        for position in range(steps):
            outputs = pair.run(*segments, masks=masks)
            for number, (output, host) in enumerate(zip(outputs, hosts, strict=True)):
                logits = Logits.of(torch.from_numpy(output.logits))
                token = host.pick(logits, position + 1, masks.get(number))
                assert output.token_ids == (token,), (position, number)
                want = [
                    (token, logits.logprob(token)),
                    *likeliest(logits, host.params.top_logprobs),
                ]
                np.testing.assert_allclose(
                    [(token, *output.logprobs), *output.top_logprobs], want, atol=1e-4
                )
            segments = [each._replace(start=position + 1, uncollected=True) for each in segments]

    def test_a_target_scores_as_it_did_when_it_was_sampled(self):
        pair, tokens = twins("qwen2"), prompt(20)
        params = SamplingParams(1, top_p=0.9, logit_bias={1: 2.0}, top_logprobs=3)
        sampler = pair.runner.sampler(params, tokens)
        (sampled,) = pair.run(Segment(tokens, 0, pair.tables(20), 1, sampler=sampler))
        targets = [*tokens[1:], *sampled.token_ids]
        (scored,) = pair.run(Segment(tokens, 0, pair.tables(20), 20, targets=targets, ranks=3))
        assert scored.logprobs[-1] == sampled.logprobs[0]
        assert [len(each) for each in scored.ranked] == [3] * 20
        assert scored.ranked[-1] == sampled.top_logprobs

    def test_misuse_is_refused(self):
        pair = twins("qwen2")
        with self.assertRaisesRegex(InvalidInput, "logit_bias"):
            pair.runner.sampler(SamplingParams(1, logit_bias={259: 1.0}), [])
        sampler = pair.runner.sampler(SamplingParams(1), [])
        segment = Segment([1], 0, pair.tables(1), 1, sampler=sampler, masked=True)
        stale, _ = pair.runner.forward([segment]), pair.runner.forward([segment])
        with self.assertRaisesRegex(TenutoError, "before the next"):
            stale.sample({0: mask_of([1], 259)})
