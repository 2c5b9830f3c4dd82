"""The studio as a user meets it, in Chromium, and its guard against other sites."""

import http.client
import math
import os
import re
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import yaml

from burnish.experience.buffer import Group, Record, Rules
from burnish.studio import processes
from burnish.studio.runs import Runs
from tests import tiny
from tests.studio.actions import (
    click_button,
    expect,
    fill_fields,
    get_curve,
    get_field,
    launch_run,
    read_rows,
    select_command,
    wait_for_item,
    write_rows,
)
from tests.studio.serving import HOSTILE, running_browser, running_studio, until

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport="


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    with running_studio(tmp_path_factory.mktemp("studio")) as running:
        yield running
    for job in (job for run in Runs(running.folder / "runs").all() for job in run.jobs):
        processes.stop(job.id, 0)


@pytest.fixture(scope="module")
def browser(studio):
    with running_browser() as context:
        with context.new_page() as first:
            first.goto(f"{studio.origin}/?token={studio.token}")
            first.wait_for_url(studio.url())
        yield context


@pytest.fixture
def page(studio, browser):
    """In every test, the page asks nothing of another host, runs no data as code, and meets no error."""
    requested, errors = [], []
    with browser.new_page() as opened:
        opened.on("request", lambda request: requested.append(request.url))
        opened.on("websocket", lambda request: requested.append(request.url.replace("ws:", "http:")))
        opened.on("pageerror", errors.append)
        opened.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield opened
        assert opened.evaluate("window.hacked") is None and not opened.locator("img").count()
    assert {url for url in requested if not url.startswith((f"{studio.origin}/", "data:", "blob:"))} == set()
    assert errors == [] and "Traceback" not in (studio.folder / "studio.err").read_text()


def status_of(studio, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(studio.origin.removeprefix("http://"))) as connection:
        given = {"Cookie": f"burnish_studio={studio.token}"} | {k.replace("_", "-"): v for k, v in headers.items()}
        connection.request(method, path, headers=given)
        return connection.getresponse().status


def test_only_its_own_page_with_the_token_is_served(studio):
    home, port = f"{studio.prefix}/", int(studio.origin.rpartition(":")[2])
    handshake = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec_WebSocket_Version": "13"}
    handshake["Sec_WebSocket_Key"] = "MDEyMzQ1Njc4OWFiY2RlZg=="
    websocket, polling = (f"{studio.prefix}{SOCKET}{each}" for each in ("websocket", "polling"))
    assert status_of(studio, home) == status_of(studio, home, Host="localhost:9") == status_of(studio, polling) == 200
    assert status_of(studio, websocket, Origin=studio.origin, **handshake) == 101

    for path in (home, polling, "/", "/?token=wrong", "/?token=%C3%A9"):
        assert status_of(studio, path, Cookie="burnish_studio=wrong") == status_of(studio, path, Cookie="") == 401
    rebound = {"Host": f"site.example:{port}", "Origin": f"http://site.example:{port}"}
    foreign = [rebound, *({"Origin": each} for each in ("http://site.example", f"http://127.0.0.1:{port + 1}", "null"))]
    for headers in (*foreign, {"Origin": studio.origin, "Sec_Fetch_Site": "same-site"}):
        assert status_of(studio, home, **headers) == status_of(studio, polling, "POST", **headers) == 403
        assert status_of(studio, websocket, **headers, **handshake) == 403
    assert status_of(studio, websocket, **handshake) == status_of(studio, polling, "POST") == 403
    assert status_of(studio, websocket, Origin=studio.origin, Cookie="", **handshake) == 403
    listening = psutil.Process(studio.process.pid).net_connections("tcp")
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_site_on_another_port_gets_no_cookie_socket_or_frame(studio, browser):
    cookies = []

    class Site(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers.get("Cookie"))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f"<iframe src='{studio.origin}/?token={studio.token}'></iframe>".encode())

    connect = "url => new Promise(done => Object.assign(new WebSocket(url), {onopen: () => done(true), onerror: () => done(false)}))"  # noqa: E501
    websocket = f"ws{studio.origin[4:]}{studio.prefix}{SOCKET}websocket"
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site, browser.new_page() as page:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        assert page.frames[1].url.startswith("chrome-error:") and not page.evaluate(connect, websocket)
        page.evaluate("url => location = url", studio.url("/new"))
        expect(page.locator("body")).to_contain_text("Another site cannot open the studio")
        page.goto(studio.url())
        assert page.evaluate(connect, websocket) and page.evaluate("document.cookie") == ""
        site.shutdown()
    assert set(cookies) == {None}


