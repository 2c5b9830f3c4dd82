"""Time the studio in headless Chromium. From the top of the checkout: python -m benchmarks.studio"""

import json
import random
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

from tests import tiny
from tests.studio.serving import running_browser, running_studio

MILLION, RUNS = 1_000_000, 500


def write_files(folder):
    rng, long = random.Random(0), folder / "runs" / "long"
    tiny.save(folder / "model")
    rows = [json.dumps(row) + "\n" for row in tiny.rows("chat_completion", 1000)]
    (folder / "rows.jsonl").write_text("".join(rows) * (MILLION // 1000))
    metrics = [json.dumps({f"metric {n}": rng.random() for n in range(9)})[1:] for _ in range(1000)]
    for run, steps in {long: MILLION, **{folder / "runs" / f"short-{n}": 200 for n in range(RUNS - 1)}}.items():
        run.mkdir(parents=True)
        with (run / "metrics.jsonl").open("w") as file:
            file.writelines(f'{{"step": {n}, "loss": {1 / (n + 1)}, {metrics[n % 1000]}\n' for n in range(steps))
    with (long / "out.log").open("wb") as file:
        file.seek(10**9)
        file.write(b"\nThe last line.\n")
    for path in (folder / "rows.jsonl", long / "metrics.jsonl"):
        print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB")


@contextmanager
def timed(name, studio):
    """Meanwhile, a request goes to the server ten times a second."""
    waits, done = [], threading.Event()
    request = Request(studio.url("/favicon.ico"), headers={"Cookie": f"burnish_studio={studio.token}"})

    def probe():
        while not (waits and done.wait(0.1)):
            began = time.perf_counter()
            urlopen(request).read()
            waits.append(time.perf_counter() - began)

    (thread := threading.Thread(target=probe, daemon=True)).start()
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    done.set()
    thread.join()
    print(
        f"{name}: {seconds:.2f} s; other requests: median {statistics.median(waits):.3f} s, longest {max(waits):.2f} s"
    )


def measure(folder):
    began = time.perf_counter()
    with running_studio(folder) as studio:
        print(f"Until the address is printed: {time.perf_counter() - began:.2f} s")
        with running_browser() as browser:
            page, server = browser.new_page(), psutil.Process(studio.process.pid)
            page.set_default_timeout(150_000)
            page.goto(f"{studio.origin}/?token={studio.token}")
            page.wait_for_url(studio.url())
            page.goto(studio.url("/new"))
            page.wait_for_selector(".option")
            print(f"From the start to the first form: {time.perf_counter() - began:.2f} s")
            with timed("A mistake in the form is reported", studio):
                page.get_by_label("max_steps", exact=True).fill("ten")
                page.get_by_text("invalid int value").wait_for()
            with timed(f"The list of {RUNS} runs", studio):
                page.goto(studio.url())
                page.wait_for_selector(".runs a")
            for name in ("A million steps, at first", "Again"):
                with timed(name, studio):
                    page.goto(studio.url("/run", name="long"))
                    page.wait_for_selector(".chart path[stroke='#c9650f']", state="attached")
            with timed("The end of a 1 GB log", studio):
                page.get_by_role("tab", name="Log").click()
                page.get_by_text("The last line.").wait_for()
            with timed("A million rows, at first", studio):
                page.goto(studio.url("/data", options="dataset_name: rows.jsonl\nmodel_name_or_path: model"))
                page.wait_for_selector(".entry")
            with timed("Its last page", studio):
                page.get_by_label("Go to row").fill("999990")
                page.keyboard.press("Enter")
                page.get_by_text("Row 999,999").wait_for()
            sizes = [f"{each.memory_info().rss / 1e6:.0f}" for each in (server, *server.children())]
            print(f"Memory of the server and then of its workers, in MB: {', '.join(sizes)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch))
        measure(Path(scratch))
