"""The package's layers, read from its source. Lazy and function-local imports count."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import qrci

SOURCE = Path(qrci.__file__).parent
# Each layer may import only from those before it.
LAYERS = [
    *("_typing", "errors", "_validation", "_summary", "_parallel", "_solver"),
    *("_data", "_formula", "_dependence", "_estimators", "inference", "plotting", "_io"),
    *("results", "models", "interop", "sklearn", "datasets", "simulation", "qmet"),
]
# The only layers that may import each of these libraries.
LIBRARY_LAYERS = {
    "highspy": {"_solver"},
    "numba": {"_solver"},
    "narwhals": {"_typing", "_data"},
    "patsy": {"_formula", "_io"},
}


def get_module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


NODES = {
    get_module_name(path): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    for path in SOURCE.rglob("*.py")
}
del NODES["qrci"]


def get_layer(module):
    return module.split(".")[1]


def find_imports(module):
    """The modules that ``module`` imports from. ``from package import module`` names the module."""
    for node in NODES[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in NODES else node.module for name in names)


def find_attributes(module):
    return [node for node in NODES[module] if isinstance(node, ast.Attribute)]


def test_imports_follow_the_layers():
    for module in NODES:
        layer = get_layer(module)
        for imported in find_imports(module):
            library = imported.split(".")[0]
            assert layer in LIBRARY_LAYERS.get(library, {layer}), (module, imported)
            if library == "qrci":
                assert LAYERS.index(get_layer(imported)) <= LAYERS.index(layer), (module, imported)


def test_import_graph_has_no_cycle():
    graph = {module: set(find_imports(module)) & NODES.keys() for module in NODES}
    assert set(TopologicalSorter(graph).static_order()) == NODES.keys()


@pytest.mark.parametrize("layer", ["results", "_io", "plotting"])
def test_presentation_layers_do_not_import_the_solver(layer):
    modules = [module for module in NODES if get_layer(module) == layer]
    imports = {imported for module in modules for imported in find_imports(module)}
    assert imports
    assert not [imported for imported in imports if imported.startswith("qrci._solver")]


def test_each_result_method_is_defined_once():
    methods = Counter(
        node.name
        for module, nodes in NODES.items()
        if get_layer(module) == "results"
        for cls in nodes
        # These two label an inference, and are not results of a fit.
        if isinstance(cls, ast.ClassDef) and cls.name not in ("InferenceResults", "Estimates")
        if cls.name != "Comparison"
        for node in cls.body
        if isinstance(node, ast.FunctionDef)
    )
    for name in ("predict", "score", "summary", "summary_frame", "plot", "save"):
        assert methods[name] == 1, name


def test_every_constructor_calls_that_of_its_base_class():
    classes = [node for nodes in NODES.values() for node in nodes if isinstance(node, ast.ClassDef)]
    constructors = {
        cls: method
        for cls in classes
        for method in cls.body
        if getattr(method, "name", "") == "__init__"
    }
    names = {cls.name for cls in constructors}
    subclasses = [
        cls for cls in constructors if names & {ast.unparse(b).split("[")[0] for b in cls.bases}
    ]
    assert subclasses
    assert not [
        c.name for c in subclasses if "super().__init__(" not in ast.unparse(constructors[c])
    ]


def test_no_module_reads_private_attributes_of_another():
    # These names belong to Python, Jupyter, maketables and stargazer.
    foreign = {"_replace", "_getframe", "_repr_html_", "_EXTRACTOR_REGISTRY", "_auto_stats"}
    for module, nodes in NODES.items():
        private = [node for node in find_attributes(module) if re.match("_[a-zA-Z]", node.attr)]
        allowed = foreign | {node.attr for node in private if isinstance(node.ctx, ast.Store)}
        allowed |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in private:
            is_inherited = ast.unparse(node.value) in ("self", "cls", "super()")
            assert is_inherited or node.attr in allowed, module


def test_solver_coordinates_are_not_read_outside_the_solver():
    pattern = r"design\.(T|factors|row_norms)$|\.(get_conditioned_rows|Zt|tie_break)$"
    for module in NODES:
        if get_layer(module) != "_solver":
            expressions = map(ast.unparse, find_attributes(module))
            assert not [code for code in expressions if re.search(pattern, code)], module
