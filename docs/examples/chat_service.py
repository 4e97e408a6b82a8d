"""A streaming chat service: FastAPI and uvicorn in front of SmolLM2.

    pip install fastapi uvicorn onnxruntime-genai onnx-ir torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -o smollm2 -p fp32 -e cpu --extra_options hf_token=false
    python chat_service.py smollm2/model.onnx smollm2/tokenizer.json --port 8000
    curl -N localhost:8000/chat/alice -H 'content-type: application/json' -d '{"text": "Hello"}'

Each conversation has a stream, which holds its key-value cache, and the engine batches the steps
of all conversations. A disconnect cancels the reply and ends its conversation.
"""

import argparse
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import engine

TURN_TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_TOKEN, NEWLINE_TOKEN = 2, 198
MAX_CONTEXT_TOKENS = 2048
MAX_CONVERSATIONS = 64
IDLE_TIMEOUT_SECONDS = 600


@dataclass
class Conversation:
    stream: engine.Stream
    cached_count: int = 0
    pending_tokens: list[int] = field(default_factory=list)  # not yet in the cache
    is_replying: bool = False

    async def generate_reply(self, tokens: list[int], max_tokens: int) -> AsyncIterator[int]:
        for _ in range(max_tokens):
            self.cached_count += len(tokens)
            mask = np.ones((1, self.cached_count), np.int64)
            # Cancelling the task that awaits a job cancels the job.
            outputs = await self.stream.run_graph_async(
                "chat", {"input_ids": [tokens], "attention_mask": mask}
            )
            if (token := int(outputs["logits"][0, -1].argmax())) == END_TOKEN:
                tokens = []
                break
            tokens = [token]
            yield token
        self.pending_tokens = [*tokens, END_TOKEN, NEWLINE_TOKEN]


def create_app(model: str, tokenizer_file: str) -> FastAPI:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    conversations: dict[str, Conversation] = {}

    @contextlib.asynccontextmanager
    async def manage_session(app: FastAPI):
        variables = engine.infer_cache_variables(model)
        async with engine.Session() as session:
            await session.add_graph_async("chat", model, variables=variables)
            await session.build_graph_async("chat")  # prepares for batching
            app.state.session = session
            yield

    app = FastAPI(lifespan=manage_session)

    def get_conversation(name: str) -> Conversation:
        for closed_name in [key for key, each in conversations.items() if each.stream.closed]:
            del conversations[closed_name]
        if name not in conversations:
            if len(conversations) == MAX_CONVERSATIONS:
                raise HTTPException(429, f"{MAX_CONVERSATIONS} conversations are open")
            stream = app.state.session.open_stream(idle_timeout=IDLE_TIMEOUT_SECONDS)
            conversations[name] = Conversation(stream)
        return conversations[name]

    @app.post("/chat/{name}")
    async def send_message(
        name: str,
        text: Annotated[str, Body(max_length=4000)],
        cleanup: Annotated[contextlib.ExitStack, Depends(create_exit_stack)],
        max_tokens: Annotated[int, Body(ge=1)] = 256,
    ) -> StreamingResponse:
        conversation = get_conversation(name)
        if conversation.is_replying:
            raise HTTPException(409, f"conversation {name!r} has a reply in progress")
        prompt = conversation.pending_tokens + tokenizer.encode(TURN_TEMPLATE.format(text)).ids
        if conversation.cached_count + len(prompt) + max_tokens > MAX_CONTEXT_TOKENS:
            raise HTTPException(413, f"the conversation would exceed {MAX_CONTEXT_TOKENS} tokens")
        conversation.is_replying = True
        cleanup.callback(conversation.stream.close, drain=False)

        async def stream_text() -> AsyncIterator[str]:
            decoder = DecodeStream()
            async for token in conversation.generate_reply(prompt, max_tokens):
                yield decoder.step(tokenizer, token) or ""
            cleanup.pop_all()  # the reply is complete, so the stream stays open
            conversation.is_replying = False

        return StreamingResponse(stream_text(), media_type="text/plain")

    return app


async def create_exit_stack() -> AsyncIterator[contextlib.ExitStack]:
    """FastAPI exits it after the response, also if that fails or the client disconnects."""
    with contextlib.ExitStack() as stack:
        yield stack


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve SmolLM2 chat replies.")
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    uvicorn.run(create_app(args.model, args.tokenizer), host=args.host, port=args.port)


if __name__ == "__main__":
    main()
