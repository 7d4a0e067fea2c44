"""Images that are packed into shards: Hugging Face's Parquet files, and WebDataset's tars."""

import json
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from fnlab.data.cache import prepared
from fnlab.data.folders import walk
from fnlab.data.images.caption_tables import caption_columns, caption_texts
from fnlab.data.images.captions import IMAGE_SUFFIXES, find_images
from fnlab.data.images.files import PackedImage
from fnlab.data.shards import split_of
from fnlab.data.tables import format_suffix, natural_key, read_rows
from fnlab.data.tables.files import PARQUET, naming_errors

TARS = (".tar", ".tgz")
MAX_ILLUSTRATIONS = 10  # So few image files beside shards belong to a README.


def find_shards(folder: Path) -> list[Path]:
    """The shards of a data set, in natural order. There are none if it consists of image files."""
    if not folder.is_dir():
        return [folder] if folder.is_file() and is_shard(folder) else []
    files, pictures = list[Path](), 0
    for parent, names in walk(folder):
        pictures += sum(name.lower().endswith(IMAGE_SUFFIXES) for name in names)
        if pictures > MAX_ILLUSTRATIONS:
            return []
        files += (parent / name for name in names)
    return sorted(filter(is_shard, files), key=natural_key)


def is_shard(path: Path) -> bool:
    suffix = format_suffix(path)
    return suffix in TARS or (suffix in PARQUET and bool(_parquet_layout(path)[0]))


def read_shard(path: Path) -> Iterator[tuple[PackedImage, list[str]]]:
    """Each image with its captions."""
    return _tar_images(path) if format_suffix(path) in TARS else _parquet_images(path)


def unpack_splits(shard: Path) -> Path | None:
    """The content of a tar, unpacked into the cache, if it has a folder named for training."""

    def build(entry: Path) -> None:
        with _open_tar(shard) as archive:
            if any(split_of(Path(name).parent) == "train" for name in archive.getnames()):
                archive.extractall(entry / "files", filter="data")

    if format_suffix(shard) not in TARS or split_of(shard.name):
        return None
    return next(prepared("unpacked", [shard], build).glob("files"), None)


@contextmanager
def _open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as archive:
            yield archive
    except (tarfile.TarError, OSError, EOFError) as error:
        raise ValueError(f"cannot unpack {path}: {str(error).splitlines()[0]}") from None


def _tar_images(path: Path) -> Iterator[tuple[PackedImage, list[str]]]:
    """A tar is read as the folder that it holds, which is unpacked into a temporary one."""
    with TemporaryDirectory() as folder:
        with _open_tar(path) as archive:
            archive.extractall(folder, filter="data")
        try:
            images = find_images(folder)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, str(path))) from None
        for file, captions in images.items():
            yield PackedImage(str(path / file.relative_to(folder)), file.read_bytes()), captions


def _parquet_images(path: Path) -> Iterator[tuple[PackedImage, list[str]]]:
    column, class_names = _parquet_layout(path)
    chosen = None
    for line, row in read_rows(path):
        image, place = row.pop(column), f"{path}, row {line}"
        if image is None and str(row.get("status")).startswith("failed"):
            continue  # img2dataset keeps a row for each address that it could not download.
        if not (data := image.get("bytes") if isinstance(image, dict) else image):
            raise ValueError(f"{place}: {column!r} does not hold the bytes of an image")
        for name, names in class_names.items():  # A test set may have -1 for a hidden label.
            row[name] = names[int(row[name])] if row[name] in range(len(names)) else None
        if chosen is None:
            chosen = caption_columns(path, [row], list(class_names))
        captions = [text for name in chosen for text in caption_texts(row[name])]
        yield PackedImage(place, data), captions or [""]


def _parquet_layout(path: Path) -> tuple[str, dict[str, list[str]]]:
    """The first column of bytes, if there is one, and the names of each column's class labels."""
    with naming_errors(path):
        schema = pq.read_schema(path)
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = info.get("features", {}).items()
    kinds = {field.name: [field.type, *(x.type for x in field.flatten())] for field in schema}
    columns = (name for name in kinds if {pa.binary(), pa.large_binary()} & set(kinds[name]))
    return next(columns, ""), {name: x["names"] for name, x in features if "names" in x}
