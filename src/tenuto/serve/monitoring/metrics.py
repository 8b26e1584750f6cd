"""Prometheus metrics. Each app has its own registry, so several can share a process."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tenuto.engine.stats import Stats

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
_TOTALS = {
    "turns": "Turns committed",
    "rollbacks": "Turns that failed or were cancelled",
    "steps": "Batches run",
    "preemptions": "Times that a turn gave its memory to another",
    "failed_batches": "Batches that raised, and whose items then ran one by one",
    "spills": "Sessions moved out of memory",
    "wakes": "Sessions loaded back",
}


@dataclass
class Tokens:
    """Plain integers, since one of them grows with every token."""

    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "tenuto_requests", "Requests answered", ("route", "status"), registry=registry
        )
        self.first_token = Histogram(
            "tenuto_time_to_first_token_seconds",
            "From a request's arrival to its first text",
            buckets=_SECONDS,
            registry=registry,
        )
        self.token_rate = Histogram(
            "tenuto_reply_tokens_per_second",
            "The rate of each reply after its first text",
            buckets=_RATES,
            registry=registry,
        )
        self.tokens: defaultdict[str, Tokens] = defaultdict(Tokens)
        """By tenant."""

    def all_tokens(self) -> Tokens:
        return Tokens(*map(sum, zip(*map(astuple, self.tokens.values()), strict=True)))

    def read(self, stats: Stats) -> list[Metric]:
        return [*self._registry.collect(), *self._read(stats)]

    def _read(self, stats: Stats) -> Iterator[Metric]:
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"tenuto_{name}", meaning, getattr(stats, name))
        tokens = self.all_tokens()
        for name, meaning, total in (
            ("generated_tokens", "Tokens generated", tokens.generated_tokens),
            ("prompt_tokens", "Prompt tokens of finished turns", tokens.prompt_tokens),
            ("prefix_hit_tokens", "Prompt tokens that were not computed", tokens.cached_tokens),
        ):
            yield CounterMetricFamily(f"tenuto_{name}", meaning, total)
        for name, meaning, value in (
            ("running_turns", "Turns in progress", stats.running),
            ("queued_turns", "Turns waiting for memory", stats.queued),
            ("resident_sessions", "Sessions with state in memory", stats.resident_sessions),
            ("budget_bytes", "The memory budget", stats.budget_bytes),
        ):
            yield GaugeMetricFamily(f"tenuto_{name}", meaning, value)
        tiers = GaugeMetricFamily("tenuto_state_bytes", "State by where it is", labels=["tier"])
        tiers.add_metric(["resident"], stats.resident_bytes)
        tiers.add_metric(["cached"], stats.cached_bytes)
        tiers.add_metric(["stored_prefix"], stats.stored_prefix_bytes)
        yield tiers


def by_replica(metrics: Mapping[str, list[Metric]]) -> list[Metric]:
    """Labelled and not summed, since a sum of counters would fall when a replica ends."""
    merged: dict[str, Metric] = {}
    for replica, families in metrics.items():
        for each in families:
            family = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for sample in each.samples:
                family.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
    return list(merged.values())


def render(metrics: list[Metric]) -> bytes:
    return generate_latest(_Snapshot(metrics))


class _Snapshot:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics
