"""The FastAPI example, under real uvicorn on loopback."""

import asyncio
import contextlib
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import zoo
from tests.support import ROOT, TIMEOUT_SECONDS, make_reference_runner, wait_until

MAX_QUEUED = 24
LONG = {"text": "word " * 250}


@contextlib.contextmanager
def start_service(directory):
    model, log = directory / "model.onnx", directory / "log"
    model.symlink_to(zoo.minilm())
    command = [sys.executable, ROOT / "docs/examples/embedding_service.py", model]
    command += [zoo.minilm_tokenizer(), "--port=0", f"--max-queued={MAX_QUEUED}", "--timeout=60"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            wait_until(lambda: "running on" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
            yield SimpleNamespace(url=url, process=process, model=model, log=log)
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_service(tmp_path_factory.mktemp("service")) as server:
        yield server


def run_client(server, send_requests):
    async def main():
        async with httpx.AsyncClient(
            base_url=server.url, timeout=TIMEOUT_SECONDS, trust_env=False
        ) as client:
            return await send_requests(client)

    return asyncio.run(main())


async def read_metric(client, name, **labels):
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"onnx_engine_{name}" and labels.items() <= sample.labels.items()
    )


async def wait_for_metric(client, name, condition, **labels):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition(await read_metric(client, name, **labels)):
        assert time.monotonic() < deadline


def test_probes_report_a_live_and_ready_service(server):
    async def send_requests(client):
        for probe in "live", "ready":
            response = await client.get(f"/health/{probe}")
            assert (response.status_code, response.json()) == (200, {"reasons": []})

    run_client(server, send_requests)


def post_long_texts(client, count):
    return [asyncio.create_task(client.post("/embed", json=LONG)) for _ in range(count)]


def test_embeddings_are_those_of_plain_onnxruntime(server):
    texts, run_reference = zoo.sentences()[:MAX_QUEUED], make_reference_runner(zoo.minilm())

    async def send_requests(client):
        for body in {}, {"text": 1}, {"text": "x" * 10_001}:
            assert (await client.post("/embed", json=body)).status_code == 422
        return await asyncio.gather(*(client.post("/embed", json={"text": t}) for t in texts))

    for text, response in zip(texts, run_client(server, send_requests), strict=True):
        mean = run_reference(zoo.minilm_inputs(text))["last_hidden_state"][0].mean(axis=0)
        expected = mean / np.linalg.norm(mean)
        np.testing.assert_allclose(response.json()["embedding"], expected, atol=1e-4)


def test_overload_gets_429_and_shows_in_the_metrics(server):
    async def send_requests(client):
        responses = await asyncio.gather(*post_long_texts(client, 4 * MAX_QUEUED))
        statuses = [response.status_code for response in responses]
        assert set(statuses) == {200, 429}
        assert await read_metric(client, "jobs_total", outcome="rejected") == statuses.count(429)
        assert (await client.post("/embed", json=LONG)).status_code == 200

    run_client(server, send_requests)


def test_a_client_that_disconnects_cancels_its_job(server):
    async def send_requests(client):
        requests = post_long_texts(client, MAX_QUEUED)
        await wait_for_metric(client, "queued_jobs", lambda queued: queued > 4)
        for request in requests:
            request.cancel()
        await wait_for_metric(client, "jobs_total", bool, outcome="cancelled")
        await wait_for_metric(client, "pending_jobs", lambda pending: not pending)

    run_client(server, send_requests)


def test_no_request_fails_during_a_good_reload_or_a_bad_one(server):
    async def send_requests(client):
        async def reload_twice():
            statuses = [(await client.post("/reload")).status_code]
            server.model.unlink()
            server.model.write_bytes(b"not a model")
            return [*statuses, (await client.post("/reload")).status_code]

        async def request_until_reloaded():
            vectors = []
            while not reloading.done() or len(vectors) < 2:
                response = await client.post("/embed", json={"text": "Hello"})
                vectors.append(response.raise_for_status().json()["embedding"])
            return vectors

        reloading = asyncio.create_task(reload_twice())
        vectors = np.concatenate(
            await asyncio.gather(*(request_until_reloaded() for _ in range(4)))
        )
        assert await reloading == [204, 500]
        assert np.ptp(vectors, axis=0).max() < 1e-4
        assert (await client.post("/embed", json=LONG)).status_code == 200

    run_client(server, send_requests)


def test_sigterm_finishes_the_accepted_requests(tmp_path):
    async def count_accepted_jobs(client):
        text = (await client.get("/metrics")).text
        pattern = r"^onnx_engine_(?:queued_jobs|running_jobs|jobs_total)\S* (\S+)$"
        return sum(map(float, re.findall(pattern, text, re.MULTILINE)))

    async def send_requests(client):
        requests = post_long_texts(client, MAX_QUEUED)
        while await count_accepted_jobs(client) < MAX_QUEUED:
            assert server.process.poll() is None
        server.process.send_signal(signal.SIGTERM)
        assert not all(request.done() for request in requests)
        return [response.status_code for response in await asyncio.gather(*requests)]

    with start_service(tmp_path) as server:
        assert run_client(server, send_requests) == [200] * MAX_QUEUED
        assert server.process.wait(TIMEOUT_SECONDS) in (0, -signal.SIGTERM)
        assert "Application shutdown complete" in server.log.read_text()
