import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "hf_qat"
ORDER = [
    *("errors", "flags", "log", "ranks", "grid", "kernels", "layers", "formats", "export", "loading"),
    *(
        "integrations",
        "data",
        "evaluation",
        "metrics",
        "calibration",
        "training",
        "reporting",
        "recipe",
        "commands",
        "cli",
        "__init__",
    ),
]


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted({p.relative_to(PACKAGE).parts[0].removesuffix(".py") for p in PACKAGE.rglob("*.py")})
)
def test_imports_point_only_up_the_list(part):
    allowed = ORDER[: ORDER.index(part) + 1]
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for name in imported(file):
            if name.startswith("hf_qat.integrations.private_names."):  # any layer may import it
                continue
            package, _, rest = name.partition(".")
            assert package != "hf_qat" or rest.partition(".")[0] in allowed, f"{file} imports {name}"
            assert (part, package) != ("grid", "transformers"), f"{file} imports {name}"
