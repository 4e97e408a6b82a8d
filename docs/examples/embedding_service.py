"""A sentence embedding service: FastAPI and uvicorn in front of MiniLM.

    pip install fastapi uvicorn 'tokenizers<1' prometheus-client
    python embedding_service.py model.onnx tokenizer.json --port 8000
    curl localhost:8000/embed -H 'content-type: application/json' -d '{"text": "Hello"}'

The files are `onnx/model.onnx` and `tokenizer.json` of Xenova/all-MiniLM-L6-v2 on Hugging Face.
It returns 429 when its queue is full, cancels the job of a disconnected client, and completes the
accepted requests on SIGTERM. `POST /reload` reloads the model file without failing a request;
put it and `/metrics` behind your own access control before you listen on more than loopback.
`/health/live` and `/health/ready` are the liveness and readiness probes.
"""

import argparse
import contextlib
from typing import Annotated

import anyio
import numpy as np
import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from tokenizers import Tokenizer

import engine
from engine.prometheus import SessionCollector

PADDING = engine.Batching(pad={"input_ids": 0, "attention_mask": 0, "token_type_ids": 0})
MAX_TOKENS = 256
MAX_CHARACTERS = 10_000
STATUS_CODES = {
    engine.QueueFullError: 429,
    engine.DeadlineExceededError: 504,
    engine.SessionClosedError: 503,
}
CLIENT_CLOSED_REQUEST = 499


def create_app(model: str, tokenizer_file: str, max_queued_jobs: int, timeout: float) -> FastAPI:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()  # the engine pads, and only among texts of similar length
    tokenizer.enable_truncation(MAX_TOKENS)
    registry = CollectorRegistry()

    @contextlib.asynccontextmanager
    async def manage_session(app: FastAPI):
        # Opened here, so that each process of a pre-fork server has its own.
        async with engine.Session(max_queued_jobs=max_queued_jobs) as session:
            await session.add_graph_async("embed", model, batching=PADDING)
            registry.register(SessionCollector(session))
            yield {"session": session}

    app = FastAPI(lifespan=manage_session)

    @app.post("/embed")
    async def embed_text(
        request: Request, text: Annotated[str, Body(embed=True, max_length=MAX_CHARACTERS)]
    ) -> Response:
        token_ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        job = request.state.session.run_graph_async("embed", inputs, timeout=timeout)
        await wait_for_job_or_disconnect(job, request)
        if job.cancelled():
            return Response(status_code=CLIENT_CLOSED_REQUEST)
        mean = job.result()["last_hidden_state"][0].mean(axis=0)
        return JSONResponse({"embedding": (mean / np.linalg.norm(mean)).tolist()})

    @app.post("/reload", status_code=204)
    async def reload_model(request: Request) -> None:
        await request.state.session.add_graph_async("embed", model, batching=PADDING, replace=True)

    @app.get("/health/live")
    async def get_liveness(request: Request) -> Response:
        health = request.state.session.get_health()
        return JSONResponse({"reasons": health.reasons}, 200 if health.live else 503)

    @app.get("/health/ready")
    async def get_readiness(request: Request) -> Response:
        health = request.state.session.get_health()
        return JSONResponse({"reasons": health.reasons}, 200 if health.ready else 503)

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(engine.EngineError)
    async def handle_engine_error(request: Request, error: engine.EngineError) -> Response:
        status_code = STATUS_CODES.get(type(error), 500)
        headers = {"Retry-After": "1"} if status_code == 429 else None
        return JSONResponse({"error": type(error).__name__}, status_code, headers)

    return app


async def wait_for_job_or_disconnect(job: engine.Job, request: Request) -> None:
    """An ASGI server does not cancel a handler on disconnect, so cancel `job` here."""

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(cancel_on_disconnect)
        with contextlib.suppress(engine.EngineError):  # the caller gets it from job.result()
            await job
        group.cancel_scope.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve MiniLM sentence embeddings.")
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-queued", type=int, default=512, help="requests; more get 429")
    parser.add_argument("--timeout", type=float, default=10, help="seconds; later ones get 504")
    args = parser.parse_args()
    app = create_app(args.model, args.tokenizer, args.max_queued, args.timeout)
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
