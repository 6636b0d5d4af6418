"""Polls the engine's HTTP routes. Any of them may be missing."""

import aiohttp
from msgspec.structs import replace

from .engine_report import Metrics, ModelCard, RankReport, read_cards, read_metrics, read_server_info
from .settings import SidecarSettings

TIMEOUT_S = 3.0
MAX_REPLY_BYTES = 32 << 20


class EngineWatch:
    """What the engine's HTTP routes last said. Each attribute keeps its last good value while the engine is down."""

    def __init__(self, settings: SidecarSettings, session: aiohttp.ClientSession) -> None:
        self.up = False
        self.problems = [f"the engine at {settings.engine_url} has not answered yet"]
        self.metrics = Metrics()
        self.metrics_fresh = False
        self.cards: list[ModelCard] | None = None
        self._settings = settings
        self._session = session
        self._server_info: list[RankReport] = []
        self._info_due = True  # it is read once each time that the engine comes up

    @property
    def ranks(self) -> list[RankReport]:
        """An engine's gauges may appear only as each rank gets work, and read 0 until then."""
        reported = self.metrics.ranks
        described = self._server_info
        if len(reported) < len(described):
            return described
        return [_with_info(rank, described[0]) for rank in reported] if described else reported

    async def poll(self) -> None:
        url = self._settings.engine_url
        self.metrics_fresh = False
        try:
            problems = await self._read_models()
            problems += await self._read_metrics()
            if self._info_due:
                await self._read_server_info()
        except (aiohttp.ClientError, OSError) as error:
            reason = str(error) or f"no answer in {TIMEOUT_S:g} s"
            self.up = False
            self._info_due = True
            self.problems = [f"waiting for the engine at {url} ({reason}); if it is running, check --engine-url"]
        else:
            self.up = True
            self.problems = problems

    async def _read_models(self) -> list[str]:
        status, body = await self._get("/v1/models")
        if status >= 500:
            raise ConnectionError(f"/v1/models answers {status}")
        cards = read_cards(body) if status == 200 else None
        if cards is not None:
            self.cards = cards
            return []
        remedy = "give its key as --engine-api-key" if status in (401, 403) else "check --engine-url"
        return [f"the engine lists no models at /v1/models (status {status}): {remedy}"]

    async def _read_metrics(self) -> list[str]:
        status, body = await self._get("/metrics")
        if status == 307:  # where the metrics are mounted as an application of their own
            status, body = await self._get("/metrics/")
        metrics = Metrics()
        if status == 200:
            metrics = read_metrics(body.decode(errors="replace"))
            self.metrics = metrics
            self.metrics_fresh = True
        engine = self._settings.engine
        assert engine.flags is not None
        if metrics.engine is None:
            return [f"the engine's /metrics gives no queue length or hit counts: start it with {engine.flags.metrics}"]
        if metrics.engine is not engine:
            return [f"the engine's metrics are not those of {engine.name}: give --engine {metrics.engine.name}"]
        return [] if metrics.caching else [f"the engine caches no prefixes: start it with {engine.flags.caching}"]

    async def _read_server_info(self) -> None:
        rules = self._settings.engine.cache
        if rules is None or rules.info_route is None:
            return
        status, body = await self._get(rules.info_route.path)
        self._server_info = read_server_info(rules.info_route, body) if status == 200 else []
        self._info_due = status >= 500

    async def _get(self, path: str) -> tuple[int, bytes]:
        key = self._settings.engine_api_key.value
        async with self._session.get(
            self._settings.engine_url + path,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            allow_redirects=False,
        ) as reply:
            body = bytearray()
            async for part in reply.content.iter_any():
                body += part
                if len(body) > MAX_REPLY_BYTES:
                    raise ConnectionError(f"{path} sends over {MAX_REPLY_BYTES} bytes")
            return reply.status, bytes(body)


def _with_info(rank: RankReport, info: RankReport) -> RankReport:
    page_tokens = info.page_tokens or rank.page_tokens
    return replace(rank, page_tokens=page_tokens, hybrid=rank.hybrid or info.hybrid, speculative=info.speculative)
