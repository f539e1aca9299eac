"""Labelling sessions in a real browser, verified against the rows on disk."""

import json
import random
import shutil

import pytest
from browsing import (
    PHONE,
    TWO_FRAMES,
    close_pages,
    drag_finger,
    drop_paths,
    launch_browser,
    needs_browser,
    open_page,
    read_checked_boxes,
    run_server,
    wait_until_idle,
    wait_until_prefetched,
    wait_until_ready,
)
from helpers import FAST, RIGHT_CAT, iou, parse, ppgn_cli, write_rows
from PIL import Image
from playwright.sync_api import expect

pytestmark = [pytest.mark.downloads, needs_browser]

SIZES = {"cats.jpg": (1040, 480), "coffee.jpg": (600, 400), "cat.jpg": (451, 300)}


@pytest.fixture(scope="module")
def shared_browser():
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture
def chromium(shared_browser):
    yield shared_browser
    close_pages(shared_browser)


@pytest.fixture
def directory(photos, tmp_path):
    (tmp_path / "images").mkdir()
    for name in SIZES:
        shutil.copy(photos / name, tmp_path / "images")
    return tmp_path


def to_screen_point(page, x, y):
    bounds, (width, height) = page.locator("#image").bounding_box(), SIZES[get_image_name(page)]
    return bounds["x"] + x / width * bounds["width"], bounds["y"] + y / height * bounds["height"]


def get_image_name(page):
    return page.locator("#name").inner_text()


def drag_mouse(page, x1, y1, x2, y2):
    page.evaluate(TWO_FRAMES)
    page.mouse.move(*to_screen_point(page, x1, y1))
    page.mouse.down()
    page.mouse.move(*to_screen_point(page, x2, y2), steps=3)
    page.mouse.up()
    page.evaluate("new Promise(resolve => setTimeout(resolve))")


def select_phrase(page, phrase):
    page.get_by_role("radio", name=phrase).check()


def approx_boxes(*box):
    return [pytest.approx(box, abs=5)]


