"""Device and precision selection, with mocked hardware."""

import pytest
import torch

from nerp.backbones.devices import selection
from nerp.backbones.devices.selection import resolve_devices, select_precision
from nerp.errors import NerpError

CAPABILITIES = {"V100": (7, 0), "T4": (7, 5), "L4": (8, 9), "B200": (10, 0), "future": (13, 0)}


@pytest.fixture
def mock_gpus(monkeypatch):
    def patch_cuda(gpu_names, architectures="sm_75 sm_80 sm_90a sm_120 compute_120"):
        names = {f"cuda:{index}": name for index, name in enumerate(gpu_names)}
        monkeypatch.setattr("ctypes.CDLL", lambda name: name == "libcuda.so.1")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: names[device])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CAPABILITIES[names[device]])

    return patch_cuda


@pytest.mark.parametrize(
    ("gpu_names", "expected"),
    [(["T4"], "cuda:0"), (["V100", "L4"], "cuda:1"), (["B200", "future"], "cuda:1"), (["V100"], "cpu")],
)
def test_auto_selects_first_gpu_with_kernels(mock_gpus, caplog, gpu_names, expected):
    mock_gpus(gpu_names)
    assert resolve_devices("auto") == [expected]
    assert ("no kernels for cuda:0 (V100)" in caplog.text) == (expected == "cpu")


def test_gpu_without_kernels_is_rejected(mock_gpus):
    mock_gpus(["L4", "V100"])
    with pytest.raises(NerpError, match=r"no kernels for cuda:1 \(V100\).*capability 7.0"):
        resolve_devices("cuda:0,cuda:1")


def test_gpu_with_old_driver_is_rejected(mock_gpus, monkeypatch):
    mock_gpus(["L4"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # NVML still counts the device
    with pytest.raises(NerpError, match=r"cuda:0 is visible, but torch cannot initialize it.*update the NVIDIA driver"):
        resolve_devices("cuda")


def test_rocm_build_skips_kernel_check(mock_gpus):
    mock_gpus(["V100"], architectures="gfx90a gfx942")
    assert resolve_devices("cuda") == ["cuda:0"]


def test_auto_precision_depends_on_gpu(mock_gpus):
    mock_gpus(["L4", "T4"])
    assert [select_precision("auto", device) for device in resolve_devices("cuda:0,cuda:1")] == ["bf16", "fp16"]


@pytest.mark.parametrize(("cpu_flags", "auto_precision"), [("sse2", "fp32"), ("avx2 avx512_vnni avx512_bf16", "bf16")])
def test_int8_is_accepted_regardless_of_cpu_flags(monkeypatch, tmp_path, cpu_flags, auto_precision):
    monkeypatch.setattr(selection, "CPU_INFO", tmp_path / "cpuinfo")
    selection.CPU_INFO.write_text(f"flags : {cpu_flags}\n")
    assert select_precision("auto", "cpu") == auto_precision  # proves that the mocked flags are read
    assert select_precision("int8", "cpu") == "int8"


def test_int8_is_rejected_on_gpu():
    with pytest.raises(NerpError, match="--device cpu, got cuda:0"):
        select_precision("int8", "cuda:0")