def test_each_page_keeps_its_own_draft_and_its_launcher_in_view(studio, browser, page):
    page.set_viewport_size({"width": 1024, "height": 640})
    page.goto(studio.url("/new"))
    fill_fields(page, model_name_or_path="./missing", dataset_name="org/first")
    verdict, editor = page.get_by_role("status"), get_field(page, "YAML")
    expect(verdict).to_contain_text("./missing")
    expect(page.locator(".blamed .name")).to_have_text("model_name_or_path")
    for width in (800, 1024):
        page.set_viewport_size({"width": width, "height": 640})
        get_field(page, "logging_steps").scroll_into_view_if_needed()
        for element in (verdict, page.get_by_role("button", name="Launch")):
            expect(element).to_be_in_viewport(ratio=1)

    with browser.new_page() as other_page:
        other_page.goto(page.url)
        fill_fields(other_page, learning_rate=-1, model_name_or_path="org/model")
        expect(other_page.get_by_role("status")).to_contain_text("`learning_rate` must be >= 0")
        page.reload()  # which checks its config again, but is not an edit
        expect(verdict).to_contain_text("./missing")
        other_page.reload()
        expect(get_field(other_page, "learning_rate")).to_have_value("-1")
    page.get_by_role("link", name="New run").click()
    expect(get_field(page, "model_name_or_path")).to_have_value("org/model")

    select_command(page, "control train")
    expect(editor).to_have_value("output_dir: runs/control-1\n")
    select_command(page, "dpo")
    expect(editor).to_have_value(re.compile("dataset_name: org/first\nlearning_rate: -1\noutput_dir: runs/dpo-1"))
    expect(get_field(page, "learning_rate")).to_have_value("-1")  # the form has been redrawn
    get_field(page, "learning_rate").fill("")
    expect(verdict).to_contain_text("org/model is neither a directory nor in the Hub cache")
    editor.fill("")
    expect(get_field(page, "dataset_name")).to_have_value("")


