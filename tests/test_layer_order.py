"""The package's structure: the order of its layers, and what only `integrations/` may do."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from inspect import isfunction
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = [
    *("errors", "flags", "log", "ranks", "grids", "kernels", "layers", "serialization", "targets"),
    *("integrations", "data", "evaluation", "metrics", "calibration", "training", "reporting", "recipe"),
    *("commands", "cli", "__init__"),
]
LEAF = "hf_qat.integrations.private_names"
"""The one exception to the order: it imports nothing of ours, and any layer may import it."""

FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted((ROOT / "hf_qat").rglob("*.py"))
}
STACK_READS = re.compile(r"\.(_getframe|currentframe|f_back|f_locals|(extract|walk)_stack)$|^inspect\.stack$")
PROCESS_WIDE_HOOKS = re.compile(
    r"\bregister_(module_\w+_hook|optimizer_step_\w+_hook|quantizer|quantization_config)$"
    r"|^signal\.signal$|^(sys|threading)\.(settrace|setprofile|addaudithook|excepthook|meta_path)$"
)
ALLOWED_PRIVATE_NAMES = {
    *("_parameters", "_buffers", "_apply", "_load_from_state_dict"),  # for subclasses of nn.Module
    *("_replace", "_asdict", "_fields", "_make"),  # a namedtuple's public interface
    *("_info", "_compute"),  # what `evaluate` tells a metric to implement
}
TORCH_KERNELS = re.compile(r"_weight_int\dpack_mm\w*|_convert_weight_to_int4pack\w*|_int_mm")


def layer_of(module):
    return f"{module}.__init__".split(".")[1]


@cache
def nodes(module):
    return list(ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))))


def imported_names(module):
    """Dotted names, also of imports inside functions."""
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_modules(module):
    """Our modules that an import runs. The packages around the importer are running already."""
    found = set()
    for name in imported_names(module):
        prefixes = (name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1))
        ours = [prefix for prefix in prefixes if prefix in FILES]
        found.update(
            ours[:1], (package for package in ours[1:] if not f"{module}.".startswith(f"{package}."))
        )
    return found


def used_names(module):
    yield from imported_names(module)
    yield from (ast.unparse(node) for node in nodes(module) if isinstance(node, ast.Attribute))


def is_private(name):
    return name.startswith("_") and not name.endswith("_") and name not in ALLOWED_PRIVATE_NAMES


def outside_integrations():
    return [module for module in FILES if layer_of(module) != "integrations"]


@cache
def own_names():
    """The methods and attributes that our own classes define."""
    names = set()
    for node in (node for module in FILES if layer_of(module) != "integrations" for node in nodes(module)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) == "self" else [])
    return names


def foreign_private_names(module):
    for name in imported_names(module):
        yield from [] if name.startswith("hf_qat.") else filter(is_private, name.split("."))
    attributes = [node for node in nodes(module) if isinstance(node, ast.Attribute)]
    names = [node.attr for node in attributes]
    # One of our classes may have an attribute of its own that is named like a library's.
    with_accessor = {node.attr for node in nodes(LEAF) if isinstance(node, ast.Attribute)}
    of_others = {node.attr for node in attributes if ast.unparse(node.value) != "self"}
    for call in (node for node in nodes(module) if isinstance(node, ast.Call)):
        names += [keyword.arg for keyword in call.keywords if keyword.arg]
        if ast.unparse(call.func) in ("getattr", "hasattr", "setattr"):
            names += [each.value for each in call.args[1:2] if isinstance(each, ast.Constant)]
    for name in set(filter(is_private, names)) - (own_names() - (with_accessor & of_others)):
        if not (layer_of(module) == "kernels" and TORCH_KERNELS.fullmatch(name)):
            yield name


def overridden_private_methods(module):
    for kind in vars(import_module(module)).values():
        if isinstance(kind, type) and kind.__module__ == module:
            bases = [base for base in kind.__mro__ if not base.__module__.startswith("hf_qat")]
            methods = [name for name, value in vars(kind).items() if is_private(name) and isfunction(value)]
            yield from (name for name in methods if any(name in vars(base) for base in bases))


def test_imports_point_only_up_the_list():
    wrong = [
        f"{module} imports {other}"
        for module in FILES
        for other in imported_modules(module) - {LEAF, "hf_qat.integrations"}
        if ORDER.index(layer_of(other)) > ORDER.index(layer_of(module))
    ]
    assert not wrong, "\n".join(wrong)


def test_the_leaf_that_every_layer_may_import_imports_none():
    assert not imported_modules(LEAF) and not list(imported_names("hf_qat.integrations"))


def test_the_grids_do_not_import_transformers():
    names = [name for module in FILES if layer_of(module) == "grids" for name in imported_names(module)]
    assert names and not [name for name in names if name.startswith(("transformers", LEAF))]


def test_there_is_no_import_circle():
    graph = {module: imported_modules(module) for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) == FILES.keys()  # a CycleError names the modules


@pytest.mark.parametrize(
    "find",
    [
        pytest.param(lambda module: filter(STACK_READS.search, used_names(module)), id="call_stack"),
        pytest.param(lambda module: filter(PROCESS_WIDE_HOOKS.search, used_names(module)), id="global_hooks"),
        pytest.param(foreign_private_names, id="private_names"),
        pytest.param(overridden_private_methods, id="private_methods"),
    ],
)
def test_only_integrations_touch_other_libraries_internals(find):
    wrong = [f"{module} uses {name}" for module in outside_integrations() for name in find(module)]
    assert not wrong, "\n".join(wrong)
    inside = (module for module in FILES if layer_of(module) == "integrations")
    assert any(any(find(module)) for module in inside), "the search finds nothing, even where it should"
