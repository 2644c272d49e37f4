"""What the tests of the pages ask of a browser."""

NASTY = "</script><script>document.title='run'</script><img src=x>{{7*7}}&amp;"
PHONE = {"width": 390, "height": 800}
PAPER = {"width": 700, "height": 1000}
CHARTS_FIT = """[...document.querySelectorAll("main svg[id]")].every(
    (svg) => !svg.clientWidth || svg.viewBox.baseVal.width === svg.clientWidth)"""


def names(page, section):
    return page.locator(f"#{section} tbody tr:visible td:first-child").all_text_contents()


def column(page, section, title):
    place = page.locator(f"#{section} th").all_text_contents().index(title)
    return page.locator(f"#{section} tbody tr:visible td:nth-child({place + 1})").all_text_contents()


def sort(page, section, title):
    """Clicks a heading, and gives the order that it then marks."""
    page.click(f"#{section} th button:text-is('{title}')")
    (marked,) = page.locator(f"#{section} th[aria-sort]").all()
    assert marked.text_content() == title
    return marked.get_attribute("aria-sort")


def focused_row(page):
    """The section and name of the row that has the focus, which must be in plain sight."""
    section, name, is_seen = page.evaluate("""() => {
        const row = document.activeElement.closest("tr");
        const box = row.cells[0].getBoundingClientRect();
        const isOnTop = (y) => row.contains(document.elementFromPoint(box.left + 30, y));
        const seen = [box.top + 3, box.bottom - 3].every(isOnTop);
        return [row.closest("section").id, row.cells[0].textContent, seen];
    }""")
    assert is_seen
    return section, name


def tiles(page):
    return {
        tile.locator("span").text_content(): tile.locator("b").text_content()
        for tile in page.locator(".tile").all()
    }


def colours(page, selector):
    return set(
        page.locator(selector).evaluate_all("(all) => all.map((each) => getComputedStyle(each).color)")
    )


def check_legends(page):
    """Every colour of a mark or a bar is explained in its own card, and no two meanings share one."""
    marks = ":is(circle, rect:not(.grid), .stem, .swing i)"
    cards = page.locator(f".card:visible:has({marks})").all()
    assert cards
    for card in cards:
        assert colours(card, marks) <= colours(card, ".legend i")
        assert len(colours(card, ".legend i")) == card.locator(".legend i").count()


def check_fits_a_phone(page):
    """Each name stays in view as its table scrolls sideways, the figure after it shows at once, and charts fit."""
    page.set_viewport_size(PHONE)
    page.wait_for_function(f"document.documentElement.scrollWidth <= innerWidth && {CHARTS_FIT}")
    rows = page.locator("tbody tr:first-child:visible").all()
    assert rows
    for row in rows:
        figure = row.locator("td:nth-child(-n + 2)").last.bounding_box()
        assert figure["x"] + figure["width"] <= PHONE["width"]
        row.evaluate("(row) => row.closest('.scroll').scrollLeft = 9999")
        name = row.locator("td").first.bounding_box()
        assert name["x"] >= 0
        assert name["width"] >= 100


def check_prints(page):
    """On a page of A4 within its margins, no column is cut off, and colours are kept."""
    page.emulate_media(media="print")
    page.set_viewport_size(PAPER)
    page.wait_for_function(CHARTS_FIT)
    for table in page.locator("table:visible").all():
        box = table.bounding_box()
        assert box["x"] + box["width"] <= PAPER["width"]
    adjust = "(all) => all.map((each) => getComputedStyle(each).printColorAdjust)"
    assert set(page.locator(".legend i").evaluate_all(adjust)) <= {"exact"}
    page.emulate_media(media="screen")