def test_saved_rows_match_the_displayed_boxes_and_survive_a_restart(
    chromium, directory, tmp_path_factory
):
    rows, left, bus = directory / "rows.jsonl", "<i>left</i> cat", "a traffic light"
    arguments = "images/cats.jpg", "images/coffee.jpg", "-o", rows, *FAST
    with run_server(directory, *arguments) as address:
        page = open_page(chromium, address)
        page.get_by_label("Phrases to find").press_sequentially(f"{left}\n{bus}\n")
        expect(page.locator("#phrases")).to_contain_text(f"{bus}To check: nothing was found")
        assert get_image_name(page) == "cats.jpg" and not read_checked_boxes(page, rows)

        # A correction survives a phrase switch, and a second edit replaces the first.
        select_phrase(page, left)
        drag_mouse(page, 100, 100, 300, 250)
        select_phrase(page, bus)
        select_phrase(page, left)
        assert read_checked_boxes(page, rows) == {
            ("cats.jpg", left): approx_boxes(100, 100, 300, 250)
        }
        drag_mouse(page, 300, 250, 400, 300)
        assert read_checked_boxes(page, rows) == {
            ("cats.jpg", left): approx_boxes(100, 100, 400, 300)
        }

        # A drag inside a box draws another, unless the box was tapped first.
        drag_mouse(page, 200, 180, 260, 240)
        assert read_checked_boxes(page, rows) == {
            ("cats.jpg", left): approx_boxes(200, 180, 260, 240)
        }
        page.keyboard.press("z")
        wait_until_idle(page)
        page.mouse.click(*to_screen_point(page, 300, 150))
        drag_mouse(page, 200, 200, 250, 220)
        assert read_checked_boxes(page, rows) == {
            ("cats.jpg", left): approx_boxes(150, 120, 450, 320)
        }
        drag_mouse(page, 200, 200, 200, -30)
        assert read_checked_boxes(page, rows) == {("cats.jpg", left): []}
        page.keyboard.press("z")

        # A click starts no box, and typed corners add a box to a phrase that was not found.
        page.mouse.click(*to_screen_point(page, 700, 50))
        select_phrase(page, bus)
        page.mouse.click(*to_screen_point(page, 900, 400))
        for side, value in (("left", 1), ("top", 2), ("right", 30), ("bottom", 40)):
            page.get_by_role("spinbutton", name=side).fill(str(value))
        page.get_by_role("spinbutton", name="bottom").blur()
        expected = {
            ("cats.jpg", left): approx_boxes(150, 120, 450, 320),
            ("cats.jpg", bus): [(1, 2, 30, 40)],
        }
        assert read_checked_boxes(page, rows) == expected

        page.get_by_text("Why these boxes").click()
        select_phrase(page, left)
        expect(page.locator("#explanation")).to_contain_text("Locationleft")
        expect(page.locator("#word-attention tr > th:first-child")).to_contain_text(["left", "cat"])
        first_box = page.locator("#tags .candidate:not(.alternative)").bounding_box()
        assert (first_box["x"], first_box["y"]) == pytest.approx(
            to_screen_point(page, 150, 120), abs=5
        )
        page.get_by_text("Why these boxes").click()

        # "Not there" applies to the displayed image.
        page.keyboard.press("n")
        expect(page.locator("#name")).to_have_text("coffee.jpg")
        page.keyboard.press("x")
        assert read_checked_boxes(page, rows) == (expected := expected | {("coffee.jpg", left): []})

        dropped = tmp_path_factory.mktemp("dropped")
        (dropped / "notes.txt").write_text("text")
        drop_paths(page, dropped / "notes.txt")
        expect(page.get_by_role("alert")).to_have_text("notes.txt: not an image.")
        expect(page.locator("#image")).to_be_visible()

        # Uploads keep their names, and one with the name of another image does not replace it.
        (dropped / "trip/day 1").mkdir(parents=True)
        names = ["trip/a.pgm", "trip/day 1/a.pgm", "trip/.hidden.pgm", "cat.jpg"]
        for name in names:
            Image.new("L", (8, 8)).save(dropped / name)
        other_page = open_page(chromium, address)
        expect(other_page.get_by_label("Phrases to find")).to_have_value(f"{left}\n{bus}")
        drop_paths(other_page, dropped / "trip", dropped / "cat.jpg", dropped / "notes.txt")
        expect(other_page.get_by_role("alert")).to_contain_text("3 images added and 1 not: notes")
        expect(other_page.locator("#path")).to_have_text(str(directory / "images/trip/a.pgm"))
        assert (directory / "images/trip/day 1/a.pgm").exists()
        assert Image.open(directory / "images/cat.jpg").size == SIZES["cat.jpg"]
        other_page.keyboard.press("s")
        expect(other_page.locator("#progress")).to_have_text("1 of 5 checked, 1 skipped")

    # Without a server the change stays queued, and survives a reload.
    drag_mouse(page, 50, 60, 200, 300)
    expect(page.locator("#save-status")).to_contain_text("Not saved yet")
    page.goto("about:blank")
    with run_server(directory, *arguments, port=address.rpartition(":")[2]):
        page.goto(address)
        assert read_checked_boxes(wait_until_ready(page), rows) == expected | {
            ("coffee.jpg", bus): approx_boxes(50, 60, 200, 300)
        }
        page.keyboard.press("z")
        assert read_checked_boxes(page, rows) == expected

        # A browser that has stored nothing finds the job as it was.
        page = open_page(chromium, address)
        expect(page.get_by_label("Phrases to find")).to_have_value(f"{left}\n{bus}")
        expect(page.locator("#progress")).to_have_text("1 of 5 checked, 1 skipped")
    assert {row["image"] for row in parse(rows.read_text())} == {
        "images/cats.jpg",
        "images/coffee.jpg",
    }
    ppgn_cli("data", "check", rows)