def test_configure_launch_score_stop_and_resume_an_agents_run(studio, page, model_dir):
    pytest.importorskip("sqlalchemy")
    run_directory = studio.folder / "runs/run-1"
    write_rows(studio.folder / "prompts.jsonl", [{"prompt": f"what is {index}"} for index in range(8)])
    page.goto(studio.url("/new"))
    select_command(page, "run")
    fill_fields(page, num_explorers=1, model_name_or_path=model_dir, dataset_name="prompts.jsonl", learning_rate="fast")
    expect(page.get_by_role("status")).to_contain_text("invalid float value: 'fast'")
    expect(page.locator(".blamed .name")).to_have_text("learning_rate")
    expect(page.get_by_role("button", name="Launch")).to_be_disabled()

    editor = get_field(page, "YAML")
    config = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3, "use_ray": False}
    config |= {"workflow_options": {"later": True}, "max_staleness": 0}
    typed_text = "1e-2  # high\nmax_steps: 9\nenv: {A: b}\n"
    editor.fill(yaml.dump(config) + editor.input_value().replace("fast\n", typed_text))
    expect(get_field(page, "max_steps")).to_have_value("9")
    assert not page.get_by_label("save_steps").count()
    page.get_by_label("Find an option").fill("save_steps")
    fill_fields(page, save_steps=1)
    with page.expect_download() as download:
        click_button(page, "Download")
    downloaded_text = download.value.path().read_text()
    assert typed_text in downloaded_text and downloaded_text.endswith("\nsave_steps: 1\n")
    launch_run(page)
    run_url = page.url

    with page.context.new_page() as score_page:
        score_page.goto(studio.url("/score", name="run-1"))
        for step, keys in enumerate(("25", "13")):
            for index, key in enumerate(keys):
                wait_for_item(score_page, f"weights of step {step}")
                score_page.keyboard.press(key)
                expect(score_page.get_by_role("status")).to_contain_text(f"{2 * step + index + 1} scored")
    # The tab was closed within the undo window of the last two rewards, which are written all the same.
    until(lambda: get_curve(page, "reward") == [[1, (0.25 + 1) / 2], [2, (0 + 0.5) / 2]])
    metrics = [row for row in read_rows(run_directory / "metrics.jsonl") if "loss" in row]
    assert get_curve(page, "loss") == [[row["step"], row["loss"]] for row in metrics] and metrics[0]["grad_norm"] > 0
    page.get_by_role("tab", name="Log").click()
    expect(page.locator(".log")).to_contain_text("Writing model shards")
    click_button(page, "Stop")
    click_button(page, "Stop it")
    expect(page.locator(".state")).to_have_text("stopped")
    assert page.url == run_url and [path.name for path in (run_directory / "_studio").iterdir()] == ["1"]

    click_button(page, "Resume")
    expect(editor).to_have_value(re.compile("secret: env.A\n.*output_dir: runs/run-1\n.*checkpoint: true", re.DOTALL))
    fill_fields(page, max_steps=77)
    expect(page.get_by_role("status")).to_have_text("The options are valid.")
    page.get_by_role("link", name="New run").click()
    expect(editor).to_have_value(re.compile("output_dir: runs/run-2\n.*max_steps: 9\n", re.DOTALL))
    assert "resume" not in editor.input_value()


def test_resume_and_play_a_control_run_whose_environment_is_a_factory(studio, page):
    pytest.importorskip("gymnasium")
    from burnish import control

    run_directory, factory = studio.folder / "runs/balance", "gymnasium.envs.classic_control:CartPoleEnv"
    options = {"n_steps": 8, "n_epochs": 1, "logging_steps": 16, "disable_tqdm": True}
    with closing(control.PPO(control.make(factory, num_envs=2), output_dir=run_directory, **options)) as agent:
        agent.train(48, [lambda agent, _: agent.stop()])
    os.utime(run_directory / "metrics.jsonl", (0, 0))
    page.goto(studio.url("/run", name="balance"))
    click_button(page, "Resume")
    expect(get_field(page, "YAML")).to_have_value(re.compile(f'"{factory}"]\ntrust_code: true'))
    fill_fields(page, steps=16)
    expect(page.get_by_role("status")).to_have_text("`steps` must be > the 16 steps already trained, got 16.")
    fill_fields(page, steps=64)
    launch_run(page)
    expect(page.locator(".state")).to_have_text("finished")
    expect(page.locator(".model-path .path")).to_have_text(str(run_directory))
    with closing(control.PPO(control.make(factory, num_envs=2), **options)) as unbroken_agent:
        expected_returns = unbroken_agent.train(64).evaluate(10, seed=0)["returns"]
    logged_steps = [row["step"] for row in read_rows(run_directory / "metrics.jsonl")]
    assert logged_steps == [row["step"] for row in unbroken_agent.history]

    page.get_by_role("tab", name="Episodes").click()
    expect(page.get_by_text(f"This imports and calls {factory}.")).to_be_visible()
    click_button(page, "Trust the code and play 10 episodes")
    expect(page.locator(".episode .figure")).to_have_text([f"return{value:.0f}" for value in expected_returns])


