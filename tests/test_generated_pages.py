from tests.generated_pages import pages


def test_the_pages_that_are_written_from_the_code_are_current():
    assert [path.name for path, text in pages().items() if path.read_text("utf-8") != text] == [], (
        "make pages"
    )
