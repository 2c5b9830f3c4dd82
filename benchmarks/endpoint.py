"""Time `burnish serve` beside `transformers serve`, over HTTP on loopback.

python benchmarks/endpoint.py [--model NAME] [SERVER...]

The peer needs `pip install "transformers[serving]"`. Both stream greedy replies in fp32, so they should say the same.
Burnish also records every call in its buffer.
"""

import argparse
import asyncio
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
from workloads import SMALL_MODEL, generated_problems

_PEER = "transformers serve {model} --host 127.0.0.1 --port {port} --dtype float32 --log-level warning"
SERVERS = {
    "burnish": "burnish serve --model_name_or_path {model} --port {port} --dtype float32 --top_k 1 --output_dir run",
    "transformers": _PEER,
    "transformers-batching": f"{_PEER} --continuous-batching --cb-num-blocks 64 --cb-max-batch-tokens 512",
}
MAX_TOKENS = 32
_STARTING_SECONDS = 300


@contextmanager
def serving(name, model):
    """Yields its URL once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, *arguments = (word.format(model=model, port=port) for word in SERVERS[name].split())
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _STARTING_SECONDS
    command = [Path(sys.executable).with_name(program), *arguments]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, stdout=sys.stderr) as server:
        try:
            while not is_up(url):
                assert server.poll() is None and time.monotonic() < deadline, f"{name} did not start."
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def is_up(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", verify=False).is_success  # loading certificates would take a core
    return False


async def chat(client, model, questions, system=None):
    """Each reply's text and number of tokens."""
    messages, replies = [{"role": "system", "content": system}] if system else [], []
    options = {"temperature": 0, "max_tokens": MAX_TOKENS, "extra_headers": {"X-Episode-Id": secrets.token_hex(8)}}
    for question in questions:
        messages.append({"role": "user", "content": question})
        stream = await client.chat.completions.create(
            model=model, messages=messages, stream=True, stream_options={"include_usage": True}, **options
        )
        chunks = [chunk async for chunk in stream]
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        messages.append({"role": "assistant", "content": text})
        replies.append((text.strip(), chunks[-1].usage.completion_tokens))
    return replies


async def measure(url, model):
    """For each case, its seconds and replies. No question comes twice, so none is in a cache."""
    problems = generated_problems(100)

    def questions(count):
        return [next(problems)["question"] for _ in range(count)]

    worked = "\n\n".join(f"{each['question']}\n{each['right']}" for each in generated_problems(3, seed=1))
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:

        async def client_asking(count):
            return [reply for each in questions(count) for reply in await chat(client, model, [each])]

        async def clients(count):
            return [reply for own in await asyncio.gather(*(client_asking(1) for _ in range(count))) for reply in own]

        cases = {
            "One client, 4 questions": lambda: client_asking(4),
            "8 clients at once": lambda: clients(8),
            "A chat of 6 turns": lambda: chat(client, model, questions(6), f"Answer as in these examples.\n\n{worked}"),
        }
        await clients(2)
        results = {}
        for title, case in cases.items():
            start = time.perf_counter()
            replies = await case()
            results[title] = time.perf_counter() - start, replies
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="*", default=SERVERS, metavar="SERVER", help=", ".join(SERVERS))
    parser.add_argument("--model", default=SMALL_MODEL)
    options, first = parser.parse_args(), None
    print("| Server | Case | Seconds | Tokens a second | Time over the first server's | Same replies |")
    print("|---|---|---|---|---|---|")
    for name in options.servers:
        start = time.perf_counter()
        with serving(name, options.model) as url:
            results = {"Start-up": (time.perf_counter() - start, [])} | asyncio.run(measure(url, options.model))
        first = first or results
        for title, (seconds, replies) in results.items():
            same = sum(ours[0] == theirs[0] for ours, theirs in zip(replies, first[title][1], strict=True))
            rate, ratio = sum(tokens for _, tokens in replies) / seconds, seconds / first[title][0]
            cells = (f"{rate:.1f}", f"{same} of {len(replies)}") if replies else ("", "")
            print(f"| {name} | {title} | {seconds:.2f} | {cells[0]} | {ratio:.2f} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
