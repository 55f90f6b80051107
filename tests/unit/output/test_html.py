import re
from html.parser import HTMLParser

from tests.samples import result, write_json


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.seen = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.seen.append((tag, dict(attributes)))


def test_the_page_stands_alone_and_keeps_text_as_text(moetune, tmp_path):
    run = result(device="<script>alert(1)", replay=True)
    (part,) = run.shapes
    rows = (part.rows[0], part.rows[0].model_copy(update={"tokens": 64, "floor_us": 50}))
    run.model_copy(update={"shapes": (part.model_copy(update={"rows": rows}),)}).write(tmp_path)
    assert moetune("report", tmp_path).returncode == 0
    page = (tmp_path / "report.html").read_text()
    tags = Tags(page).seen
    assert not [tag for tag, more in tags if tag == "script" or more.keys() & {"src", "href"}]
    assert "REPLAY" in page
    assert "1.250x" in page
    before, after, roofline = (
        float(re.search(f'<g class="{name}"><polyline points="[^,]+,([0-9.]+)', page)[1])
        for name in ("before", "after", "roofline")
    )
    assert before < after < roofline  # from the top of the plot


def test_another_file_is_refused(moetune, tmp_path):
    done = moetune("report", write_json(tmp_path / "other.json", {"a": 1}))
    assert done.returncode == 2
    assert "is not a result of moetune" in done.stderr
