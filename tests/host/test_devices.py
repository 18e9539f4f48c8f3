"""Detection, against a made-up driver and a made-up nvidia-smi."""

import warnings
from dataclasses import replace

import pytest
import tvm

from relax_blas import DeviceInfo, device_info, explain
from relax_blas.host import devices, run_as
from support.graphs import Graph
from support.platforms import cuda_target
from support.values import E4M3

H100 = DeviceInfo("NVIDIA H100", (9, 0), 132, 50 << 20, 227 << 10)
A10 = DeviceInfo("NVIDIA A10", (8, 6), 72, 6 << 20, 99 << 10)
L2_BYTES, MAJOR = "L2_CACHE_SIZE", "COMPUTE_CAPABILITY_MAJOR"


class Driver:
    """Answers as `cuda.bindings.driver` does: a status, then the value."""

    def __init__(self, *gpus, failing=(), current=None, version=13000):
        self.gpus, self.failing, self.current, self.version = gpus, failing, current, version

    def cuInit(self, _flags):
        return (0 if self.gpus else 100,)

    def cuDriverGetVersion(self):
        return 0, self.version

    def cuCtxGetDevice(self):
        return 201 if self.current is None else 0, self.current

    def cuDeviceGetCount(self):
        return 0, len(self.gpus)

    def cuDeviceGet(self, index):
        return 0, index

    def cuDeviceGetName(self, length, handle):
        return 0, (self.gpus[handle].name.encode() + b"\0").ljust(length)

    def cuDeviceGetAttribute(self, code, handle):
        gpu, name = self.gpus[handle], code.name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return int(name in self.failing), {
            "MULTIPROCESSOR_COUNT": gpu.sm_count,
            L2_BYTES: gpu.l2_bytes,
            MAJOR: gpu.capability[0],
            "COMPUTE_CAPABILITY_MINOR": gpu.capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.shared_memory_bytes,
        }[name]


class Machine:
    """Stands for the bindings. It starts with no driver and no nvidia-smi."""

    CUdevice_attribute = devices.driver.CUdevice_attribute

    def __init__(self, folder):
        self.driver, self._folder = None, folder

    def __getattr__(self, function):
        if self.driver is None:
            raise RuntimeError("Failed to dlopen libcuda.so.1")
        return getattr(self.driver, function)

    def nvidia_smi(self, **fields):
        """Like the real one, it complains on stdout about any other field."""
        answers = "".join(
            f"--query-gpu={field}) printf '%s\\n' {' '.join(map(repr, rows))};;\n"
            for field, rows in fields.items()
        )
        script = self._folder / "nvidia-smi"
        refusal = "*) echo 'Field is not a valid field to query.'; exit 2;;"
        script.write_text(f"#!/bin/sh\ncase $1 in\n{answers}{refusal}\nesac\n")
        script.chmod(0o755)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine(tmp_path)
    monkeypatch.setattr(devices, "driver", machine)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(devices.ARCH_VARIABLE, raising=False)
    monkeypatch.delenv(run_as.VARIABLE, raising=False)
    devices._query_device.cache_clear()
    yield machine
    devices._query_device.cache_clear()


def unnamed():
    """What `Target("cuda")` is where TVM sees no GPU."""
    return cuda_target("sm_50")


def detected():
    return devices.device_of(unnamed()).architectures


def test_each_source_overrides_those_after_it(machine, monkeypatch):
    with pytest.raises(ValueError, match=r'"arch": "sm_90a".*RELAX_BLAS_CUDA_ARCH=sm_90'):
        detected()
    machine.nvidia_smi(name=["Tesla T4"])
    assert detected() == ("sm_75",)
    machine.nvidia_smi(name=["Tesla T4"], compute_cap=["8.0"])
    assert detected() == ("sm_80",)
    machine.driver = Driver(H100)
    assert detected() == ("sm_90",)
    monkeypatch.setenv("RELAX_BLAS_CUDA_ARCH", "10.0;sm_120a")
    assert detected() == ("sm_100", "sm_120")
    assert devices.device_of(cuda_target("sm_89")).architectures == ("sm_89",)


def test_driver_that_sees_no_gpu_and_no_compute_capability(machine):
    machine.driver = Driver()
    machine.nvidia_smi(compute_cap=["[N/A]"], name=["NVIDIA A100-SXM4-80GB"])
    assert detected() == ("sm_80",)


def test_unknown_name_is_not_guessed(machine):
    machine.nvidia_smi(name=["NVIDIA A100", "NVIDIA Z900"])
    with pytest.raises(ValueError, match="cannot tell the GPU's architecture"):
        detected()


def test_bad_override_is_quoted(machine, monkeypatch):
    monkeypatch.setenv("RELAX_BLAS_CUDA_ARCH", "hopper")
    with pytest.raises(ValueError, match='"hopper" is not a CUDA architecture'):
        detected()


def test_a_gpu_runs_as_an_older_one(machine, monkeypatch):
    machine.driver = Driver(H100)
    monkeypatch.setenv("RELAX_BLAS_RUN_AS", "sm_89")
    assert device_info() == DeviceInfo("NVIDIA H100 as sm_89", (8, 9), 132, 50 << 20, 99 << 10)
    assert detected() == ("sm_89",)
    assert [devices.assembled_for(name) for name in ("sm_89", "sm_80")] == ["sm_90", "sm_80"]


