from clmlc.text import text_table


def test_a_table_lines_up_and_keeps_names_as_text():
    rows = [
        ("", "name", "ms"),
        ("!", "[red]a :smile:", "12.5"),
        ("", "日本語", ""),
        ("", "\x1b\n", "1"),
    ]
    assert text_table(rows, "<<>").splitlines() == [
        "   name              ms",
        "!  [red]a :smile:  12.5",
        "   日本語",
        "   '\\x1b\\n'           1",
    ]


def test_a_long_cell_is_neither_wrapped_nor_cut(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "word " * 100 + "end"
    assert text_table([("a", long)], "<<") == f"a  {long}"