def test_label_pairs_in_two_tabs_and_train_on_them(studio, browser, page, model_dir):
    source = [{"prompt": f"what is {n} {HOSTILE}", "answer_a": f" yes {n}", "answer_b": " no"} for n in range(6)]
    write_rows(studio.folder / "answers.jsonl", source)
    output = studio.folder / "answers.labels.jsonl"

    def press(tab, key, counts):
        wait_for_item(tab)
        tab.keyboard.press(key)
        expect(tab.get_by_role("status")).to_contain_text(counts)

    def key_for(tab, word):
        return "ArrowLeft" if word in tab.locator(".answer").first.inner_text() else "ArrowRight"

    page.goto(studio.url("/label"))
    page.get_by_label("dataset_name").fill("answers.jsonl")
    click_button(page, "Start labelling")
    click_button(page, "Change the dataset")
    expect(get_field(page, "dataset_name")).to_have_value("answers.jsonl")
    expect(get_field(page, "output")).to_have_value("")
    page.go_back()
    expect(page.locator(".passage").first).to_contain_text(f"what is 0 {HOSTILE}")
    press(page, key_for(page, "no"), "1 labelled")
    assert [row["chosen"] for row in read_rows(output)] == [" no"]
    press(page, "u", "0 labelled")
    wait_for_item(page)
    # The second click of a double click arrives after the next pair is displayed, even after it has faded in.
    page.locator(".answer", has_text="yes").get_by_role("button").hover()
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        wait_for_item(page, "yes 1")
    # The second of these comes before the next pair could have been seen, and so counts for nothing.
    page.evaluate("['s', '1'].forEach(key => document.dispatchEvent(new KeyboardEvent('keydown', {key})))")
    expect(page.get_by_role("status")).to_contain_text("1 labelled · 1 skipped")
    page.reload()
    press(page, "u", "1 labelled · 0 skipped · row 2 of 6")
    press(page, "s", "1 labelled · 1 skipped")
    with browser.new_page() as other:
        other.goto(page.url)
        expect(other.locator(".passage").first).to_contain_text("what is 3")
        press(other, key_for(other, "yes"), "2 labelled")
        press(page, key_for(page, "yes"), "3 labelled")
    page.reload()
    for count in (4, 5):
        press(page, key_for(page, "yes"), f"{count} labelled")
    expect(page.get_by_text("No pair is left")).to_be_visible()
    labels = sorted((row["prompt"], row["chosen"], row["rejected"]) for row in read_rows(output))
    assert labels == [tuple(row.values()) for row in source if row != source[1]]

    click_button(page, "Train on these")
    fill_fields(page, model_name_or_path=model_dir, max_steps=4, learning_rate="1e-3")
    launch_run(page)
    expect(page.locator(".state")).to_have_text(re.compile("finished|failed"))
    until(lambda: len(get_curve(page, "loss")) == 4)
    losses = [loss for _, loss in get_curve(page, "loss")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3) and losses[-1] < losses[0]
    expect(page.locator(".model-path .path")).to_have_text(str(studio.folder / "runs/dpo-1"))
    assert (studio.folder / "runs/dpo-1/model.safetensors").exists()


def test_rows_show_their_trained_tokens_as_text(studio, page, model_dir):
    rows = [
        {"prompt": tiny.turn("user", HOSTILE), "completion": tiny.turn("assistant", f"{n} {HOSTILE}")}
        for n in range(12)
    ]
    write_rows(studio.folder / "hostile.jsonl", rows)
    page.goto(
        studio.url(
            "/data",
            options=yaml.dump({"dataset_name": "hostile.jsonl", "model_name_or_path": model_dir, "eos_token": HOSTILE}),
        )
    )
    expect(page.get_by_label("eos_token")).to_have_value(HOSTILE)
    expect(page.locator(".notice.bad")).to_contain_text(HOSTILE)
    page.get_by_label("eos_token").fill("")
    click_button(page, "Show rows")
    click_button(page, "Next")
    expected_texts = [f"{n} {HOSTILE}<|end|>" for n in (10, 11)]
    expect(page.locator(".entry .trained")).to_have_text(expected_texts)
    page.reload()
    expect(page.locator(".entry .trained")).to_have_text(expected_texts)
    page.get_by_role("link", name="Data").click()
    expect(page.locator(".entry")).to_have_count(0)
    expect(get_field(page, "dataset_name")).to_have_value("hostile.jsonl")


