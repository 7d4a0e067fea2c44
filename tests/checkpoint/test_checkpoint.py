import random
import struct
import sys
from collections import OrderedDict, defaultdict, namedtuple
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
import optree
import pytest
import torch
from xxhash import xxh3_64_digest

from fnlab.checkpoint import files as checkpoint
from fnlab.checkpoint.files import CheckpointError, load, save

DTYPES = sorted(
    {x for x in vars(torch).values() if isinstance(x, torch.dtype) and "torch.q" not in str(x)},
    key=str,
)
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


class Moments(NamedTuple):
    mu: object
    nu: object


class Guarded(namedtuple("Guarded", "x")):
    def __new__(cls, x):
        raise AssertionError("loading ran a constructor")


def format_1_tree():
    return {
        "params": OrderedDict(w=torch.arange(6.0).reshape(2, 3), b=torch.tensor([1.5]).bfloat16()),
        "state": (torch.tensor(7), [torch.tensor([True, False])], {3: None}),
        "numpy": [np.arange(3, dtype=np.int16), np.float32(0.5)],
        "python": [True, -(2**70), 0.1, "é", "\udcff", b"\x00\xff"],
    }


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(got, expected, strict=True):
            assert_same(a, b)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(got, expected, strict=True)
    else:
        assert repr(got) == repr(expected)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "é x.msgpack"


@pytest.fixture
def round_trip(path):
    def round_trip(tree, **options):
        save(path, tree)
        return load(path, **options)

    return round_trip


def forge(path, header):
    """Write a file with any header, and a valid checksum for it."""
    save(path, torch.zeros(4))
    data = path.read_bytes()
    start, end = data.index(b"\xa6header\xc6") + 8, data.index(b"\xa6leaves")
    checksum = msgpack.packb("header_checksum") + msgpack.packb(xxh3_64_digest(header))
    path.write_bytes(data[:start] + struct.pack(">I", len(header)) + header + checksum + data[end:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(round_trip, dtype):
    bits = torch.randint(2 if dtype == torch.bool else 256, (3, 4, dtype.itemsize)).byte()
    x = bits.view(dtype)[..., 0]
    got = round_trip([x, x.T, x[1, 2], x[:0]])
    for a, expected in zip(got, [bits, bits.transpose(0, 1), bits[1, 2], bits[:0]], strict=True):
        assert (a.dtype, a.shape) == (dtype, expected.shape[:-1])
        assert torch.equal(a.view(-1).view(torch.uint8), expected.reshape(-1))


@pytest.mark.parametrize("chunk_bytes", [1, 20, 100, 1 << 20])
def test_views_across_chunks(round_trip, monkeypatch, chunk_bytes):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", chunk_bytes)
    x, z = torch.randn(3, 4, 5), torch.randn(4, 5, dtype=torch.complex128)
    tree = [x, x.permute(2, 0, 1), x[:, 1::2, 3], x[0, :1, 0], x[0, 0, :1].expand(9)]
    tree += [z.conj(), z.mH, z.T, z.conj().imag, z.conj().imag[0, 0], x.numpy().T, x.numpy()[::-1]]
    assert_same(round_trip(tree), tree)


def test_several_threads_read_and_report(round_trip, path, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 64)
    monkeypatch.setattr(checkpoint, "_BYTES_PER_READER", 64)
    tree = {"a": torch.randn(999), "b": torch.randn(50, 7)}
    assert_same(round_trip(tree), tree)
    path.write_bytes(path.read_bytes().replace(tree["b"][0, :4].numpy().tobytes(), bytes(16)))
    with pytest.raises(CheckpointError, match="damaged in b"):
        load(path)


def test_values_and_containers(round_trip):
    tree = {
        "z": [None, True, 2**64 - 1, 2**64, -(10**99), float("nan"), -0.0, "", "list", b"", ()],
        2**80: Moments({}, OrderedDict(b=1, a=(2,))),
        "a": [np.array(2.0), np.float64(3), np.bool_(True), np.array(["ab", "ü"]), np.ones((0, 2))],
        1: [np.arange(4, dtype=">u2"), np.array(["2020-01-02"], "M8[D]")],
    }
    assert_same(round_trip(tree), tree)
    assert optree.tree_structure(round_trip(tree)) == optree.tree_structure(tree)
    assert round_trip(None) is None


def test_loaded_tensors_are_ordinary(round_trip):
    weight = torch.nn.Parameter(torch.ones(3))
    a, b, c = round_trip([weight, weight, weight * 2])
    assert type(a) is torch.Tensor and not a.requires_grad and a.data_ptr() % 64 == 0
    assert (a.add_(2).tolist(), b.tolist(), c.tolist()) == ([3] * 3, [1] * 3, [2] * 3)
    assert a.resize_(100).shape == (100,)


def test_saving_leaves_a_tensor_resizable(round_trip):
    x = torch.ones(3)
    round_trip(x)
    assert x.resize_(100).shape == (100,)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_devices(round_trip):
    x = torch.randn(700, 900, device=torch.accelerator.current_accelerator()).T
    assert_same(round_trip(x), x.cpu())
    assert_same(round_trip(x, device=x.device), x)
    assert_same(round_trip([x, x], like=[x, x.cpu()]), [x, x.cpu()])


def test_named_tuples_import_and_run_nothing(round_trip):
    assert type(round_trip(tuple.__new__(Guarded, [1]))) is Guarded
    absent = namedtuple("Absent", "a b", module="antigravity")(1, 2)
    got = round_trip(absent)
    assert (repr(got), type(round_trip(got))) == ("Absent(a=1, b=2)", type(got))
    assert "antigravity" not in sys.modules
    older = namedtuple("Moments", "nu mu", module=__name__)(1, 2)
    assert round_trip(older).mu == 2


@pytest.mark.parametrize(
    "bad",
    [
        {1},
        1j,
        Path(),
        {(1, 2): 3},
        defaultdict(list),
        np.array([None]),
        np.zeros(1, "i4,f4"),
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_refusal_names_the_leaf_and_keeps_the_old_file(path, bad):
    save(path, 1)
    with pytest.raises(ValueError, match="cannot save a/0"):
        save(path, {"a": [bad]})
    assert load(path) == 1


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    path = tmp_path / "new" / "folder" / "x.msgpack"
    save(str(path), 1)
    monkeypatch.setattr(checkpoint, "chunk_of", disk_full)
    with pytest.raises(OSError, match="No space"):
        save(path, torch.ones(2))
    assert load(str(path)) == 1 and list(path.parent.iterdir()) == [path]


def test_limits_hold_at_save(round_trip):
    tree = 0
    for _ in range(64):
        tree = {"a": tree}
    assert round_trip(tree) == tree
    with pytest.raises(ValueError, match="64 deep"):
        round_trip([tree])
    with pytest.raises(ValueError, match="over the limit"):
        round_trip("x" * checkpoint.MAX_HEADER_BYTES)


def test_like_gives_its_containers(round_trip):
    local = namedtuple("Local", "mu nu")
    got = round_trip(
        {"b": [torch.ones(2), 5], "a": 1},
        like=OrderedDict(a=0, b=local(torch.empty(2, device="meta"), 0)),
    )
    assert_same(got, OrderedDict(a=1, b=local(torch.ones(2), 5)))


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        (torch.ones(2), torch.ones(3), r"w: expected float32\[3\], got float32\[2\]"),
        (torch.ones(2), torch.ones(2).half(), "w: expected float16"),
        (np.ones(2), np.ones(3), r"w: expected float64\[3\]"),
        ({"a": 1}, {"a": 1, "b": 2}, "w/b: .* got nothing"),
        ({"a": 1, "b": 2}, {"a": 1}, "w/b: expected nothing"),
        ({0: 1}, {"0": 1}, "w/0: the keys"),
        (Moments(1, 2), namedtuple("Moments", "nu mu")(1, 2), "w/0: expected the field nu"),
    ],
)
def test_a_mismatch_is_not_damage(round_trip, saved, like, message):
    with pytest.raises(ValueError, match=f"x.msgpack differs at {message}") as caught:
        round_trip({"w": saved}, like={"w": like})
    assert not isinstance(caught.value, CheckpointError)


def test_a_plain_reader_walks_the_file(path):
    save(path, {"w": torch.tensor([1.0, 2.0])})
    file = msgpack.unpackb(path.read_bytes())
    assert (file["format"], file["version"]) == ("fnlab-checkpoint", 1)
    assert msgpack.unpackb(file["header"])["tree"] == ["dict", [["w", ["tensor", "float32", [2]]]]]
    data = struct.pack("<2f", 1, 2)
    assert file["leaves"] == [[[data, xxh3_64_digest(data)]]]


def test_format_1_always_opens():
    assert_same(load(Path(__file__).with_name("format_1.msgpack")), format_1_tree())


def test_every_cut_and_flipped_bit_is_caught(path, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 8)
    save(path, {"w": torch.ones(3), "e": torch.ones(0), "n": 5})
    good = path.read_bytes()
    damaged = [good[:size] for size in range(len(good))] + [good + b"\0"]
    damaged += [(int.from_bytes(good) ^ 1 << i).to_bytes(len(good)) for i in range(8 * len(good))]
    for i, data in enumerate(damaged):
        bad = path.with_name(f"{i}.bad")
        bad.write_bytes(data)
        with pytest.raises(CheckpointError, match=f"{i}.bad"):
            load(bad)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "cut short in params/w"),
        (lambda data: data[:-20] + b"x" + data[-19:], "damaged in params/w"),
        (lambda data: data.replace(b"version\x01", b"version\x02"), "version 2.*upgrade"),
        (lambda data: b"PK\x03\x04" + data, "not an fnlab checkpoint"),
    ],
)
def test_damage_is_named(path, damage, message):
    save(path, {"params": {"b": torch.ones(9), "w": torch.ones(9)}})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        load(path)


