"""anyrank new"""

import importlib.util
import keyword
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.errors import Refusal, refusing_os_errors
from trainers import TRAINERS


def new(
    name: Annotated[str, Argument(help="Of the module, such as my_model.")],
    loop: Annotated[
        bool, Option("--loop/--trainer", help="A script with its own loop, or a Trainer class.")
    ] = False,
) -> None:
    """Write a small trainer or training script that works, as NAME.py, to make your own."""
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
    template = Path(__file__).parents[1] / ("loop_template.py" if loop else "template.py")
    text = re.sub("my_trainer|my_loop", name, template.read_text().replace("MyTrainer", class_name))
    with refusing_os_errors(f"write {path}", "Work in another folder."):
        path.write_text(text)
    target = path if loop else name
    print(f"Wrote {path}. Next: `anyrank run {target} --nproc 2`, and `anyrank verify {target}`.")