def test_compare_runs_whose_names_metrics_and_logs_are_markup(studio, page):
    for name, rate in ((f"x{HOSTILE}", 1), ("xy", 2)):
        folder = studio.folder / "runs" / name
        write_rows(folder / "metrics.jsonl", [{"step": n, HOSTILE: n * rate} for n in range(3)])
        write_rows(folder / "training_args.json", [{"seed": 0, HOSTILE: rate}])
        (folder / "out.log").write_text(HOSTILE)
    page.goto(studio.url())
    for name in (f"x{HOSTILE}", "xy"):
        page.get_by_role("row").filter(has=page.get_by_text(name, exact=True)).get_by_role("checkbox").click()
    click_button(page, "Compare")
    assert get_curve(page, HOSTILE) == [[0, 0], [1, 1], [2, 2]]
    page.locator(".nicegui-echart").hover()
    expect(page.locator(".nicegui-echart")).to_contain_text(f"x{HOSTILE}1xy2")  # its tooltip
    expect(page.locator(".options td")).to_have_text([HOSTILE, "1", "2"])
    assert page.evaluate("window.hacked") is None
    page.go_back()
    page.get_by_role("link", name=f"x{HOSTILE}").click()
    page.get_by_role("tab", name="Log").click()
    expect(page.locator(".log")).to_have_text(HOSTILE)


def test_scores_become_the_rewards_that_the_trainer_reads(studio, page):
    pytest.importorskip("sqlalchemy")
    from burnish.cluster.folder import RunFolder

    folder = RunFolder(studio.folder / "runs" / "rated")
    with folder.claimed("both", False), closing(folder.make_buffer("grpo", None, Rules(4), 5)) as buffer:
        infos = [{"prompt": tiny.turn("user", HOSTILE), "completion": f"answer {n}"} for n in range(4)]
        buffer.put([Group("task", [Record(f"e{n}", b"", 0, None, info) for n, info in enumerate(infos)])])
        page.goto(studio.url("/score", name="rated"))
        wait_for_item(page, f"{HOSTILE}completionanswer 0")
        page.keyboard.press("5")
        wait_for_item(page, "answer 1")
        page.keyboard.press("u")
        wait_for_item(page, "answer 0")
        # A key that is pressed as soon as the next episode is in the DOM applies to an episode that nobody has read.
        page.evaluate("""() => new MutationObserver((_, observer) => {
            if (document.querySelector("[data-item]")?.dataset.item !== "e1") return;
            observer.disconnect();
            document.dispatchEvent(new KeyboardEvent("keydown", {key: "1"}));
        }).observe(document.body, {childList: true, subtree: true})""")
        page.get_by_role("button", name="0.25").dblclick()
        for index, typed_text in ((1, "-1.5\n"), (2, "0.53\n"), (3, "u"), (2, "0.35\n")):
            wait_for_item(page, f"answer {index}")
            page.keyboard.type(typed_text)
        wait_for_item(page, "answer 3")
        page.keyboard.type("0,5\n")
        expect(page.get_by_text("A reward must be a finite number such as 0.35, got '0,5'.")).to_be_visible()
        assert buffer.take(0, 1) is None
        page.keyboard.press("Escape")
        page.keyboard.press("5")
        expect(page.get_by_text("No episode is waiting")).to_be_visible()
        (group,) = until(lambda: buffer.take(0, 1))
        assert [episode.reward for episode in group.episodes] == [0.25, -1.5, 0.35, 1]
        page.keyboard.press("u")
        expect(page.get_by_text("The reward for e3 is final")).to_be_visible()
    page.goto(studio.url("/run", name="rated"))
    page.get_by_role("tab", name="Episodes").click()
    expect(page.locator(".episode .figure")).to_have_text(["reward1", "reward0.35", "reward-1.5", "reward0.25"])


def test_the_server_imported_nothing_heavy_and_a_taken_port_is_explained(studio):
    from burnish.studio.options import StudioOptions
    from burnish.studio.server import serve

    libraries = " ".join(each.path for each in psutil.Process(studio.process.pid).memory_maps())
    assert not re.search("libtorch|tokenizers|libarrow|_raylet", libraries)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="another `--port`"):
        serve(StudioOptions(port=taken.getsockname()[1]))
