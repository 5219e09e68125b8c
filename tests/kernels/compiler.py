"""Whether there is a compiler is asked of the system, so that a kernel that fails to compile cannot skip."""

import os
import shutil

import pytest

needs_compiler = pytest.mark.skipif(
    not any(map(shutil.which, [os.environ.get("CXX", "g++"), "cl"])), reason="needs a C++ compiler"
)
