import re
from html.parser import HTMLParser

from moetune._output.html import Run
from moetune._output.text import served_by
from tests.samples import against, result, with_plugin, write_json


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
    times = page.partition("Microseconds")[2]
    before, after, roofline = (
        float(re.search(f'<g class="{name}"><polyline points="[^,]+,([0-9.]+)', times)[1])
        for name in ("before", "after", "roofline")
    )
    assert before < after < roofline  # from the top of the plot


def test_another_file_is_refused(moetune, tmp_path):
    done = moetune("report", write_json(tmp_path / "other.json", {"a": 1}))
    assert done.returncode == 2
    assert "is not a result of moetune" in done.stderr


def test_each_range_of_tokens_is_named_with_what_serves_it():
    def ranges(tuned):
        (table,) = tuned.tables_of(Run.of(tuned).setup)
        return served_by(tuned.shapes[0], table).rows

    own = "VLLM_CUTLASS, the server's own"
    assert ranges(with_plugin(against(0.5, 0.5))) == [
        ("1 to 4", own, "not timed"),
        ("5 to 12", "moetune's decode kernel", "2.00x"),
        ("13 and more", own, "1.00x"),
    ]
    assert ranges(against(2, 1.5)) == [
        ("1 and more", "Triton, with the tuned files", "1.50x to 2.00x")
    ]
