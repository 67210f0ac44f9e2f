import codecs
import gzip
import io
import zipfile

import pytest
from PIL import Image

import explorer as ex
from explorer import reader
from explorer.cli import main
from explorer.rows import read_rows
from tests import tiny

WESTERN = "“Déjà vu,” said the café’s owner – it costs €5.\nA naïve façade, señor.\n" * 3
CHINESE = "今天天气很好，我们一起去公园散步。\n河边有很多人在钓鱼，孩子们在草地上玩。\n" * 3


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding", "mark", "guess"),
    [
        (WESTERN, "utf-8", b"", ""),
        (WESTERN, "utf-8", codecs.BOM_UTF8, ""),
        (CHINESE, "utf-16-le", codecs.BOM_UTF16_LE, ""),
        (WESTERN, "utf-16-be", codecs.BOM_UTF16_BE, ""),
        (WESTERN, "utf-32-le", codecs.BOM_UTF32_LE, ""),
        (WESTERN, "cp1252", b"", "windows-1252"),
        ("It was a naïve plan.\n", "cp1252", b"", "windows-1252"),
        ("We met at the café", "cp1252", b"", "read as"),
        pytest.param("Plain words.\n" * 20_000 + WESTERN, "cp1252", b"", "1252", id="late accent"),
        ("Good morning, Señor.", "cp1252", b"", "windows-1252"),
        ("¿Qué tal, Señor?\n", "cp1252", b"", "windows-1252"),
        ("It costs £5.", "cp1252", b"", "windows-1252"),
        ("Dzień dobry, jak się pan ma? Wszystko w porządku.", "cp1250", b"", "windows-1250"),
        ("今日は天気がいいので、公園へ散歩に行きます。\n", "shift_jis", b"", "read as"),
        ('<meta charset="latin1"> Señor', "utf-8", b"", ""),
        ("Grüße aus Köln, schön daß du da bist.", "cp1252", b"", "windows-1252"),
        ("Plain words. " * 500 + "é 🙂", "utf-8", b"", ""),
        ("x ~{ab~} y", "utf-8", b"", ""),
        ("\x1b[1mBold\x1b[0m", "utf-8", b"", ""),
        ("BMW opened a café in München.", "utf-8", b"", ""),
        (CHINESE, "gb18030", b"", "gb18030"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy.", "cp1250", b"", "windows-1250"),
        ("今天天气很好 🙂\n", "gb18030", b"", "gb18030"),
        ("Сегодня хорошая погода, и мы идём гулять в парк.\n" * 3, "cp1251", b"", "1251"),
    ],
)
def test_every_spelling_of_a_text_reads_the_same(text, encoding, mark, guess, line_end):
    decoded = reader.decode(mark + text.replace("\n", line_end).encode(encoding), "a.txt")
    assert decoded.text == text
    assert guess in decoded.note.replace("iso-8859-1,", "windows-1252,")  # which includes it
    assert bool(decoded.note) == bool(guess)


def test_a_byte_order_mark_does_not_become_the_first_sink(tmp_path):
    (tmp_path / "a.txt").write_text("The end", encoding="utf-8-sig")
    assert (
        tiny.run(tiny.speaker(), ex.Sink(), ex.read_text(tmp_path / "a.txt")).trace[0].text == "The"
    )


def test_a_guess_is_announced(tmp_path):
    (tmp_path / "a.txt").write_text(WESTERN, encoding="cp1252")
    with pytest.warns(UserWarning, match="windows-1252"):
        assert ex.read_text(tmp_path / "a.txt") == WESTERN


