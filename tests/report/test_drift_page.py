import pytest

import calib
from calib.audit.drift import drift
from calib.report.drift import write_drift_report
from tests.report.browsing import NASTY, check_fits_a_phone, check_legends, check_prints, focused_row, names
from tests.support import gaussian, save_model


@pytest.mark.slow
def test_the_page_says_what_the_terminal_does(tmp_path, visit):
    text = """g (float[N, 9] x, float[N, 9] z) => (float[N, 9] y) { y = Mul(x, z) }"""
    model = save_model(tmp_path / "m.onnx", text.replace(" z", f' "{NASTY}"'))
    a, b = (
        calib.collect(model, {"x": gaussian(64, 9, seed=gain) * gain, NASTY: gaussian(64, 9, seed=9)})
        for gain in (1, 4)
    )
    found = drift(a, b)
    write_drift_report(tmp_path / "drift.html", found)
    page = visit(tmp_path / "drift.html")
    assert " ".join(page.locator("h1, .lead").all_text_contents()) == found.verdict
    assert names(page, "tensors") == ["xmoved", NASTY, "ymoved"]
    page.locator("#ratios circle").nth(1).click()
    assert focused_row(page) == ("tensors", NASTY)
    for check in (check_legends, check_fits_a_phone, check_prints):
        check(page)
