"""What a server says of itself. A replica asks the others, and speaks for all of them."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from starlette.responses import Response

from tenuto.engine.stats import SessionInfo
from tenuto.serve.http.access import Access
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json, Refusal
from tenuto.serve.http.tenants import OPERATOR
from tenuto.serve.monitoring.health import Health
from tenuto.serve.monitoring.metrics import by_replica, render
from tenuto.serve.service import Service

AskReplicas = Callable[..., Awaitable[list[tuple[str, Any]]]]
"""Calls the named method of every replica's `Status`. Gives each one's name and answer."""


class Status:
    def __init__(self, service: Service, health: Health) -> None:
        self._service, self.health = service, health
        self.ask_replicas: AskReplicas | None = None

    async def totals(self, tenant: str | None = None) -> dict[str, int]:
        """The whole server's, or one tenant's tokens."""
        if self.ask_replicas is None:
            return await self.own_totals(tenant)
        answers = _require_some(await self.ask_replicas("own_totals", tenant))
        totals = Counter(replicas=len(answers))
        for own in answers.values():
            totals.update(own)
        if tenant is None:  # Every replica counts the one store's.
            sizes = (own["stored_prefix_bytes"] for own in answers.values())
            totals["stored_prefix_bytes"] = max(sizes)
        return dict(totals)

    async def metrics(self) -> list[Metric]:
        if self.ask_replicas is None:
            return await self.own_metrics()
        return by_replica(_require_some(await self.ask_replicas("own_metrics")))

    async def sessions(self, tenant: str, after: str, limit: int) -> list[SessionInfo]:
        page = await self._service.engine.sessions(tenant=tenant, after=after, limit=limit)
        if self.ask_replicas is None:
            return page
        answers = await self.ask_replicas("own_resident", tenant, page)
        resident = {id for _, ids in answers for id in ids}
        return [replace(each, resident=each.resident or each.id in resident) for each in page]

    async def own_totals(self, tenant: str | None) -> dict[str, int]:
        metrics = self._service.metrics
        if tenant is not None:
            return asdict(metrics.tokens[tenant])
        return vars(await self._service.engine.stats()) | asdict(metrics.all_tokens())

    async def own_metrics(self) -> list[Metric]:
        return self._service.metrics.read(await self._service.engine.stats())

    async def own_resident(self, tenant: str, sessions: list[SessionInfo]) -> list[str]:
        engine = self._service.engine
        return [each.id for each in sessions if engine.holds(tenant, each)]


def _require_some(answers: list[tuple[str, Any]]) -> dict[str, Any]:
    if not answers:
        raise Refusal(503, "no_replica", "the replicas did not all answer in time; try again")
    return dict(answers)


def routes(service: Service, status: Status, access: Access) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.api_route("/health", methods=["GET", "HEAD"], include_in_schema=False)
    @router.head("/healthz", include_in_schema=False)
    @router.get("/healthz")
    async def healthz() -> Response:
        """503 once the engine has closed, lost a thread, or stopped making progress."""
        if not await status.health.is_good():
            raise Refusal(503, "stalled", "the engine has stopped making progress")
        return Json({"status": "ok"})

    @router.get("/v1/stats")
    async def stats(request: Request) -> Response:
        """Totals for the whole server. A tenant among others gets only its own tokens."""
        tenant = context_of(request).tenant
        totals = await status.totals(None if access.sees_all(tenant) else tenant)
        return Json({"model": service.name, "chat": service.is_chat, **totals})

    @router.get("/metrics", response_class=Response)
    async def prometheus(request: Request) -> Response:
        if not access.sees_all(context_of(request).tenant):
            message = f"metrics cover all tenants; use a key listed as `{OPERATOR}: KEY`"
            raise Refusal(403, "not_operator", message)
        return Response(render(await status.metrics()), media_type=CONTENT_TYPE_LATEST)

    return router