@pytest.mark.parametrize(
    "tree",
    [
        ["tensor", "float32", [2**40]],
        ["tensor", "float32", [0, 2**62, 2**62]],
        ["tensor", "float32", [-4]],
        ["tensor", "qint32", [4]],
        ["ndarray", "|O8", [2]],
        ["ndarray", "|S0", [2**40]],
        ["dict", [[["list", []], 1]]],
    ],
    ids=str,
)
def test_an_invalid_header_is_refused(path, tree):
    forge(path, msgpack.packb({"chunk_bytes": 64, "tree": tree}))
    with pytest.raises(CheckpointError):
        load(path)


def test_false_lengths_allocate_nothing(path):
    forge(path, (b"\xdd" + struct.pack(">I", 2**20)) * 500 + bytes(2**20))
    with pytest.raises(CheckpointError, match="invalid header"):
        load(path)


def test_fuzzed_headers_load_or_are_refused(path):
    tree = {"w": Moments(torch.zeros(4), [2**70, "\udc80", None]), 3: (1.5, OrderedDict(a=1))}
    save(path, tree)
    header, rng = msgpack.unpackb(path.read_bytes())["header"], random.Random(0)
    loaded = 0
    for _ in range(400):
        changed = bytearray(header)
        for _ in range(rng.randint(1, 2)):
            changed[rng.randrange(len(changed))] = rng.randrange(256)
        forge(path, bytes(changed))
        try:
            load(path)
            loaded += 1
        except CheckpointError:
            pass
    assert 0 < loaded < 400
