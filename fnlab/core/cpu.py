"""What this processor can compute with instructions of its own."""

import os

import torch

# The values of ONEDNN_MAX_CPU_ISA that keep oneDNN from using bf16 instructions on x86.
ISAS_WITHOUT_BF16 = (
    "SSE41",
    "AVX",
    "AVX2",
    "AVX2_VNNI",
    "AVX2_VNNI_2",
    "AVX512_CORE",
    "AVX512_CORE_VNNI",
)


def cpu_has_bf16() -> bool:
    """Whether torch multiplies bf16 matrices with this processor's own instructions.

    It does so through oneDNN, and on Arm through the Arm Compute Library behind that. Anywhere
    else bf16 is emulated, which is slower than fp32.
    """
    onednn, capabilities = torch.backends.mkldnn, torch.cpu.get_capabilities()
    if not (onednn.is_available() and onednn.enabled):
        return False
    if capabilities.get("bf16"):
        return bool(onednn.is_acl_available())
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(native) and _isa_limit() not in ISAS_WITHOUT_BF16


def cpu_has_int8() -> bool:
    """Whether torch multiplies int8 matrices with AVX-512 VNNI, which it does through oneDNN."""
    onednn, capabilities = torch.backends.mkldnn, torch.cpu.get_capabilities()
    native = onednn.is_available() and onednn.enabled and capabilities.get("avx512_vnni")
    return bool(native) and _isa_limit() not in set(ISAS_WITHOUT_BF16) - {"AVX512_CORE_VNNI"}


def _isa_limit() -> str:
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
