"""Builds the C++ loops. Without a compiler the install still succeeds, and `auto` uses torch instead."""

from pathlib import Path

from setuptools import Extension, setup

LOOPS = Extension(
    "steer_kernels.backends._loops",  # a plain C library for ctypes; it links to neither Python nor torch
    sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
    depends=sorted(map(str, Path("csrc").glob("*.h"))),
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-pthread", "-Wno-psabi"],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[LOOPS], options={"bdist_wheel": {"py_limited_api": "cp312"}})
