"""The public names, which are imported from `graphmill.engine`."""

from graphmill.engine.chain import run_chain
from graphmill.engine.constants import constant
from graphmill.engine.context import Context
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.evaluation import evaluate
from graphmill.engine.graphs import count_operators, op_name, reads, subgraphs, walk
from graphmill.engine.host import Registry, hookimpl, load_plugins
from graphmill.engine.one_model import Optimized, optimize
from graphmill.engine.operators import (
    BROADCASTING,
    COMMUTATIVE,
    REDUCTIONS,
    UNARY,
    attribute_key,
    is_pure,
)
from graphmill.engine.pipeline import optimize_file
from graphmill.engine.result import PassReport, Result
from graphmill.engine.rewrite.builder import Builder, Ints, Value
from graphmill.engine.rewrite.pattern import (
    CONSTANT,
    ONES,
    ZEROS,
    Pattern,
    Var,
    Where,
    op,
    variables,
)
from graphmill.engine.rewrite.rule import Replacement, Rule, rule
from graphmill.engine.runtime import open_session
from graphmill.engine.settings import Group, Options, Settings, Verification
from graphmill.engine.shapes.dims import Dim, Poly, at_least, product, size_at
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.rules import broadcast_shapes, slice_range
from graphmill.engine.shapes.site import Array, Fact, Shape, ShapeRule, Site, Unknown, static
from graphmill.engine.storage.load import external_files, load_model
from graphmill.engine.storage.save import save_model
from graphmill.engine.storage.tensors import chunks
from graphmill.engine.verify import sample_inputs, verify_files

__all__ = [
    "BROADCASTING",
    "COMMUTATIVE",
    "CONSTANT",
    "ONES",
    "REDUCTIONS",
    "UNARY",
    "ZEROS",
    "Array",
    "Builder",
    "ConfigError",
    "Context",
    "Dim",
    "Fact",
    "Group",
    "Ints",
    "ModelError",
    "Optimized",
    "Options",
    "PassReport",
    "Pattern",
    "Poly",
    "Registry",
    "Replacement",
    "Result",
    "Rule",
    "Settings",
    "Shape",
    "ShapeRule",
    "Shapes",
    "Site",
    "Unknown",
    "Value",
    "Var",
    "Verification",
    "Where",
    "at_least",
    "attribute_key",
    "broadcast_shapes",
    "chunks",
    "constant",
    "count_operators",
    "evaluate",
    "external_files",
    "hookimpl",
    "is_pure",
    "load_model",
    "load_plugins",
    "op",
    "op_name",
    "open_session",
    "optimize",
    "optimize_file",
    "product",
    "reads",
    "rule",
    "run_chain",
    "sample_inputs",
    "save_model",
    "size_at",
    "slice_range",
    "static",
    "subgraphs",
    "variables",
    "verify_files",
    "walk",
]
