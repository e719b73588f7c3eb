import ast
import graphlib
import re
import subprocess

import pytest

from tests.support.processes import PYTHON, REPOSITORY

# Each row may import only from the rows above it. "common" is the files at its top.
ROWS = [
    ["common"],
    ["common.foreign"],
    ["common.distributed"],
    ["common.recovery", "common.settings"],
    ["common.state", "common.monitoring"],
    ["common.step"],
    ["common.nn", "common.data"],
    ["common.runs"],
    ["common.engine"],
    ["common.checks", "common.compile", "common.sharding", "common.diagnostics"],
    ["common.training"],
    ["common.pictures"],
    ["anyrank"],
    ["trainers"],
    ["launch"],
    ["benchmarks"],
    ["tests"],
]
ROW_OF = {folder: number for number, row in enumerate(ROWS) for folder in row}
OPEN_TO_TRAINERS = ("common.nn.", "common.pictures.", "common.foreign.")
# What the bundled trainers borrow besides. This list may only get shorter.
BORROWED = {
    *(
        "common.data.cache.rows",
        "common.data.cache.cache",
        "common.data.order",
        "common.data.cache.shared_rows",
    ),
    *("common.distances", "common.extras", "common.files", "common.pacing", "common.text"),
    "common.distributed.signals",
    *("common.settings.documents", "common.settings.layers", "common.settings.schema"),
}


def imports_of(package):
    """Each importing module, with the whole dotted name of what it imports."""
    for file in (REPOSITORY / package).rglob("*.py"):
        module = ".".join(file.relative_to(REPOSITORY).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, module
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def folder_of(name):
    parts = name.split(".")
    folder = ".".join(parts[:2])
    return (
        folder if parts[0] == "common" and (REPOSITORY / "common" / parts[1]).is_dir() else parts[0]
    )


def test_imports_run_downward():
    packages = ("common", "anyrank", "trainers", "launch")
    upward = {
        (module, name)
        for package in packages
        for module, name in imports_of(package)
        if folder_of(name) != folder_of(module)
        and ROW_OF.get(folder_of(name), -1) >= ROW_OF[folder_of(module)]
    }
    assert upward == {
        ("anyrank.__init__", "trainers.load_generator"),
        ("anyrank.__main__", "launch.app"),
    }


def test_no_modules_import_each_other_even_for_types():
    def module_of(name):
        is_module = (REPOSITORY / f"{name.replace('.', '/')}.py").exists()
        return name if is_module else name.rpartition(".")[0]

    order = graphlib.TopologicalSorter()
    for package in ("common", "trainers", "launch"):
        for module, name in imports_of(package):
            order.add(module, module_of(name))
    assert "common.engine.loop" in order.static_order()


def test_the_core_stays_small():
    def lines_in(pattern):
        return sum(file.read_text().count("\n") for file in REPOSITORY.glob(f"common/{pattern}"))

    assert 0 < lines_in("step/*.py") + lines_in("engine/*.py") <= 5000
    assert 0 < lines_in("engine/loop.py") < 200
    folders = (file.parent for file in REPOSITORY.glob("common/**/__init__.py"))
    assert not [folder for folder in folders if len(list(folder.glob("[!_]*.py"))) > 20]


def test_trainers_take_from_the_public_api_whatever_it_names():
    public = {name for module, name in imports_of("anyrank") if module != "anyrank.script"}
    inner = [(m, name) for m, name in imports_of("trainers") if name.startswith("common.")]
    assert not [(module, name) for module, name in inner if name in public]
    assert not [(module, name) for module, name in inner if module.endswith(".trainer")]
    others = {name for _, name in inner if not name.startswith(OPEN_TO_TRAINERS)}
    assert {name if name in BORROWED else name.rpartition(".")[0] for name in others} == BORROWED


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("trainers", ("torch.distributed.",)), ("examples", ("common.", "launch.", "trainers."))],
)
def test_trainers_use_no_collective_and_examples_only_the_api(package, forbidden):
    imports = list(imports_of(package))
    assert imports
    assert not [(module, name) for module, name in imports if f"{name}.".startswith(forbidden)]


def test_the_engine_says_where_each_tensor_is_made():
    """A script's torch.set_default_device("cuda") would send votes and snapshots to the card."""
    folders = ("distributed", "recovery", "step", "engine", "runs", "sharding", "state", "checks")
    factories = r"torch\.(tensor|zeros|ones|empty|full|arange|rand[a-z]*|l..space)"
    unplaced = [
        f"{file.name}:{node.lineno}"
        for folder in folders
        for file in (REPOSITORY / "common" / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call)
        and re.fullmatch(factories, ast.unparse(node.func))
        and "device" not in [keyword.arg for keyword in node.keywords]
    ]
    assert not unplaced


def test_the_product_knows_nothing_of_the_simulated_cards():
    files = (f for p in ("anyrank", "common", "launch") for f in (REPOSITORY / p).rglob("*.py"))
    assert not [file for file in files if "simulated" in file.read_text().lower()]


def test_adapters_use_only_the_public_api():
    files = list((REPOSITORY / "anyrank" / "adapters").rglob("*.py"))
    imports = [(m, name) for m, name in imports_of("anyrank") if m.startswith("anyrank.adapters.")]
    ours = {name for _, name in imports if folder_of(name) in ROW_OF}
    assert {name for name in ours if not name.startswith("anyrank.adapters.")} == {"anyrank"}
    # Nor what is private in a run or a step.
    reaching = re.compile(r"\b(run|step|world|joined\(\))\._(?!_)")
    assert not [file for file in files if reaching.search(file.read_text())]
    order = graphlib.TopologicalSorter()
    for module, name in imports:
        order.add(module, name, name.rpartition(".")[0])
    assert "anyrank.adapters.joining" in order.static_order()


def test_no_test_module_imports_another():
    assert not [pair for pair in imports_of("tests") if re.match(r"tests\..*\btest_", pair[1])]


def test_the_command_starts_without_torch():
    code = (
        "import sys, launch.app, launch.job, common.training.command; "
        "launch.app.make_app(); exit('torch' in sys.modules)"
    )
    assert subprocess.run([PYTHON, "-c", code], cwd=REPOSITORY).returncode == 0


def test_help_lists_every_command_without_importing_one():
    def help_of(*words):
        done = subprocess.run(
            [PYTHON, *words, "--help"], cwd=REPOSITORY, capture_output=True, text=True
        )
        return done.stdout, done.stderr

    quick, imports = help_of("-X", "importtime", "-m", "anyrank")
    whole, _ = help_of("-c", "from launch.app import make_app; make_app()(prog_name='anyrank')")
    assert quick == whole
    assert "verify" in quick
    assert "launch.app" in imports
    assert "pydantic" not in imports
