"""What `--precision auto` stands for, in new runs and in resumed ones."""

import json

import pytest
import torch

import fnlab
from fnlab.train import agent, precisions
from fnlab.train.resolving import resolve_options
from tests.train import trainers


@pytest.fixture
def processor(monkeypatch):
    """Pretends that the processor has bf16 instructions, or that it has none."""
    return lambda native: monkeypatch.setattr(precisions, "cpu_has_bf16", lambda: native)


def training(*args):
    return *trainers.arguments("agent"), "--device", "cpu", "--num_steps", 4, *args


def last_bytes(folder):
    return fnlab.Run(folder).checkpoints()[-1].read_bytes()


@pytest.mark.parametrize(
    ("capabilities", "limit", "acl", "expected"),
    [
        ({"avx512_f": True, "avx512_bw": True}, "", False, False),
        ({"avx512_bf16": True}, "", False, True),
        ({"amx_bf16": True}, "ALL", False, True),
        ({"avx512_bf16": True}, "avx2", False, False),
        ({"bf16": True}, "", True, True),
        ({"bf16": True}, "", False, False),
    ],
)
def test_only_instructions_that_onednn_uses_count(monkeypatch, capabilities, limit, acl, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_acl_available", lambda: acl)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert precisions.cpu_has_bf16() is expected


def test_a_system_can_stay_in_fp32_and_a_users_own_step_does(processor, monkeypatch):
    def resolved():
        return resolve_options(agent.SYSTEM, {"device": "cpu"}).precision

    processor(True)
    assert resolved() == "bf16"
    assert fnlab.compute_dtype("auto", torch.device("cpu")) == torch.float32
    monkeypatch.setattr(agent.AgentOptions, "bf16_on_cpu", False)
    assert resolved() == "fp32"


@pytest.mark.parametrize(("native", "name"), [(True, "bf16"), (False, "fp32")])
def test_a_run_resumes_in_its_precision_on_another_processor(command, processor, native, name):
    processor(native)
    command(*training("--output_dir", "run", "--save_every", 2))
    processor(not native)
    command(*training("--output_dir", "named", "--precision", name))
    assert last_bytes("run") == last_bytes("named")
    for args in (["agent"], training(), training("--precision", "auto")):
        fnlab.Run("run").path(4).unlink()
        command(*args, "--output_dir", "run", "--resume")
        assert fnlab.Run("run").config()["precision"] == name
        assert last_bytes("run") == last_bytes("named")


@pytest.mark.parametrize("recorded", ["fp32", "auto"])
def test_a_sweep_keeps_its_precision_as_it_grows(command, processor, tmp_path, recorded):
    processor(False)
    command(*training("--output_dir", "all", "--sweep", "seed=1"))
    path = tmp_path / "all/seed=1/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"precision": recorded}))
    processor(True)
    command("agent", "--output_dir", "all", "--resume", "--sweep", "seed=0,1")
    assert [fnlab.Run(f"all/seed={i}").config()["precision"] for i in (0, 1)] == ["fp32"] * 2