def test_desktop_and_touch_clients_get_rows_by_ascending_confidence(chromium, directory):
    scores = {"cats.jpg": 0.9, "coffee.jpg": 0.3, "cat.jpg": 0.6}
    input_rows = [
        {"image": f"images/{name}", "phrase": "cat", "box": [20, 20, 200, 200], "scores": [score], "model_labelled": True, "id": 7}
        for name, score in scores.items()
    ]  # fmt: skip
    duplicate = {
        "image": "images/cat.jpg",
        "phrase": "The Dog",
        "box": None,
    }  # 0.1 saved a row twice
    rows = write_rows(
        directory / "rows.jsonl",
        [*input_rows, duplicate | {"box": [1, 1, 9, 9]}, duplicate, {"note": "user data"}],
    )
    with run_server(directory, rows, "-o", rows, *FAST) as address:
        page = open_page(chromium, address)
        expect(page.locator("#tags")).to_have_text("cat 30%?")
        wait_until_prefetched(page)
        page.context.set_offline(True)  # the next image is prefetched
        page.keyboard.press("a")
        expect(page.locator("#name")).to_have_text("cat.jpg")
        expect(page.locator("#phrases")).to_contain_text("The DogChecked: not in the image")
        page.context.set_offline(False)
        wait_until_idle(page)

        phone = open_page(chromium, address, **PHONE)
        assert get_image_name(phone) == "cats.jpg"
        phone.get_by_role("button", name="Next").tap()
        expect(phone.locator("#name")).to_have_text("cat.jpg")
        wait_until_idle(phone)
        points = (200, 200), (250, 230), (300, 260)
        drag_finger(phone, *(to_screen_point(phone, *point) for point in points))
        expect(phone.locator("#phrases")).to_contain_text("catChecked: 1 box")
        wait_until_idle(phone)
        phone.get_by_text("Why these boxes").click()  # a tap just after a drag may be ignored
        expect(phone.locator("#box-scores")).to_be_visible()
        assert phone.evaluate("document.documentElement.scrollWidth") == 390

        drag_mouse(page, 250, 30, 400, 100)
        expect(page.get_by_role("alert")).to_contain_text("Someone else has changed “cat”")
        assert float(page.get_by_role("spinbutton", name="right").input_value()) == pytest.approx(
            300, abs=5
        )
    cats, coffee, cat, *other_rows = parse(rows.read_text())
    assert cats == input_rows[0] and coffee == {
        key: input_rows[1][key] for key in input_rows[1].keys() - {"model_labelled"}
    }
    assert [cat.pop("box")] == approx_boxes(20, 20, 300, 260) and cat == {
        "image": "images/cat.jpg",
        "phrase": "cat",
        "id": 7,
    }
    assert other_rows == [duplicate | {"box": [1, 1, 9, 9]}, duplicate, {"note": "user data"}]


