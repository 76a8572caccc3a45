"""Drives the playground by the keyboard alone."""

MARKUP = "😀 <img src=x onerror=alert(1)> <b>it's</b>"


def opened(page, server, model=0):
    page.goto(f"http://127.0.0.1:{server.rest_port}/playground")
    page.wait_for_selector("[data-state=empty]")
    page.focus("#model")
    for _ in range(model):
        page.keyboard.press("ArrowDown")
    page.wait_for_selector("#run:enabled")


def ask(page, *texts):
    """Returns the state that the page ends in."""
    page.focus("#model")
    for text in texts:
        page.keyboard.press("Tab")
        page.keyboard.press("Control+A")
        page.keyboard.insert_text(text)
    page.keyboard.press("Control+Enter")
    state = page.wait_for_selector("#result:not([data-state=waiting])").get_attribute("data-state")
    assert page.locator("img, i, #tokens b, .bars b, .marked b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return state


def bars(page):
    names, values = (page.locator(f".bars {tag}").all_text_contents() for tag in ("bdi", "data"))
    return dict(zip(names, map(float, values), strict=True))
