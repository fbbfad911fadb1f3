"""The public names, which are imported from `graphmill.engine`."""

from graphmill.engine.effort import Effort
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.files import atomic_write
from graphmill.engine.gates.accuracy.answers import Answers
from graphmill.engine.gates.accuracy.findings import Finding
from graphmill.engine.gates.accuracy.gate import labelled_gate
from graphmill.engine.gates.reach import unreached_nodes
from graphmill.engine.gates.trial import Trial
from graphmill.engine.goal import Goal
from graphmill.engine.model.graphs import op_name, reads, subgraphs, walk
from graphmill.engine.model.noise import with_fixed_noise
from graphmill.engine.model.operators import (
    BROADCASTING,
    COMMUTATIVE,
    PLAIN_TYPES,
    RANDOM,
    REDUCTIONS,
    RESHAPES,
    UNARY,
    OperatorFacts,
    attribute_key,
    is_pure,
)
from graphmill.engine.model.tensors import chunks, constant, tensor_bytes
from graphmill.engine.one_model import Optimized, optimize
from graphmill.engine.option_types import File, Names, Size, parse_size
from graphmill.engine.passes.context import Context, Retries
from graphmill.engine.passes.discovery import hookimpl
from graphmill.engine.passes.lowering import lower
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.passes.remembered import Remembered, architecture_key
from graphmill.engine.progress import report_progress
from graphmill.engine.result import Cost, Judgement, OperatorTimes, PassReport, Result, Timing
from graphmill.engine.rewrite.builder import Builder, Ints
from graphmill.engine.rewrite.editor import Value
from graphmill.engine.rewrite.graph_editor import GraphEditor, expose
from graphmill.engine.rewrite.pattern import (
    CONSTANT,
    ONES,
    ZEROS,
    Pattern,
    Where,
    op,
    variables,
)
from graphmill.engine.rewrite.rule import (
    Replacement,
    Rule,
    made_by,
    operand,
    operands,
    optional_operand,
    require,
    rule,
    scalar,
    scaling,
)
from graphmill.engine.runtime.evaluation import evaluate
from graphmill.engine.runtime.footprint import added_memory
from graphmill.engine.runtime.profile import NodeTime, Profile
from graphmill.engine.runtime.sessions import Mode, open_session
from graphmill.engine.runtime.submodel import submodel
from graphmill.engine.runtime.target import Target, machine
from graphmill.engine.runtime.timing import time_rounds
from graphmill.engine.runtime.values import Run, runner
from graphmill.engine.samples.dataset import Dataset, real_samples
from graphmill.engine.samples.readers import Misfit, SampleFile, read_arrays
from graphmill.engine.samples.scripts import Script, with_token_steps
from graphmill.engine.samples.state import State, empty_cache, find_state
from graphmill.engine.samples.workloads import Workload, workloads
from graphmill.engine.settings import Group, Metric, Options, Settings, Verification
from graphmill.engine.shapes.dims import Dim, at_least, factorize, product, size_at
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.rules import broadcast_shapes, slice_range
from graphmill.engine.shapes.site import Array, Fact, Shape, ShapeRule, Site, Unknown, static
from graphmill.engine.shapes.substitution import assuming_filled
from graphmill.engine.verify.check import sample_inputs
from graphmill.engine.workers import StartWorkers, Workers

__all__ = [
    "BROADCASTING",
    "COMMUTATIVE",
    "CONSTANT",
    "ONES",
    "PLAIN_TYPES",
    "RANDOM",
    "REDUCTIONS",
    "RESHAPES",
    "UNARY",
    "ZEROS",
    "Answers",
    "Array",
    "Builder",
    "ConfigError",
    "Context",
    "Cost",
    "Dataset",
    "Dim",
    "Effort",
    "Fact",
    "File",
    "Finding",
    "Goal",
    "GraphEditor",
    "Group",
    "Ints",
    "Judgement",
    "Metric",
    "Misfit",
    "Mode",
    "ModelError",
    "Names",
    "NodeTime",
    "OperatorFacts",
    "OperatorTimes",
    "Optimized",
    "Options",
    "PassReport",
    "Pattern",
    "Profile",
    "Registry",
    "Remembered",
    "Replacement",
    "Result",
    "Retries",
    "Rule",
    "Run",
    "SampleFile",
    "Script",
    "Settings",
    "Shape",
    "ShapeRule",
    "Shapes",
    "Site",
    "Size",
    "StartWorkers",
    "State",
    "Target",
    "Timing",
    "Trial",
    "Unknown",
    "Value",
    "Verification",
    "Where",
    "Workers",
    "Workload",
    "added_memory",
    "architecture_key",
    "assuming_filled",
    "at_least",
    "atomic_write",
    "attribute_key",
    "broadcast_shapes",
    "chunks",
    "constant",
    "empty_cache",
    "evaluate",
    "expose",
    "factorize",
    "find_state",
    "hookimpl",
    "is_pure",
    "labelled_gate",
    "load_plugins",
    "lower",
    "machine",
    "made_by",
    "op",
    "op_name",
    "open_session",
    "operand",
    "operands",
    "optimize",
    "optional_operand",
    "parse_size",
    "product",
    "read_arrays",
    "reads",
    "real_samples",
    "report_progress",
    "require",
    "rule",
    "runner",
    "sample_inputs",
    "scalar",
    "scaling",
    "size_at",
    "slice_range",
    "static",
    "subgraphs",
    "submodel",
    "tensor_bytes",
    "time_rounds",
    "unreached_nodes",
    "variables",
    "walk",
    "with_fixed_noise",
    "with_token_steps",
    "workloads",
]
