"""A generator as ONNX or as torch.export's archive, for any batch, checked against the original."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import Failure, Refusal
from common.extras import import_extra
from common.pictures.sampling.sampler import Portable, Sampler

Program = Callable[[dict[str, Tensor]], Tensor]

_TRACED, _CHECKED = 2, (1, 3)
# A quarter of one of the 256 levels.
_TOLERANCE = 2e-3

log = logging.getLogger("anyrank")


@torch.no_grad()
def write_portable(sampler: Sampler, form: str, folder: Path) -> None:
    """As generator.onnx or generator.pt2, beside signature.json."""
    checks = [sampler.portable(count) for count in _CHECKED]
    traced, path = sampler.portable(_TRACED), folder / f"generator.{form}"
    try:
        program = (_as_onnx if form == "onnx" else _as_pt2)(_exported(traced), traced, path)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Refusal(
            f"ONNX cannot hold this generator: {cause:.300}", "Use --format pt2."
        ) from error
    worst = max(
        float((program(check.inputs) - check.images).abs().nan_to_num(9).max()) for check in checks
    )
    if worst > _TOLERANCE * max(1, float(traced.images.abs().max())):
        raise Failure(
            f"As {form}, the generator's pictures are off by {worst:.2g}. Nothing was written.",
            "If it draws random numbers, make those its inputs. Or export it as safetensors.",
        )
    signature = {
        "inputs": {name: _described(tensor) for name, tensor in traced.inputs.items()},
        "outputs": {"images": _described(traced.images)},
        "classes": sampler.class_names,
        "largest_error": worst,
    }
    (folder / "signature.json").write_text(json.dumps(signature, indent=1) + "\n")
    log.info(
        "%s takes %s. It is within %.1g of the model.", path.name, ", ".join(traced.inputs), worst
    )


def _exported(portable: Portable) -> torch.export.ExportedProgram:
    inputs = tuple(tensor.contiguous() for tensor in portable.inputs.values())
    shapes: Any = torch.export.ShapesCollection()
    for tensor in inputs:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    try:
        program = torch.export.export(portable.module, inputs, dynamic_shapes=shapes)
    except Exception as error:  # It raises whatever the model's code does on fake tensors.
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"torch.export cannot trace this generator: {cause:.300}",
            "Use x.shape[0] for len(x), and read no tensor's values. Or export it as safetensors.",
        ) from error
    # torch 2.9 makes checks of several inputs from these that cannot run.
    program.example_inputs = None
    return program


def _as_pt2(program: torch.export.ExportedProgram, portable: Portable, path: Path) -> Program:
    # They name the files of whoever exports it.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)
    loaded = torch.export.load(path).module()
    return lambda inputs: loaded(*inputs.values())


def _as_onnx(program: torch.export.ExportedProgram, portable: Portable, path: Path) -> Program:
    import_extra("onnxscript", "onnx", "ONNX")
    runtime = import_extra("onnxruntime", "onnx", "Checking ONNX")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        names = list(portable.inputs)
        model: Any = torch.onnx.export(
            program, (), input_names=names, output_names=["images"], verbose=False
        )
    for node in model.model.graph:
        node.metadata_props.clear()
    model.save(path)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(
        session.run(None, {name: tensor.contiguous().numpy() for name, tensor in inputs.items()})[0]
    )


def _described(tensor: Tensor) -> dict[str, Any]:
    return {"type": str(tensor.dtype).removeprefix("torch."), "shape": ["batch", *tensor.shape[1:]]}
