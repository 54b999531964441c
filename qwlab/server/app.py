"""The routes. A handler is cancelled when its client leaves, and that aborts its sequences."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import PurePath
from typing import Any

from aiohttp import web

from qwlab.engine.request.parser import Request
from qwlab.engine.runtime import Runtime
from qwlab.server.access import Access
from qwlab.server.answers import Answer, Batch, to_json
from qwlab.server.apis.completions import ChatAnswer, ChatCompletionBody, TextAnswer, TextCompletionBody
from qwlab.server.apis.messages import MessagesAnswer, MessagesBody, error_body
from qwlab.server.apis.responses import ResponsesAnswer, ResponsesBody
from qwlab.server.choices import Pieces, StepFailed, count_tokens, has_grammar, has_images, read_choices, run_choices
from qwlab.server.errors import ApiError, as_api_error, shutting_down
from qwlab.server.mcp.chat import offer_tools, run_rounds
from qwlab.server.mcp.tools import McpTools
from qwlab.server.metrics import CONTENT_TYPE, Metrics
from qwlab.server.protocol import MAX_BODY_BYTES, Body, Query
from qwlab.server.shares import Places, Readers

BODY_TIMEOUT_S = 120.0
PING_S = 10.0
WRITE_BYTES = 2**16  # at a time, so that a slow client is told from one that has stopped
SMALL_BATCH = 256  # tokens; a larger one is turned into JSON off the event loop
CLIENT_LEFT = 499
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_APIS: dict[str, tuple[type[Body], type[Answer]]] = {
    "/v1/completions": (TextCompletionBody, TextAnswer),
    "/v1/chat/completions": (ChatCompletionBody, ChatAnswer),
    "/v1/responses": (ResponsesBody, ResponsesAnswer),
    "/v1/messages": (MessagesBody, MessagesAnswer),
}


class Api:
    """Make it on the event loop that serves it."""

    def __init__(self, runtime: Runtime, name: str, access: Access, mcp: McpTools | None, max_queue: int) -> None:
        self._runtime, self._name, self._access, self._mcp = runtime, name, access, mcp
        self._metrics, self._created, self._draining = Metrics(runtime), int(time.time()), False
        self._step_failed = False  # in the latest request that ran
        self._readers, self._places = Readers(), Places(max_queue)
        self._cut_short = False
        self.app = web.Application(middlewares=[self._guarded], client_max_size=MAX_BODY_BYTES)
        self.app.on_response_prepare.append(self._add_headers)
        self.app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._models),
                web.post("/v1/messages/count_tokens", self._count_tokens),
                *(web.post(path, self._complete) for path in _APIS),
            ]
        )

    async def drain(self, deadline: Callable[[], float]) -> None:
        """Refuse new requests, and let the others finish until the deadline, which may move."""
        self._draining = True
        held = self._places.held
        while held and time.monotonic() < deadline():
            await asyncio.sleep(0.02)
        self._cut_short = True
        for task in held:
            task.cancel()
        if held:
            await asyncio.wait(list(held), timeout=1)

    def close(self) -> None:
        self._places.close()
        self._readers.close()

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
                hint = _hint(request.path) if error.status == 404 else ""
                error = ApiError(f"{error.reason}: {request.method} {request.path!r:.100}.{hint}", error.status)
            refusal = as_api_error(error)
            status = refusal.status
            response = _json(error_body(refusal) if _is_anthropic(request) else refusal.body(), status)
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
        if _is_anthropic(request):
            model |= {"type": "model", "created_at": datetime.fromtimestamp(self._created, UTC).isoformat()}
            model |= {"display_name": self._name, "lifecycle": "active", "max_input_tokens": model["max_model_len"]}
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

    @asynccontextmanager
    async def _query(self, request: web.Request, kind: type[Body]) -> AsyncIterator[tuple[Query, set[str], int]]:
        """Holds the request's places. Gives its query, the names of the MCP tools in it, and its body's size."""
        if self._draining:
            raise shutting_down()
        try:
            self._places.take(1)
            data = await self._places.wait_for_client(request, _body(request))
            query = await self._readers.run(len(data), partial(kind.parse, data))
            if adapter := self._adapter_named(query.body.model):
                query = replace(query, options=query.options | {"adapter": adapter})
            self._places.take(query.choices)
            ours: set[str] = set()
            if self._mcp and query.chat:
                query, ours = await self._readers.run(len(data), partial(offer_tools, query, self._mcp))
            yield query, ours, len(data)
        except asyncio.CancelledError:
            if self._cut_short:
                raise shutting_down() from None
            raise
        finally:
            self._places.release()

    async def _count_tokens(self, request: web.Request) -> web.Response:
        async with self._query(request, MessagesBody) as (query, _, size):
            count = partial(count_tokens, self._runtime, query)
            return _json({"input_tokens": await self._readers.run(size, count, images=has_images(query))})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body_kind, answer_kind = _APIS[request.path]
        async with self._query(request, body_kind) as (query, ours, size):
            # Whatever is wrong with the query raises here, while the status can still say so.
            choices = await self._read(query, size)
            name = query.options.get("adapter", self._name)
            answer = answer_kind(query, name, self._runtime.tokenizer, [choice.tokens for choice in choices])

            async def ask(messages: list[Any], options: dict[str, Any]) -> Pieces:
                again = replace(query, prompts=[messages], options=options)
                return self._run(await self._read(again, max(size, 2**20)))

            pieces = self._run(choices, query.n)
            if self._mcp and ours:
                pieces = run_rounds(query, pieces, ask, self._mcp, ours)
            async with aclosing(pieces):
                if query.body.stream:
                    return await self._stream(request, answer, pieces)
                everything = [each async for batch in pieces for each in batch]
            return web.Response(body=await self._as_json(answer, everything), content_type="application/json")

    def _read(self, query: Query, size: int) -> Awaitable[list[Request]]:
        read = partial(read_choices, self._runtime, query)
        return self._readers.run(size, read, compiles=has_grammar(query), images=has_images(query))

    async def _run(self, choices: list[Request], n: int = 1) -> Pieces:
        try:
            async with aclosing(run_choices(self._runtime, choices, n, self._metrics)) as pieces:
                async for batch in pieces:
                    self._step_failed = self._step_failed and not batch
                    yield batch
        except StepFailed:
            self._step_failed = True
            raise

    async def _stream(self, request: web.Request, answer: Answer, pieces: Pieces) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        await response.prepare(request)

        async def write(data: bytes) -> None:
            for start in range(0, len(data), WRITE_BYTES):
                await self._places.wait_for_client(request, response.write(data[start : start + WRITE_BYTES]))

        try:
            await write(answer.first_events())
            written_at = time.monotonic()
            async for batch in pieces:
                if (data := await self._as_json(answer, batch)) or time.monotonic() - written_at >= PING_S:
                    await write(data or answer.ping())
                    written_at = time.monotonic()
            ending = answer.last_events()
        except (Exception, asyncio.CancelledError) as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            if isinstance(error, ConnectionError) or (cancelled and not self._cut_short):
                raise
            ending = answer.error_events(shutting_down() if cancelled else as_api_error(error))
        await write(ending)
        await self._places.wait_for_client(request, response.write_eof())
        return response

    async def _as_json(self, answer: Answer, batch: Batch) -> bytes:
        write, size = answer.events if answer.query.body.stream else answer.whole, answer.size(batch)
        return write(batch) if size <= SMALL_BATCH else await self._readers.run(size, partial(write, batch))


def _is_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def _hint(path: str) -> str:
    """For a path that is no route."""
    if path.startswith("/v1/v1/"):
        return " This client adds /v1 itself, so leave it out of the base URL."
    if path.startswith("/v1/"):
        return f" The routes for replies are {', '.join(_APIS)}."
    if path.startswith("/v1") and path != "/v1":
        return " Add a slash to the end of the base URL: /v1/."
    return " The base URL ends in /v1."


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
