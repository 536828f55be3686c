"""Detection of the training device and its precision."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from histotune.core.errors import InputError

type Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """A device, the precision to train in, and the model name of its CPU or GPU."""

    device: torch.device
    precision: Precision
    processor: str
    compiles: bool = False
    """Whether training steps go through `torch.compile`."""

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for a forward pass. In fp16, the caller must also scale the loss."""
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.precision] if enabled else None, enabled=enabled)


def detect_hardware(precision: Precision | None = None) -> Hardware:
    """Return the CUDA GPU if there is one, or else the CPU.

    `precision` defaults to `HISTOTUNE_PRECISION`, and then to what the processor supports. It is never chosen by a
    benchmark, because machine load could then change a result.
    """
    precision = precision or _read_precision_variable()
    if torch.cuda.is_available():
        capability = torch.cuda.get_device_capability()
        check_gpu_support(torch.cuda.get_device_name(), capability, torch.cuda.get_arch_list())
        precision = precision or select_gpu_precision(capability[0])
        return Hardware(torch.device("cuda"), precision, torch.cuda.get_device_name())
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"^model name\s*: (.+)$", cpuinfo, re.MULTILINE)
    processor = match[1] if match else platform.machine()
    return Hardware(torch.device("cpu"), precision or select_cpu_precision(cpuinfo), processor)


def check_gpu_support(name: str, capability: tuple[int, int], architectures: Sequence[str]) -> None:
    """Raise if the GPU is older than every architecture, such as `sm_75`, for which torch has kernels."""
    supported = [
        divmod(int(match[1]), 10) for text in architectures if (match := re.match(r"(?:sm|compute)_(\d+)", text))
    ]
    if supported and capability < min(supported):
        raise InputError(
            f"The GPU {name} has compute capability {'.'.join(map(str, capability))}, but torch {torch.__version__} "
            f"needs at least {'.'.join(map(str, min(supported)))}. Install a torch build for that GPU, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU."
        )


def select_gpu_precision(compute_capability: int) -> Precision:
    """Return the precision for a major compute capability: tensor cores support fp16 from 7, and bf16 from 8."""
    return "bf16" if compute_capability >= 8 else "fp16" if compute_capability == 7 else "fp32"


def select_cpu_precision(cpuinfo: str) -> Precision:
    """Return bf16 if `cpuinfo` lists bf16 instructions. Without them it is emulated, and slower than fp32."""
    return "bf16" if re.search(r"\b(avx512_bf16|amx_bf16)\b", cpuinfo) else "fp32"


def _read_precision_variable() -> Precision | None:
    value = os.environ.get("HISTOTUNE_PRECISION", "")
    for precision in DTYPES:
        if value.strip().lower() == precision:
            return precision
    if value:
        raise InputError(f"HISTOTUNE_PRECISION must be one of {', '.join(DTYPES)}, not {value!r}.")
    return None
