"""The report and the playground in headless Chromium."""

import pytest

import rivloom
from support import onnx_models as om
from support.accelerators import codes, in_bytes
from support.browser import chromium, quiet_page
from support.playground import serving
from support.texts import saved

SCRIPT = "<script>alert(1)</script>"
TEXT = f"""m (float[64, 256] x, float[256, 64] w, float[64, 4096] wide)
=> (float[64, 64] y, float[64, 4096] z) {{
    ["{SCRIPT}"] "\\"><img src=x onerror=alert(2)>" = MatMul(x, w)
    y = Softmax("\\"><img src=x onerror=alert(2)>")
    z = Relu(wide)
}}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def opened(page, program, folder, is_run=True):
    result, fetched = program.run() if is_run else None, []
    program.save(folder, result=result)
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url := (folder / "report.html").as_uri())
    assert fetched == [url]
    return result


def test_the_report_works_offline_and_keeps_names_as_text(browser, tmp_path):
    with quiet_page(browser, offline=True) as page:
        result = opened(page, rivloom.compile(saved(tmp_path, TEXT)), tmp_path / "out")
        assert not page.locator("script, img").count()
        assert page.locator(".layer .name").all_inner_texts() == [SCRIPT, "y", "z"]
        for row, layer in zip(page.locator(".layer summary").all(), result.layers, strict=True):
            assert f"{layer.cycles:,}" in row.inner_text()
        assert page.locator("#mix code").first.inner_text() == "vfmacc.vf"
        assert page.locator("#timeline rect").count() == 3
        assert SCRIPT in page.locator("#arena title").first.text_content()

        product = page.locator(".layer > div").first
        assert not product.is_visible()
        page.click("#roofline circle")
        product.wait_for()
        for part in (
            "Limited by the vector float pipe",
            "matmul[",
            "function matmul_0",
            "vfmacc.vf",
        ):
            assert part in product.inner_text()
        assert "Limited by the dram port" in page.locator(".limit").last.text_content()


def test_a_products_dot_lies_under_the_roof(browser, tmp_path):
    with quiet_page(browser) as page:
        opened(page, rivloom.compile(saved(tmp_path, TEXT)), tmp_path / "out")
        roof = float(page.get_attribute(".roof", "points").split()[-1].split(",")[1])
        assert roof < float(page.get_attribute("#roofline circle", "cy")) < roof + 100


def test_the_timeline_has_lanes_for_the_npu(browser, tmp_path):
    model = in_bytes("Conv", (1, 32, 16, 16), codes(32, 32, 3, 3))
    with quiet_page(browser) as page:
        opened(page, rivloom.compile(model, "npu32"), tmp_path / "out")
        assert {"core", "npu load", "npu execute"} <= set(
            page.locator("#timeline text").all_text_contents()
        )
        assert page.locator("#timeline rect.offloaded").count() >= 4
        assert "array peak, 1024" in page.text_content("#roofline")


def test_without_a_run_the_report_estimates_and_says_so(browser, tmp_path):
    with quiet_page(browser) as page:
        opened(page, rivloom.compile(saved(tmp_path, TEXT)), tmp_path / "out", is_run=False)
        first, *_, last = page.locator(".limit").all_text_contents()
        assert first.startswith("Estimated: limited by arithmetic")
        assert last.startswith("Estimated: limited by memory")
        assert "rivloom run DIR --report" in page.inner_text("header")


def settled(page):
    page.wait_for_function("() => !/…$|^$/.test(document.getElementById('status').textContent)")
    return page.inner_text("#status")


def test_typing_running_and_reopening_a_link(browser, tmp_path):
    with serving(tmp_path) as server, quiet_page(browser) as page:
        page.goto(server.url)
        assert settled(page) == "Compiled for spacemit-k1"
        assert page.input_value("#text").startswith("# Edges")

        page.fill("#text", TEXT.replace("Relu", "Rellu"))
        page.select_option("#target", "asic61")
        assert settled(page).startswith("line 5: there is no operator 'Rellu'")
        assert page.inner_text("#gutter .wrong") == "5"

        page.fill("#text", TEXT)
        page.click("#run")
        assert settled(page) == "Verified against onnxruntime"
        page.get_by_role("button").filter(has_text=SCRIPT).click()
        marked = page.locator(".stage .marked").all_inner_texts()
        assert SCRIPT in marked[0]
        assert marked[1:] == ["function matmul_0():", "model_matmul_0:"]
        page.locator(".stage select").first.select_option("Graph: imported")
        assert "composite[name=softmax" in page.locator(".stage pre").first.inner_text()
        assert not page.locator("body script, img").count()

        with quiet_page(browser) as other:
            other.goto(page.evaluate("() => document.getElementById('report').href"))
            assert other.locator(".layer .name").first.inner_text() == SCRIPT
            other.goto(page.url)
            assert settled(other) == "Compiled for asic61"
            assert other.input_value("#text") == TEXT


def test_an_upload_is_kept_for_its_link_by_the_next_server(browser, tmp_path):
    content = om.single("Relu", (2, "n")).SerializeToString()
    with quiet_page(browser) as page:
        with serving(tmp_path) as server:
            page.goto(f"{server.url}#damaged")
            assert "damaged" in settled(page)
            page.set_input_files(
                "#upload", {"name": f"{SCRIPT}.onnx", "mimeType": "", "buffer": content}
            )
            page.wait_for_selector("#status:has-text(\"leave 'n' open\")")
            page.fill("#dims", "n = 33")
            page.press("#dims", "Tab")
            assert settled(page) == "Compiled for spacemit-k1"
        with serving(tmp_path) as server:
            page.goto(f"{server.url}#{page.url.partition('#')[2]}")
            assert settled(page) == "Compiled for spacemit-k1"
            assert page.inner_text("#model").startswith(f"{SCRIPT}.onnx is uploaded")
            assert "f32[2, 33]" in page.locator(".stage pre").first.inner_text()
