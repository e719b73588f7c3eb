"""anyrank new"""

import importlib.util
import keyword
import re
from pathlib import Path
from typing import Annotated

from typer import Argument

from common.errors import Refusal, refusing_os_errors
from trainers import TRAINERS

_TEMPLATE = Path(__file__).with_name("template.py")


def new(name: Annotated[str, Argument(help="Of the module, such as my_model.")]) -> None:
    """Write a small trainer that works, as NAME.py, for you to make your own."""
    name = name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise Refusal(
            f"Python cannot import a module called '{name}'.",
            "Use letters, digits and underscores, as in my_model.",
        )
    path = Path(f"{name}.py")
    if path.exists() or Path(name, "__init__.py").exists():
        raise Refusal(f"{name} exists here already.", "Choose another name.")
    installed = importlib.util.find_spec(name)
    if name in TRAINERS or (installed and installed.origin):
        raise Refusal(f"'{name}' is the name of a module or trainer already.", f"Try my_{name}.")
    class_name = "".join(word.capitalize() for word in name.split("_")) + "Trainer"
    text = _TEMPLATE.read_text().replace("MyTrainer", class_name).replace("my_trainer", name)
    with refusing_os_errors(f"write {path}", "Work in another folder."):
        path.write_text(text)
    print(f"Wrote {path}. Next: `anyrank run {name} --nproc 2`, and `anyrank verify {name}`.")
