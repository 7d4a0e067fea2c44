import gzip
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tokenizers

from fnlab.data.text import corpus as text, files as text_files
from fnlab.data.text.corpus import load_text
from fnlab.data.text.tokenizer import IdTokenizer

TEXT = "".join(f"Line {n}:  the café is {n * n} steps from 東京.\n\n" for n in range(100))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(text_files, "PIECE", 50)
    monkeypatch.setattr(text, "BATCH", 200)


def test_a_file_is_its_bytes(write, small_pieces):
    corpus = load_text(write("é a.txt", TEXT))
    assert isinstance(corpus.tokens, np.memmap)
    assert corpus.tokens.tobytes() == TEXT.encode()
    assert corpus.documents == 1
    train, val = corpus.split(8)
    assert len(train) == int(0.9 * len(corpus.tokens))
    assert train.tobytes() + val.tobytes() == TEXT.encode()


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_mark_and_line_endings_change_nothing(write, small_pieces, newline):
    saved = write("saved.txt", "\ufeff" + TEXT.replace("\n", newline))
    assert load_text(saved).digest == load_text(write("clean.txt", TEXT)).digest


def test_the_cache_is_used_until_the_file_changes(write, monkeypatch):
    first = load_text(path := write("a.txt", "one"))
    with monkeypatch.context() as patch:
        patch.delattr(text_files, "read_pieces")
        assert load_text(path).digest == first.digest
    assert load_text(write("a.txt", "other")).digest != first.digest


def test_a_folder(write, tmp_path, caplog):
    write("b/z.md", "two")
    write("a.txt", "one")
    write("c.jsonl", '{"text": "three"}\n{"text": "four"}')
    for name, content in {".hidden": "x", ".git/x": "x", "b/empty": "", "p.png": b"\x89\0"}.items():
        write(name, content)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    for _ in ("cold", "warm"):
        caplog.clear()
        corpus = load_text(tmp_path)
        assert corpus.tokens.tobytes() == b"one\xfftwo\xffthree\xfffour"
        assert corpus.documents == 4
        assert "skipped p.png" in caplog.text


def test_a_folder_without_text(write, tmp_path):
    write("README.md", "About")
    write("a.pdf", "\0")
    with pytest.raises(ValueError, match=r"no UTF-8 text, tables or token arrays, but only a\.pdf"):
        load_text(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("parquet", pd.DataFrame.to_parquet),
        ("csv.xz", pd.DataFrame.to_csv),
        ("json", lambda rows, path: rows.to_json(path, orient="records")),
        ("jsonl.gz", lambda rows, path: rows.to_json(path, orient="records", lines=True)),
    ],
)
def test_shards_are_read_by_rows_and_keep_their_splits(write, tmp_path, suffix, save):
    for name in ("README.md", "LICENSE", "dataset_infos.json"):
        write(name, '{"text": "About"}')
    shards = {"train-0": ["one", 'a "b",\nc'], "train-1": ["two"], "valid": ["val"], "test": ["no"]}
    for name, texts in shards.items():
        save(pd.DataFrame({"id": 7, "body": texts}), tmp_path / f"{name}.{suffix}")
    with pytest.raises(ValueError, match=r"no field 'text'; set text_field .*'body'"):
        load_text(tmp_path)
    train, val = load_text(tmp_path, text_field="body").split(2)
    assert (train.tobytes(), val.tobytes()) == (b'one\xffa "b",\nc\xfftwo', b"val")


def test_a_title_above_a_single_column_is_skipped(write):
    assert load_text(write("a.csv", "My notes\n\nText\none\n")).tokens.tobytes() == b"one"


def test_prose_keeps_its_readme_and_its_other_files(write, tmp_path):
    write("README.md", "one")
    write("a.txt.gz", gzip.compress(b"two"))
    write("package.json", '{"a": 1}')
    assert load_text(tmp_path).tokens.tobytes() == b'one\xfftwo\xff{"a": 1}'


def test_earlier_runs_keep_their_text(write, tmp_path):
    for name in ("README.md", "a.json", "train.jsonl", "val.jsonl"):
        write(name, '"x"')
    write("z.gz", gzip.compress(b"two"))
    assert load_text(tmp_path, legacy=True).tokens.tobytes() == b'"x"\xff"x"\xffx\xffx'


