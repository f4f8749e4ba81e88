"""Take the screenshot from a real session: `python -m docs.capture_playground VECTOR STRENGTH`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = ["Describe a walk through the city in two sentences.", "And how was the weather?"]
IMAGE_PATH = Path(__file__).parent / "images" / "playground.png"
TIMEOUT = 600_000  # milliseconds


def capture_page(url: str, vector_name: str, strength: str) -> None:
    expect.set_options(timeout=TIMEOUT)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(TIMEOUT)
        page.goto(url)
        page.get_by_label(f"number input for {vector_name}").fill(strength)
        for count, message in enumerate(MESSAGES, 1):
            page.get_by_label("Message", exact=True).fill(message)
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".steered.complete")).to_have_count(count)
        page.get_by_label("Colour tokens by").click()
        page.get_by_role("option", name=vector_name).click()
        expect(page.locator(".steered").last.locator(".token").first).to_be_attached()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        # The chat's height follows the viewport's, so this leaves nothing to scroll and no empty space.
        excess = page.locator("#chat .turns").evaluate("e => e.offsetHeight - e.parentElement.clientHeight")
        page.set_viewport_size({"width": 1280, "height": 720 + excess})
        page.screenshot(path=IMAGE_PATH, animations="disabled")


def main() -> None:
    vector_path, strength = sys.argv[1:]
    arguments = ["playground", "--model", MODEL, "--vector", vector_path, "--port", "0"]
    command = [sys.executable, "-m", "steer_kernels", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (url := re.search(r"http://\S+", server.stdout.readline())):
                sys.exit("the playground did not start")
            capture_page(url[0], Path(vector_path).stem, strength)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
