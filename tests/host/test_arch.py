import subprocess
import sys

import pytest

from relax_blas import gencode_flags
from relax_blas.host import arch


def flags(*codes):
    return [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]


@pytest.mark.parametrize(
    ("name", "code", "first", "before"),
    [
        ("sm_75", "75", "10.0", "9.2"),
        ("sm_80", "80", "11.0", "10.2"),
        ("sm_86", "86", "11.1", "11.0"),
        ("sm_87", "87", "11.4", "11.3"),
        ("sm_89", "89", "11.8", "11.7"),
        ("sm_90", "90a", "12.0", "11.8"),
        ("sm_100", "100a", "12.8", "12.6"),
        ("sm_103", "103a", "12.9", "12.8"),
        ("sm_120", "120a", "12.8", "12.6"),
        ("sm_121", "121a", "12.9", "12.8"),
        *[(f"sm_{n}f", f"{n}f", "12.9", "12.8") for n in (100, 103, 120, 121)],
    ],
)
def test_suffix_and_first_cuda_version(name, code, first, before):
    assert gencode_flags(name) == gencode_flags(name, first) == flags(code)
    with pytest.raises(ValueError, match=f"sm_{code} needs CUDA {first} or later, not {before}"):
        gencode_flags(name, before)


@pytest.mark.parametrize("name", ["sm_101", "sm_110"])
def test_101_is_110_from_cuda_13(name):
    assert gencode_flags(name, "12.8") == flags("101a")
    assert gencode_flags(f"{name}f", "12.9") == flags("101f")
    assert gencode_flags(name, "13.0") == flags("110a")


@pytest.mark.parametrize("name", ["sm_90", "sm_90a", "sm90", "compute_90", "9.0", "9.0a", 90])
def test_spellings_of_an_architecture(name):
    assert gencode_flags(name) == flags("90a")


@pytest.mark.parametrize("version", ["13", "12.10", "12.9.86", (12, 9)])
def test_spellings_of_a_version(version):
    assert gencode_flags("sm_121", version) == flags("121a")


@pytest.mark.parametrize(
    "names", [["sm_80", 90, "12.0f", "sm_90a"], "8.0;9.0;12.0f", "sm_80, sm_90 sm_120f"]
)
def test_lists_keep_their_order_and_drop_repeats(names):
    assert gencode_flags(names) == flags("80", "90a", "120f")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hopper", 'write one as "sm_90"'),
        ("sm_9", 'write one as "sm_90"'),
        ("sm_70", "known architectures are sm_75, sm_80"),
        ("sm_80a", 'no "a" variant'),
        ("sm_90f", 'no "f" variant'),
    ],
)
def test_bad_name(name, message):
    with pytest.raises(ValueError, match=message):
        gencode_flags(name)


def test_cmake_can_run_the_table_with_no_package_installed():
    code = "import runpy, sys; print(*runpy.run_path(sys.argv[1])['all_gencode_flags']())"
    printed = subprocess.check_output([sys.executable, "-IS", "-c", code, arch.__file__], text=True)
    binaries = flags(75, 80, 86, 87, 89, "90a", "100a", "103a", "110a", "120a", "121a")
    assert printed.split() == [*binaries, "-gencode=arch=compute_75,code=compute_75"]