def test_json_lines_as_people_save_them(write):
    rows = ['\ufeff{"Text": "a\\r\\nb"}', "", '{"text": null}', '{"text": " "}', '"c\u2028"', " "]
    corpus = load_text(write("a.JSONL", "\r\n".join(rows)))
    assert corpus.tokens.tobytes() == b"a\nb\xff" + "c\u2028".encode()
    assert load_text(write("b.txt", '{"body": "x"}'), text_field="Body").tokens.tobytes() == b"x"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"ok\n" * 40 + b"caf\xe9", "a.txt, line 41: not UTF-8"),
        ("a.txt", "hi".encode("utf-16-le"), "has a NUL"),
        ("a.jsonl", b'"a"\n"\xe9"', "line 2: not UTF-8"),
        ("a.jsonl", '"a"\n\n{"text": ', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", '{"body": "x"}', "line 1: no field 'text'.*'body'"),
        ("a.jsonl", '{"text": [1]}', "line 1: 'text' should be a string"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"id": "a", "messages": [{}]}', "line 1: these rows are chats"),
        ("a.txt.gz", "plain", "cannot read .*Not a gzipped file"),
    ],
)
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_bad_files(write, small_pieces, name, content, message, tokenizer):
    with pytest.raises(ValueError, match=message):
        load_text(write(name, content), tokenizer=tokenizer)


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"text":', "}")])
def test_deeply_nested_json_is_refused(write, start, end):
    row = '{"text":' + start * 100_000 + '"x"' + end * 100_000 + "}"
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: it is nested too deeply$"):
        load_text(write("a.jsonl", f'"fine"\n{row}'))


def test_bad_options(write, tmp_path):
    path = write("a.txt", TEXT)
    with pytest.raises(ValueError, match="no such file or folder"):
        load_text(tmp_path / "absent")
    with pytest.raises(ValueError, match="use tokenizer bpe"):
        load_text(path, vocab_size=1000)
    with pytest.raises(ValueError, match="at least 257"):
        load_text(path, tokenizer="bpe", vocab_size=100)
    with pytest.raises(ValueError, match="cannot read text"):
        load_text(path, tokenizer=IdTokenizer(300))


@pytest.mark.parametrize(("size", "state"), [(0, "empty"), (1, "too short"), (640, "too short")])
def test_too_little_text_names_a_size_that_is_enough(write, size, state):
    with pytest.raises(ValueError, match=f"a.txt is {state}: it has {size} bytes.* about 650"):
        load_text(write("a.txt", "x" * size)).split(64)
    load_text(write("a.txt", "x" * 650)).split(64)


def test_separate_validation(write):
    corpus, val = load_text(write("a.txt", TEXT)), load_text(write("b.txt", "abc"))
    assert [len(part) for part in corpus.split(64, val)] == [len(TEXT.encode()), 3]
    with pytest.raises(ValueError, match=r"b\.txt is too short.* at least 65"):
        val.split(64, corpus)
    with pytest.raises(ValueError, match=r"c\.txt is empty"):
        corpus.split(64, load_text(write("c.txt", "")))
    with pytest.raises(ValueError, match="with the tokenizer of"):
        corpus.split(64, load_text(write("d.txt", TEXT), tokenizer="bpe"))


def test_bpe_in_pieces_equals_bpe_of_the_whole(write, small_pieces):
    corpus = load_text(write("a.txt", TEXT), tokenizer="bpe", vocab_size=300)
    assert corpus.tokens.dtype == np.uint16
    assert corpus.tokens.tolist() == corpus.tokenizer.encode(TEXT)
    assert load_text(write("b.txt", TEXT), tokenizer=corpus.tokenizer).digest == corpus.digest


def test_bpe_never_sees_the_validation_text(write, small_pieces):
    rows = ["abc " * 224 + "end", "z" * 100]
    corpus = load_text(write("a.jsonl", "\n".join(map(json.dumps, rows))), tokenizer="bpe")
    assert corpus.documents == 2
    assert len(corpus.tokenizer.encode(" abc")) == 1
    assert corpus.split(8)[1].tolist() == corpus.tokenizer.encode("z") * 100


def test_without_a_separator_documents_meet_at_a_blank_line(write, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "\n": 1}, []))
    backend.save(str(tmp_path / "tokenizer.json"))
    corpus = load_text(write("a.jsonl", '"a"\n"aa"'), tokenizer=str(tmp_path))
    assert corpus.tokenizer.separator is None
    assert corpus.tokens.tolist() == [0, 1, 1, 0, 0]


def test_builtin_text_does_not_validate_on_what_it_trains_on():
    corpus = load_text(None)
    train, val = (part.tobytes() for part in corpus.split(2048))
    assert corpus.documents > 30
    assert not any(part in train for part in val.split(b"\n\n") if len(part) > 200)


def test_memory_does_not_follow_the_file(write):
    path = write("a.txt", b"no line ends here " * 1_000_000)
    tracemalloc.start()
    load_text(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8_000_000


def test_text_files_that_are_named_as_splits(write, tmp_path):
    for name in ("README.md", "wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"):
        write(name, name)
    corpus = load_text(tmp_path)
    assert corpus.tokens.tobytes() == b"wiki.train.raw"
    assert corpus.held_out.tokens.tobytes() == b"wiki.valid.raw"


def test_scripts_beside_shards_are_skipped_but_code_is_read(write, tmp_path):
    write("train.py", "one")
    write("test.py", "two")
    assert load_text(tmp_path).tokens.tobytes() == b"two\xffone"
    pd.DataFrame({"content": ["rows"]}).to_parquet(tmp_path / "0.parquet")
    with pytest.raises(ValueError, match=r"set text_field .*'content'"):
        load_text(tmp_path)
    assert load_text(tmp_path, text_field="content").tokens.tobytes() == b"rows"
