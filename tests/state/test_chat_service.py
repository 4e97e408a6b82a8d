"""The chat example, under real uvicorn on loopback."""

import asyncio
import runpy
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from tokenizers import Tokenizer

from tests.batching.conftest import GreedyPolicy
from tests.batching.support import count_batched_runs
from tests.benchmarks.decoding_runners import Decoder, Request
from tests.support import ROOT, TIMEOUT_SECONDS, wait_until
from tests.zoo.decoders import download_smollm2_tokenizer, export_smollm2

MAX_TOKENS = 6
LONG_REPLY = {"text": "Write a very long story.", "max_tokens": 1500}


@pytest.fixture(scope="module")
def service():
    example = runpy.run_path(str(ROOT / "docs/examples/chat_service.py"))
    app = example["create_app"](str(export_smollm2()), str(download_smollm2_tokenizer()))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr("engine.execution.executor.BatchPolicy", GreedyPolicy)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat/"
            options = {"base_url": url, "timeout": TIMEOUT_SECONDS, "trust_env": False}
            yield SimpleNamespace(session=app.state.session, client_options=options)
        finally:
            server.should_exit = True
            thread.join()


def generate_expected_replies(decoder, texts):
    tokenizer = Tokenizer.from_file(str(download_smollm2_tokenizer()))
    end_token, request, replies = tokenizer.token_to_id("<|im_end|>"), Request([], 0), []
    for text in texts:
        turn = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        request.tokens.extend(tokenizer.encode(turn).ids)
        start = len(request.tokens)
        for _ in range(MAX_TOKENS):
            request = decoder.run_step(request)
            if request.tokens[-1] == end_token:
                request.tokens.pop()
                break
        replies.append(tokenizer.decode(request.tokens[start:]))
        request.tokens.extend(tokenizer.encode("<|im_end|>\n").ids)
    return replies


def test_concurrent_users_get_the_tokens_of_a_plain_loop(service):
    conversations = {
        "alice": ["My name is Alice.", "What is my name?"],
        "bob": ["Say only yes.", "Why?"],
        "carol": ["Name three rivers in Europe, with their lengths."],
        "dave": ["Bonjour, ça va ?"],
    }

    async def send_messages(name, texts):
        async with httpx.AsyncClient(**service.client_options) as client:
            bodies = [{"text": text, "max_tokens": MAX_TOKENS} for text in texts]
            return [(await client.post(name, json=body)).text for body in bodies]

    async def run_users():
        return await asyncio.gather(*(send_messages(*item) for item in conversations.items()))

    decoder = Decoder(export_smollm2())
    expected = [generate_expected_replies(decoder, texts) for texts in conversations.values()]
    assert asyncio.run(run_users()) == expected
    assert all(replies[0] for replies in expected)
    assert count_batched_runs(service.session, "chat")


def test_disconnect_cancels_the_reply_and_frees_its_stream(service):
    def count_streams():
        return service.session.stats()["streams"]

    stream_count, greeting = count_streams(), {"text": "Hi", "max_tokens": 2}
    with httpx.Client(**service.client_options) as client:
        with client.stream("POST", "erin", json=LONG_REPLY) as response:
            chunks = response.iter_text()
            assert next(chunks)
            assert count_streams() == stream_count + 1
            assert client.post("erin", json=greeting).status_code == 409
        wait_until(lambda: count_streams() == stream_count)
        assert client.post("erin", json=greeting).text == client.post("frank", json=greeting).text
        assert client.post("erin", json=greeting | {"max_tokens": 2048}).status_code == 413
        assert client.post("erin", json=greeting).status_code == 200
