"""The routes. A handler is cancelled when its client leaves, and that aborts its sequences."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeVar

from aiohttp import web

from qwlab.engine.request.parser import Request
from qwlab.engine.runtime import Runtime
from qwlab.server.access import Access
from qwlab.server.answers import Answer, ChatAnswer, TextAnswer, to_json
from qwlab.server.choices import Pieces, StepFailed, read_choices, run_choices
from qwlab.server.errors import ApiError, as_api_error, shutting_down
from qwlab.server.mcp.chat import offer_tools, run_rounds
from qwlab.server.mcp.tools import McpTools
from qwlab.server.metrics import CONTENT_TYPE, Metrics
from qwlab.server.protocol import MAX_BODY_BYTES, Query, read_query

LONG_BODY_BYTES = 65_536  # longer bodies are read by threads of their own, so that short ones never wait behind them
BODY_TIMEOUT_S = 120.0
CLIENT_LEFT = 499
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Result = TypeVar("Result")


class Api:
    """Make it on the event loop that serves it."""

    def __init__(self, runtime: Runtime, name: str, access: Access, mcp: McpTools | None, max_queue: int) -> None:
        self._runtime, self._name, self._access, self._mcp, self._max_queue = runtime, name, access, mcp, max_queue
        self._metrics, self._created, self._draining = Metrics(runtime), int(time.time()), False
        self._step_failed = False  # in the latest request that ran
        self._short_readers, self._long_readers = (ThreadPoolExecutor(2, "qwlab-reader") for _ in range(2))
        self._places: dict[asyncio.Task[Any], int] = {}  # in the queue, for each request that is being answered
        self._cut_short = False
        self.app = web.Application(middlewares=[self._guarded], client_max_size=MAX_BODY_BYTES)
        self.app.on_response_prepare.append(self._add_headers)
        self.app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._models),
                web.post("/v1/completions", self._complete),
                web.post("/v1/chat/completions", self._complete),
            ]
        )

    async def drain(self, deadline: Callable[[], float]) -> None:
        """Refuse new requests, and let the others finish until the deadline, which may move."""
        self._draining = True
        while self._places and time.monotonic() < deadline():
            await asyncio.sleep(0.02)
        self._cut_short = True
        for task in self._places:
            task.cancel()
        if self._places:
            await asyncio.wait(list(self._places), timeout=1)

    def close(self) -> None:
        for readers in (self._short_readers, self._long_readers):
            readers.shutdown(cancel_futures=True)

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        status = CLIENT_LEFT
        try:
            self._access.check_source(request.headers)
            if request.method == "OPTIONS" and "Origin" in request.headers:
                asked = request.headers.get("Access-Control-Request-Headers", "")
                response = web.Response(status=204, headers={"Access-Control-Allow-Headers": asked})
            else:
                if request.path != "/health":
                    self._access.check_key(request.headers)
                response = await handler(request)
            status = response.status
        except ConnectionError:
            response = web.Response(status=CLIENT_LEFT)
        except Exception as error:
            if isinstance(error, web.HTTPException):
                astray = error.status == 404 and not request.path.startswith("/v1/")
                hint = " The base URL ends in /v1." if astray else ""
                error = ApiError(f"{error.reason}: {request.method} {request.path!r:.100}.{hint}", error.status)
            refusal = as_api_error(error)
            response, status = _json(refusal.body(), refusal.status), refusal.status
        finally:
            self._metrics.requests.labels(status).inc()
        return response

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        if (origin := request.headers.get("Origin")) in self._access.origins:
            response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
        if response.status in (429, 503):
            response.headers["Retry-After"] = "1"

    async def _health(self, _: web.Request) -> web.Response:
        if self._draining:
            raise shutting_down()
        if problem := self._runtime.worker.problem():
            raise ApiError(problem.message.partition("\n")[0], 503)
        if self._step_failed:
            raise ApiError("The latest step of the engine failed. The server's log has the cause.", 503)
        return _json({"status": "ok"})

    async def _show_metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE})

    async def _models(self, request: web.Request) -> web.Response:
        model = {"object": "model", "created": self._created, "owned_by": "qwlab"}
        model["max_model_len"] = self._runtime.plan.max_sequence_length
        if name := request.match_info.get("name"):
            return _json({"id": self._adapter_named(name) or self._name, **model})
        names = [self._name, *self._runtime.adapters.loaded]
        return _json({"object": "list", "data": [{"id": name, **model} for name in names]})

    def _adapter_named(self, name: str) -> str | None:
        """None for the model itself."""
        if name in ("", self._name):
            return None
        if name in self._runtime.adapters.loaded:
            return name
        if name == PurePath(self._name).name:
            return None
        message = f"The model {name!r:.100} is not loaded. Ask for {self._name!r}, or leave the name empty."
        raise ApiError(message, 404, param="model", code="model_not_found")

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task
        if self._draining:
            raise shutting_down()
        try:
            self._take_places(task, 1)
            data = await _body(request)
            long = len(data) > LONG_BODY_BYTES
            query = await self._aside(long, lambda: read_query(data, chat=request.path != "/v1/completions"))
            if adapter := self._adapter_named(query.model):
                query = replace(query, options=query.options | {"adapter": adapter})
            self._take_places(task, query.choices)
            answer, pieces = await self._begin(query, long)
            async with aclosing(pieces):
                if query.stream:
                    return await self._stream(request, answer, pieces)
                everything = [each async for batch in pieces for each in batch]
            body = await self._aside(long or "logprobs" in query.options, lambda: answer.whole(everything))
            return web.Response(body=body, content_type="application/json")
        except asyncio.CancelledError:
            if self._cut_short:
                raise shutting_down() from None
            raise
        finally:
            self._places.pop(task, None)

    def _take_places(self, task: asyncio.Task[Any], count: int) -> None:
        most = self._max_queue
        if count > most:
            raise ApiError(f"The request has {count:,} choices, and the server takes {most:,} at a time. Split it.")
        if sum(self._places.values()) - self._places.get(task, 0) + count > most:
            raise ApiError(f"The queue of {most:,} sequences is full. Try again shortly.", 429, code="queue_full")
        self._places[task] = count

    async def _begin(self, query: Query, long: bool) -> tuple[Answer, Pieces]:
        """Whatever is wrong with the query raises here, while the status can still say so."""
        ours: set[str] = set()
        if self._mcp and query.chat:
            query, ours = offer_tools(query, self._mcp)
        choices = await self._aside(long, lambda: read_choices(self._runtime, query))
        kind = ChatAnswer if query.chat else TextAnswer
        name = query.options.get("adapter", self._name)
        answer = kind(query, name, self._runtime.tokenizer, [choice.tokens for choice in choices])
        if not (self._mcp and ours):
            return answer, self._run(choices, query.n)

        async def ask(messages: list[Any], options: dict[str, Any]) -> Pieces:
            again = replace(query, prompts=[messages], options=options)
            return self._run(await self._aside(True, lambda: read_choices(self._runtime, again)))

        return answer, run_rounds(query, self._run(choices), ask, self._mcp, ours)

    async def _run(self, choices: list[Request], n: int = 1) -> Pieces:
        try:
            async with aclosing(run_choices(self._runtime, choices, n, self._metrics)) as pieces:
                async for batch in pieces:
                    self._step_failed = False
                    yield batch
        except StepFailed:
            self._step_failed = True
            raise

    async def _stream(self, request: web.Request, answer: Answer, pieces: Pieces) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        await response.prepare(request)
        try:
            async for batch in pieces:
                if answer.query.echo and any(piece.prompt_logprobs for _, piece in batch):
                    await response.write(await self._aside(True, answer.events, batch))
                else:
                    await response.write(answer.events(batch))
            ending = answer.last_events()
        except (Exception, asyncio.CancelledError) as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            if isinstance(error, ConnectionError) or (cancelled and not self._cut_short):
                raise
            refusal = shutting_down() if cancelled else as_api_error(error)
            ending = f"data: {to_json(refusal.body())}\n\ndata: [DONE]\n\n".encode()
        await response.write_eof(ending)
        return response

    def _aside(self, long: bool, work: Callable[..., Result], *args: Any) -> Awaitable[Result]:
        readers = self._long_readers if long else self._short_readers
        return asyncio.get_running_loop().run_in_executor(readers, work, *args)


async def _body(request: web.Request) -> bytes:
    if request.content_type != "application/json":
        raise ApiError("Send the body with 'Content-Type: application/json'.", 415)
    too_large = ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413, code="request_too_large")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise ApiError("The body is cut short, or is not encoded as its headers say.") from None
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_TIMEOUT_S:.0f} seconds.", 408) from None


def _json(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content).encode(), status=status, content_type="application/json")
