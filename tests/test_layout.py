import ast
import re
import subprocess

import pytest

from tests.support.processes import PYTHON, REPOSITORY


def imports_of(package):
    for file in (REPOSITORY / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("common", ("trainers.", "launch.", "anyrank.", "tests.")),
        ("trainers", ("launch.", "tests.", "torch.distributed.")),
        ("launch", ("tests.", "benchmarks.")),
        ("examples", ("common.", "launch.", "trainers.")),
    ],
)
def test_imports_run_downward(package, forbidden):
    imports = list(imports_of(package))
    assert imports
    assert not [(file, name) for file, name in imports if f"{name}.".startswith(forbidden)]


def test_links_in_the_docs_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page, anchor)


def test_the_command_starts_without_torch():
    code = (
        "import sys, launch.commands, launch.job, common.training.command; "
        "launch.commands.make_app(); exit('torch' in sys.modules)"
    )
    assert subprocess.run([PYTHON, "-c", code], cwd=REPOSITORY).returncode == 0


def test_help_lists_every_command_without_importing_one():
    def help_of(*words):
        done = subprocess.run(
            [PYTHON, *words, "--help"], cwd=REPOSITORY, capture_output=True, text=True
        )
        return done.stdout, done.stderr

    quick, imports = help_of("-X", "importtime", "-m", "anyrank")
    whole, _ = help_of(
        "-c", "from launch.commands import make_app; make_app()(prog_name='anyrank')"
    )
    assert quick == whole
    assert "verify" in quick
    assert "launch.commands" in imports
    assert "pydantic" not in imports