def test_random_action_sequence(chromium, directory):
    rng, rows, phrases = random.Random(3), directory / "out" / "rows.jsonl", ["cat", "cup"]
    with run_server(directory, "images", "-o", rows, "-p", "cat", "-p", "cup", *FAST) as address:
        page, history = open_page(chromium, address), [{}]
        for _ in range(30):
            action = rng.choice(
                ["draw", "draw", "x", "a", "z", "z", "n", "b", "phrase", "reload", "restore"]
            )
            phrase, name = rng.choice(phrases), get_image_name(page)
            expected = dict(history[-1])
            select_phrase(page, phrase)
            if action == "draw":
                page.keyboard.press("Delete")
                if (after_delete := read_checked_boxes(page, rows)) != expected:
                    assert after_delete == expected | {(name, phrase): []}
                    history.append(after_delete)
                box = (*(rng.randint(5, 100) for _ in "xy"), *(rng.randint(150, 290) for _ in "xy"))
                drag_mouse(page, *box)
                expected[name, phrase] = approx_boxes(*box)
            elif action == "reload":
                page.reload()
                assert get_image_name(wait_until_ready(page)) == name
            elif action == "restore" and expected.pop((name, phrase), None) is not None:
                page.get_by_role("button", name="Use the suggestion").click()
                expect(page.get_by_role("button", name="Use the suggestion")).to_be_disabled()
            elif action == "a":
                for other_phrase in phrases:
                    select_phrase(page, other_phrase)
                    corners = [
                        field.input_value() for field in page.get_by_role("spinbutton").all()
                    ]
                    expected[name, other_phrase] = (
                        [tuple(map(float, corners))] if all(corners) else []
                    )
            elif action == "x":
                expected[name, phrase] = []
            elif action == "z":
                history = history[:-1] or history
                expected = history[-1]
            if len(action) == 1:
                page.keyboard.press(action)
            assert (actual := read_checked_boxes(page, rows)) == expected, action
            history += [actual] * (actual != history[-1])
        assert len(history) > 3

        # Every match adds to a checked phrase's box, and saves nothing until it is accepted.
        rows.unlink()
        page = open_page(chromium, address)
        page.get_by_role("tab", name="Overview").click()
        page.get_by_role("button", name="cats.jpg").click()
        wait_until_idle(page)
        drag_mouse(page, 60, 90, 410, 330)
        checked = read_checked_boxes(page, rows)
        page.get_by_text("Why these boxes").click()
        page.get_by_label("Every match").check()
        expect(page.locator("#phrases")).to_contain_text("catTo check: 2 boxes. Your checked")
        expect(page.locator("#tags .candidate")).to_have_text(["1", "2"])
        expect(page.locator("#box-scores tr > th:first-child")).to_have_text(["Box", "1", "2"])
        page.get_by_label("Every match").uncheck()
        expect(page.locator("#phrases")).to_contain_text("catChecked: 1 box")
        assert read_checked_boxes(page, rows) == checked
        page.get_by_label("Every match").check()
        page.get_by_label("Masks").check()
        wait_until_idle(page)
        expect(page.locator("#masks polygon")).to_have_count(2)
        page.keyboard.press("a")
        left, right = sorted(read_checked_boxes(page, rows)["cats.jpg", "cat"])
        assert [left] == checked["cats.jpg", "cat"] and iou(right, RIGHT_CAT) > 0.5
        saved = json.loads(rows.read_text().splitlines()[0])
        assert (
            saved["all"]
            and len(saved["masks"]) == 2
            and saved["image"] == str(directory / "images/cats.jpg")
        )


def test_no_action_changes_a_row_that_is_not_shown_and_a_broken_image_can_be_skipped(
    chromium, directory
):
    (directory / "images/broken.jpg").write_bytes(
        (directory / "images/cat.jpg").read_bytes()[:9000]
    )
    scores = {"cats.jpg": 0.1, "broken.jpg": 0.2, "coffee.jpg": 0.3, "cat.jpg": 0.4}
    input_rows = [
        {"image": f"images/{name}", "phrase": "cat", "box": [20, 20, 200, 200], "scores": [score], "model_labelled": True}
        for name, score in scores.items()
    ]  # fmt: skip
    rows = write_rows(directory / "rows.jsonl", input_rows)
    with run_server(directory, rows, "-o", rows, *FAST) as address:
        page = open_page(chromium, address)
        drag_mouse(page, 250, 30, 400, 100)
        assert read_checked_boxes(page, rows) == {
            ("cats.jpg", "cat"): approx_boxes(250, 30, 400, 100)
        }
        page.get_by_role("button", name="Use the suggestion").click()
        expect(page.locator("#tags")).to_have_text("cat 10%?")
        wait_until_idle(page)
        assert parse(rows.read_text()) == input_rows

        page.keyboard.press("n")
        expect(page.locator("#empty")).to_contain_text("broken.jpg: image file is truncated")
        page.keyboard.press("x")
        wait_until_idle(page)
        assert parse(rows.read_text()) == input_rows

        page.keyboard.press("n")
        expect(page.locator("#name")).to_have_text("coffee.jpg")
        wait_until_prefetched(page)
        page.get_by_role("button", name="Accept").dblclick(delay=60)
        expect(page.locator("#name")).to_have_text("cat.jpg")
        assert list(read_checked_boxes(page, rows)) == [("coffee.jpg", "cat")]

        for key, next_name in (("a", "cats.jpg"), ("a", "broken.jpg"), ("s", "broken.jpg")):
            page.keyboard.press(key)
            expect(page.locator("#name")).to_have_text(next_name)
            wait_until_idle(page)
        expect(page.locator("#progress")).to_have_text("Finished: 3 of 4 checked, 1 skipped")
        page.keyboard.press("z")
        expect(page.locator("#progress")).to_have_text("3 of 4 checked")
        assert parse(rows.read_text())[1] == input_rows[1]