@pytest.mark.parametrize(
    ("name", "words"), [("sm_89", "an sm_86 GPU cannot run"), ("sm_120", "must be one of sm_75")]
)
def test_a_gpu_cannot_run_as_a_later_one(machine, monkeypatch, name, words):
    machine.driver = Driver(A10)
    monkeypatch.setenv("RELAX_BLAS_RUN_AS", name)
    with pytest.raises(ValueError, match=words):
        device_info()


NAMES = {
    75: ["Tesla T4", "NVIDIA T1000 8GB", "Quadro T2000", "GeForce RTX 2080 Ti", "Quadro RTX 4000"],
    80: ["NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA A30"],
    86: ["NVIDIA A10", "NVIDIA A10G", "NVIDIA RTX A1000", "NVIDIA A40", "GeForce RTX 2050"],
    87: ["Orin (nvgpu)"],
    89: ["NVIDIA L4", "NVIDIA L40S", "GeForce RTX 4090", "NVIDIA RTX 2000 Ada Generation"],
    90: ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB"],
    100: ["NVIDIA B200", "NVIDIA GB200"],
    103: ["NVIDIA B300 SXM6 AC"],
    110: ["NVIDIA Thor"],
    120: ["NVIDIA GeForce RTX 5090", "NVIDIA RTX PRO 4000 Blackwell"],
    121: ["NVIDIA GB10"],
    None: ["Tesla P100-PCIE-16GB", "Quadro P4000", ""],
}


@pytest.mark.parametrize("capability", NAMES)
def test_names(capability):
    assert {devices.capability_from_name(name) for name in NAMES[capability]} == {capability}


@pytest.mark.parametrize("source", ["driver", "compute_cap", "name"])
def test_two_different_gpus_get_what_both_can_run(machine, source):
    if source == "driver":
        machine.driver = Driver(H100, A10, H100)
    else:
        rows = {"compute_cap": ["9.0", "8.6", "9.0"], "name": [H100.name, A10.name, H100.name]}
        machine.nvidia_smi(**{source: rows[source]})
    assert detected() == ("sm_90", "sm_86")
    g = Graph()
    mod = g.module([g.linear(16, 16, 16, "float16"), g.linear(16, 16, 16, E4M3, "float32")])
    half, fp8 = explain(mod, unnamed()).entries
    assert (half.backend, fp8.backend) == ("cublas", None)
    assert "no e4m3 on sm_86" in fp8.reason


def test_gpu_that_is_present_describes_only_its_own_architecture(machine):
    machine.driver = Driver(H100)
    assert devices.device_of(cuda_target("sm_90a")).info == H100
    assert devices.device_of(cuda_target("sm_120")).info is None


@pytest.mark.parametrize(
    ("arch", "current", "index"),
    [("sm_90a", None, 1), ("sm_90a", 0, 1), ("sm_90a", 2, 2), ("sm_86", 2, 0)],
)
def test_tuning_takes_the_current_gpu_or_the_first_that_suits(machine, arch, current, index):
    machine.driver = Driver(A10, H100, replace(H100, name="NVIDIA H200"), current=current)
    device = devices.device_of(cuda_target(arch))
    assert (device.index, device.info) == (index, machine.driver.gpus[index])


def test_cuda_12_driver_is_named_once_with_the_remedy(machine):
    machine.driver = Driver(H100, version=12080)
    devices._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kinds = {devices.best_target().kind.name for _ in range(3)}
    (warning,) = caught
    assert kinds == {"llvm"}
    assert "CUDA 12.8, and TVM needs CUDA 13: install driver 580" in str(warning.message)


def test_further_architectures_need_no_detection(machine):
    assert devices.device_of(unnamed(), "sm_80,sm_90").architectures == ("sm_80", "sm_90")
    assert devices.device_of(cuda_target("sm_90a"), ["sm_80"]).architectures == ("sm_90", "sm_80")


def test_device_info_is_cached_for_each_device(machine):
    machine.driver = Driver(H100, A10)
    assert (device_info(), device_info(1)) == (H100, A10)
    assert device_info(index=0) is device_info()
    for index in (-1, 2):
        with pytest.raises(ValueError, match=f"no GPU {index}: this process sees 2"):
            device_info(index)


def test_no_driver_warns_once_and_gives_defaults(machine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        info, _ = device_info(), device_info()
    (warning,) = caught
    assert "driver is not installed" in str(warning.message)
    assert warning.filename == __file__
    assert (info.sm_count, info.l2_bytes, info.capability) == (108, 40 << 20, None)


def test_failed_query_defaults_that_field_alone(machine):
    machine.driver = Driver(H100, failing=[L2_BYTES])
    with pytest.warns(UserWarning, match="using defaults for l2_bytes$"):
        assert device_info() == DeviceInfo(H100.name, (9, 0), 132, 40 << 20, 227 << 10)


def test_default_never_names_an_architecture(machine):
    machine.driver = Driver(H100, failing=[MAJOR])
    with pytest.warns(UserWarning, match="capability"), pytest.raises(ValueError, match="cannot"):
        detected()


@pytest.mark.gpu
def test_real_device_info_agrees_with_tvm(monkeypatch):
    monkeypatch.delenv("RELAX_BLAS_RUN_AS", raising=False)
    info, gpu = device_info(), tvm.cuda()
    assert (info.name, info.sm_count) == (gpu.device_name, gpu.multi_processor_count)
    assert "{}.{}".format(*info.capability) == gpu.compute_version
    assert info.l2_bytes == gpu.l2_cache_size_bytes
    assert info.shared_memory_bytes >= gpu.max_shared_memory_per_block