def test_a_named_encoding_overrules_the_guess(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text(WESTERN, encoding="mac-roman")
    assert ex.read_text(path, encoding="mac-roman") == WESTERN
    with pytest.raises(ValueError, match="encoding must be one such as"):
        ex.read_text(path, encoding="roman")
    assert main(["sweep", str(path), "--encoding", "utf-8"]) == 2
    assert "a.txt, line 1: this is damaged, or not utf-8 text" in capsys.readouterr().err


def word_file():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("[Content_Types].xml", "_rels/.rels", "word/document.xml"):
            archive.writestr(name, "<xml/>")
    return file.getvalue()


def picture():
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b" \r\n\t ", "is empty, or holds only spaces"),
        (codecs.BOM_UTF8, "is empty"),
        (b"%PDF-1.7\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "is a PDF"),
        (word_file(), "is a Word document"),
        (picture(), "image/png"),
        (bytes(range(256)) * 9, "binary file"),
        (CHINESE.encode()[:-3], "line 6: this is damaged"),
        (CHINESE.encode("utf-16")[:-1], "this is damaged"),
        (WESTERN.encode("utf-16-le"), "binary file"),
        (gzip.compress(WESTERN.encode())[:-20], "is damaged, and cannot be read"),
        (gzip.compress(b"a" * (reader.TEXT_LIMIT + 1)), r"holds more than .* 10\.0 MB"),
        (b"a" * (reader.TEXT_LIMIT + 1_000_000), r"has 11\.0 MB, and the limit is 10\.0 MB"),
        (b"a" * (reader.TEXT_LIMIT + 1), "has 10,000,001 bytes, and the limit is 10,000,000"),
    ],
    ids=range(14),
)
def test_what_is_not_a_text_is_refused_for_what_it_is(tmp_path, data, words):
    (tmp_path / "upload").write_bytes(data)
    with pytest.raises(ValueError, match=f"upload.*{words}"):
        ex.read_text(tmp_path / "upload")


@pytest.mark.parametrize("text", ["BMW makes cars.", "MZ is a code.", "ID3 tags hold titles."])
def test_a_text_may_begin_like_a_binary_format(text):
    assert reader.decode(text.encode(), "a.txt").text == text


def test_too_long_a_string_is_refused_before_tokenizing(monkeypatch):
    stream = ex.Stream(tiny.speaker())
    monkeypatch.setattr(stream.model.vocabulary, "tokenizer", pytest.fail)
    with pytest.raises(ValueError, match="the limit is 10,000,000"):
        stream.feed("a" * (reader.TEXT_LIMIT + 1))


def test_json_lines(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"a": "x\u2028y"}\r\n\r\n  \r\n{"a": 2}\r\n', encoding="utf-8-sig")
    assert list(read_rows(path)) == [("line 1", {"a": "x\u2028y"}), ("line 4", {"a": 2})]
    path.write_text('{"a": 1}\n\n{"a": \n')
    with pytest.raises(ValueError, match=r"rows\.jsonl, line 3: not valid JSON"):
        list(read_rows(path))


@pytest.mark.parametrize("plain_rows", [0, 1100], ids=["short", "late accent"])
def test_json_is_utf_8_unless_its_encoding_is_named(tmp_path, plain_rows):
    data = b'{"text": "%s"}\n' % (b"a" * 1000) * plain_rows + '\n{"text": "Señor"}\n'.encode(
        "cp1252"
    )
    (path := tmp_path / "rows.jsonl").write_bytes(data)
    for read in (
        lambda: list(read_rows(path)),
        lambda: reader.read_json(path),
        lambda: reader.decode(data, "rows.jsonl"),  # as the page's uploads are
    ):
        with pytest.raises(ValueError, match=f"rows.jsonl, line {plain_rows + 2}: .*`encoding`"):
            read()
    assert list(read_rows(path, "cp1252"))[-1][1] == {"text": "Señor"}


def test_json_lines_in_utf_16(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"text": "Señor"}\n', "utf-16")
    assert list(read_rows(path)) == [("line 1", {"text": "Señor"})]


def test_json_that_is_nested_without_end_is_refused(tmp_path):
    (path := tmp_path / "deep.json").write_text("[" * 100_000)
    for read in (reader.read_json, lambda path: list(read_rows(path))):
        with pytest.raises(ValueError, match=r"deep\.json, line 1: its JSON is nested too deeply"):
            read(path)
