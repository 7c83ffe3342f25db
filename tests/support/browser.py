"""Uses the console in Chromium as the owner would, while bob works at B. It runs in the test's directory."""

import shutil
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

NAME = "<img src=x onerror=alert(1)>"
SUMMARY = "<script>alert(2)</script><b>bold</b>"
CONTENT = "</td></table><iframe src=//evil.example></iframe>"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def sh(script):
    subprocess.run(["bash", "-euc", script], check=True, timeout=120)


def visit(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def check_only_text(page):
    expect(page.locator("main :is(img, script, iframe, i)")).to_have_count(0)


def review(page):
    expect(page.get_by_text("created p")).to_be_visible()
    sh(f"cd B; printf '{CONTENT}\\n\\xe2\\x80\\xaeflipped\\n' > '{NAME}'; section commit propose -m '{SUMMARY}'")
    expect(page.locator("#open")).to_have_text("1")
    expect(page.locator("code", has_text=NAME)).to_be_visible()
    check_only_text(page)
    page.get_by_role("link", name=SUMMARY).click()
    expect(page.locator("tr.add").first).to_contain_text(CONTENT)
    expect(page.locator("tr.add").last).to_contain_text("⟨U+202E⟩flipped")
    expect(page.get_by_role("button", name="Merge")).to_be_disabled()

    page.get_by_label("Comment").fill("<i>fine</i>")
    sh("section --as dave gate run p --check tests --once -- sh -c 'cat \\<*; false'")
    expect(page.locator("pre")).to_contain_text(CONTENT)
    press(page, "Approve")
    expect(page.locator(".prose", has_text="<i>fine</i>")).to_be_visible()
    check_only_text(page)
    press(page, "Merge")
    expect(page.locator(".top .pill")).to_have_text("merged")
    expect(page.locator("#open")).to_be_hidden()


def browse(page):
    visit(page, "Files")
    page.get_by_role("link", name=NAME).click()
    expect(page.locator("table.code")).to_contain_text(CONTENT)
    check_only_text(page)
    page.get_by_label("Commit or tag").fill("HEAD~1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is not in")

    visit(page, "Access")
    expect(page.locator("tr", has_text="carol")).to_contain_text("read, review, merge")
    page.get_by_label("Agent").fill("bob")
    page.get_by_label("Capability").select_option("commit")
    press(page, "Ask")
    expect(page.locator(".pill")).to_have_text("refused")


def reject_a_large_one(page):
    patches = []
    page.on("request", lambda request: patches.extend(['"patch"'] if '"patch"' in (request.post_data or "") else []))
    visit(page, "Proposals")
    sh("cd B; section fs sync; mkdir many; (cd many; seq 600 | split -l1 -da3); section commit propose -m many")
    page.get_by_role("link", name="many").click()
    expect(page.get_by_role("heading", name="600 paths changed")).to_be_visible()
    press(page, "Show more")
    page.get_by_text("many/x300").click()
    expect(page.locator("tr.add")).to_contain_text("301")
    assert len(patches) == 1, patches
    press(page, "Reject")
    expect(page.locator(".top .pill")).to_have_text("rejected")


def commit_a_run(page):
    sh("section run p --name kept -- sh -c 'echo made > from-run'")
    visit(page, "Runs")
    page.get_by_role("link", name="kept").click()
    expect(page.locator("tr.add")).to_contain_text("made")
    press(page, "Commit")
    expect(page.get_by_role("alert")).to_contain_text("blank")
    page.get_by_label("Message").fill("Keep it")
    press(page, "Commit")
    expect(page.get_by_role("heading", name="Keep it")).to_be_visible()


with sync_playwright() as playwright:
    url, trouble = sys.argv[1], []
    expect.set_options(timeout=30_000)
    page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
    page.on("dialog", trouble.append)
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url.startswith(url.split("?")[0]) or trouble.append(request))
    page.goto(url)
    for step in [review, browse, reject_a_large_one, commit_a_run]:
        step(page)
    assert not trouble, trouble
