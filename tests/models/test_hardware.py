import pytest
import torch

from histotune.core.errors import InputError
from histotune.models.hardware import (
    DTYPES,
    Hardware,
    check_gpu_support,
    detect_hardware,
    select_cpu_precision,
    select_gpu_precision,
)


def test_precision_follows_processor_features():
    flags = ["avx2 avx512f", "avx512f avx512_bf16", "amx_bf16 amx_tile", ""]
    assert [select_cpu_precision(f"flags\t: {line}\n") for line in flags] == ["fp32", "bf16", "bf16", "fp32"]
    assert [select_gpu_precision(compute_capability) for compute_capability in (6, 7, 8, 9)] == [
        "fp32",
        "fp16",
        "bf16",
        "bf16",
    ]


@pytest.mark.parametrize("precision", DTYPES)
def test_environment_variable_overrides_precision(monkeypatch, precision):
    monkeypatch.setenv("HISTOTUNE_PRECISION", precision.upper())
    hardware = detect_hardware()
    assert hardware.precision == precision
    assert hardware.processor
    with Hardware(torch.device("cpu"), precision, "any").autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == DTYPES[precision]


def test_unknown_precision_is_rejected(monkeypatch):
    monkeypatch.setenv("HISTOTUNE_PRECISION", "int8")
    with pytest.raises(InputError, match="fp32, bf16, fp16"):
        detect_hardware()


def test_a_gpu_older_than_torchs_kernels_is_refused():
    architectures = ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_120"]
    for capability in ((7, 5), (8, 9), (12, 1)):
        check_gpu_support("a GPU", capability, architectures)
    with pytest.raises(InputError, match=r"V100 has compute capability 7\.0, but torch .* needs at least 7\.5"):
        check_gpu_support("V100", (7, 0), architectures)
