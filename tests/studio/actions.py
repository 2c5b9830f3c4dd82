"""User actions on the studio's pages, and what the pages display."""

import json
import re

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def get_field(page, name):
    return page.get_by_label(name, exact=True)


def fill_fields(page, **values):
    for name, value in values.items():
        get_field(page, name).fill(str(value))
        expect(get_field(page, "YAML")).to_have_value(re.compile(f"{name}: "))


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def select_command(page, command):
    page.locator(".command").click()
    page.get_by_role("option", name=command, exact=True).click()


def launch_run(page):
    expect(page.get_by_role("status")).to_have_text("The options are valid.")
    page.get_by_role("button", name="Launch").dblclick()
    page.wait_for_url("**/run?*")


def wait_for_item(page, text=""):
    """Wait until the pair or episode accepts input."""
    expect(page.locator("[data-item]")).to_contain_text(text)
    page.wait_for_function("document.querySelector('[data-item]')?.getAnimations().length === 0")


def get_curve(page, metric):
    """Return the points of the chart's first line, as ECharts has them."""
    chart = page.locator(".chart", has=page.get_by_text(metric, exact=True)).locator(".nicegui-echart")
    chart.locator("svg path[stroke='#c9650f']").last.wait_for(state="attached")
    return chart.evaluate("element => getElement(element).chart.getOption().series[1].data")
