import pytest

from fnlab.data.images.captions import find_images


def read(folder, suffix, content, is_faulty=False):
    path = folder / f"metadata.{suffix}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    (folder / "x").mkdir()
    for name in ("a.png", "b.png") if is_faulty else ("x/a.png", "b.png"):
        (folder / name).touch()
    images = reversed(find_images(folder).items())
    return [(path.relative_to(folder).as_posix(), text) for path, (text,) in images]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", 'file_name,text\nx/a.png,"café, red"\nb.png,7\n'),
        ("csv", '\ufefffile_name,text\r\nx\\a.png,"café, red"\r\nb.png,7'),
        ("csv", "sep=;\nMy pictures\n\nFile Name;Caption;\nx/a.png;café, red;\n;;\nb.png;7;\n"),
        ("csv", 'file_name,feature\nx/a.png,"café, red"\nb.png,7'.encode("utf-16")),
        ("csv", 'x/a.png,"café, red"\nb.png,7'),
        ("csv", "prompt\timage\ncafé, red\tx/a.png\n7\tb.png\n"),
        ("csv", "file;size (w,h,c);text\nx/a.png;1,2,3;café, red\nb.png;;7\n"),
        ("csv", ',"label", "path", "text"\n0,cat, "x/a.png", "café, red" \n1,dog,b.png,7\n'),
        ("jsonl", '{"file_name": "x/a.png", "text": "café, red"}\n{"file": "b.png", "label": 7}'),
        (
            "jsonl",
            '\ufeff{"fileName": "x/a.png", "Text": ["café, red"]}\r\n\r\n'
            ' {"image": "b.png", "caption": "7"}\r\n',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, suffix, content):
    assert read(tmp_path, suffix, content) == [("x/a.png", "café, red"), ("b.png", "7")]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "file,text\na.png,a cat, asleep\n", "line 2 has more cells than the header"),
        ("csv", "file,text,\na.png,a cat, asleep\n", "line 2 has more cells than the header"),
        ("csv", 'file,text\na.png,"cat\nb.png,dog\n', "line 2: a quote is not closed"),
        ("csv", 'title\nfile,text\na.png,"a\ncat"\nb.png\n', "line 5: b.png has no caption"),
        ("csv", "file,text\n,cat\n", "line 2: there is no image ''"),
        ("csv", "file,text\na.png,café".encode("cp1252"), "save it as UTF-8"),
        ("jsonl", '\n{"file": "a.png",}', "line 2: not JSON"),
        ("jsonl", '[\n{"file": "a.png", "text": "cat"}\n]', "line 1: not JSON"),
        ("jsonl", '{"file": "a.png", "text": NaN}', "a.png has no caption"),
        ("jsonl", '{"file": "a.png", "text": []}', "a.png has no caption"),
        ("jsonl", '{"file": "a.png"}', "lists no images with captions"),
    ],
)
def test_faults_are_named(tmp_path, suffix, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, suffix, content, is_faulty=True)


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"text":', "}")])
def test_deeply_nested_json_is_refused(tmp_path, start, end):
    row = '{"file": "a.png", "text":' + start * 100_000 + '"x"' + end * 100_000 + "}"
    with pytest.raises(ValueError, match=r"metadata\.jsonl, line 2: it is nested too deeply$"):
        read(tmp_path, "jsonl", f"\n{row}")
