"""The private parts of libraries that the package uses. An upgrade that drops one fails here, by its name."""

import ast

import torch
from helpers import ROOT, plain_trainer
from lightning.fabric.utilities import distributed

PUBLIC = {"_exit", "_replace", "_fields", "_asdict", "_make"}


def private_parts():
    """Each name, and what must have it."""
    return {
        **dict.fromkeys(["_foreach_add_", "_foreach_lerp_", "_foreach_mul_"], torch),
        "_step_supports_amp_scaling": torch.optim.AdamW([torch.zeros(1)], fused=True),
        "_get_default_store": torch.distributed.distributed_c10d,
        **dict.fromkeys(["_batches_that_stepped", "_broadcast_sigterm_tensor"], plain_trainer().fit_loop.epoch_loop),
        "_destroy_dist_connection": distributed,
    }


def test_the_private_parts_are_still_there():
    assert [name for name, owner in private_parts().items() if not hasattr(owner, name)] == []


def test_the_package_uses_no_others():
    files = [*(ROOT / "icl_lightning").rglob("*.py"), *(ROOT / "cli").glob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    read, written = ({node.attr for node in attributes if isinstance(node.ctx, kind)} for kind in (ast.Load, ast.Store))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {word for line in imports for word in line.replace(".", " ").replace(",", " ").split()}
    # A name is ours if we define it, or both set and read it.
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)} | (read & written)
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    foreign = {name for name in (read | written | imported) - ours if name.startswith("_") and name[1:2] != "_"}
    assert foreign - PUBLIC == {*private_parts(), "_no_weight_decay"}  # A mark that others set, by convention.
