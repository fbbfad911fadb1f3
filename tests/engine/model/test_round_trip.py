"""What is loaded and saved again is what was there."""

import mmap
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphmill.engine import ModelError, open_session
from graphmill.engine.model import save
from graphmill.engine.model.external import data_files
from graphmill.engine.model.load import load_model
from graphmill.engine.model.tensors import StoredTensor
from graphmill.engine.testing import parse_model
from tests.engine.model.saving import save_model

WEIGHT = np.arange(4096, dtype=np.float32).reshape(64, 64)


def weighted(weight=WEIGHT):
    model = parse_model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def nested():
    """Large tensors in a Constant, a subgraph's initializer and a function."""
    model = parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        g (float[64, 64] x, bool c) => (float[64, 64] y) {
            k = Constant <value = float {0}> ()
            a = Add(x, k)
            b = If(c) <then_branch = t () => (float[64, 64] p) { p = Add(a, w) },
                       else_branch = e () => (float[64, 64] q) { q = Neg(a) }>
            y = own.Shift(b)
        }
        <domain: "own", opset_import: ["" : 18]>
        Shift (i) => (o) { s = Constant <value = float {0}> ()  o = Add(i, s) }""")
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHT))
    model.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(2 * WEIGHT, "w"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(4 * WEIGHT))
    return model


def sparse():
    model = parse_model("g (float[2, 3] x) => (float[2, 3] y) { a = Add(x, w)  y = Add(a, k) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    tensor = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1, 4])), [2, 3])
    model.graph.sparse_initializer.append(tensor)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=tensor))
    return model


def zip_map():
    return parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (float[N, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (x)
        }""")


def annotated():
    model = weighted()
    model.doc_string, model.graph.node[0].name = "doc", "node_MatMul_7"
    model.metadata_props.add(key="license", value="é")
    model.graph.initializer[0].doc_string = "weights"
    model.graph.initializer[0].metadata_props.add(key="origin", value="layer 1")
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1), "small"))
    model.graph.initializer[1].metadata_props.add(key="origin", value="layer 2")
    model.graph.node[0].attribute.append(helper.make_attribute("blobs", [b"\xff\xfe", b"ok"]))
    return model


def printed(model):
    """Protobuf tells an empty field from an absent one, and ONNX does not."""
    return [line for line in str(model).splitlines() if not line.endswith(': ""')]


def round_trip(model, folder, **options):
    onnx.save(model, folder / "in.onnx", **options)
    return save_model(load_model(folder / "in.onnx"), folder / "out" / "m.onnx")


@pytest.mark.parametrize("build", [weighted, nested, sparse, zip_map, annotated])
def test_nothing_is_lost_or_added(build, tmp_path):
    (path,) = round_trip(build(), tmp_path)
    assert printed(onnx.load(path)) == printed(build())


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_stays_external_wherever_it_is(one_file, tmp_path):
    options = {"all_tensors_to_one_file": one_file, "convert_attribute": True, "size_threshold": 0}
    *data, path = round_trip(nested(), tmp_path, save_as_external_data=True, **options)
    assert len(data) == len(data_files(tmp_path / "in.onnx")) == (1 if one_file else 3)
    assert data_files(path) == [file.name for file in data]
    assert sum(file.stat().st_size for file in data) == 3 * WEIGHT.nbytes
    feeds = {"x": np.zeros((64, 64), np.float32), "c": np.array(True)}
    np.testing.assert_array_equal(open_session(path).run(None, feeds)[0], 7 * WEIGHT)


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.float16, np.int8, bool, ml_dtypes.bfloat16, ml_dtypes.int4]
)
@pytest.mark.parametrize("raw", [True, False])
def test_weights_read_as_they_were_written(dtype, raw, tmp_path):
    array = (np.arange(4099) % 7).astype(dtype)
    model, kind = weighted(array), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    if not raw:
        model.graph.initializer[0].CopyFrom(helper.make_tensor("w", kind, array.shape, array))
    (path,) = round_trip(model, tmp_path)
    assert path.stat().st_size <= model.ByteSize()
    tensor = load_model(path).graph.initializers["w"].const_value
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_large_weights_are_mapped_and_streamed(tmp_path):
    weight = np.arange(1 << 22, dtype=np.float32).reshape(64, -1)
    onnx.save(weighted(weight), tmp_path / "in.onnx")
    tracemalloc.start()
    model = load_model(tmp_path / "in.onnx")
    save_model(model, tmp_path / "out.onnx")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < weight.nbytes / 4
    tensor = model.graph.initializers["w"].const_value
    assert isinstance(tensor, StoredTensor)
    assert isinstance(tensor.numpy().base.base.obj, mmap.mmap)
    np.testing.assert_array_equal(tensor.numpy(), weight)


def test_a_lazy_weight_is_computed_once_and_checked(tmp_path):
    model, calls = ir.from_proto(weighted()), []

    def transposed():
        calls.append(1)
        return ir.tensor(WEIGHT.T)

    weight = model.graph.initializers["w"]
    weight.const_value = ir.LazyTensor(transposed, ir.DataType.FLOAT, ir.Shape([64, 64]))
    (path,) = save_model(model, tmp_path / "m.onnx")
    assert calls == [1]
    weight.const_value = ir.LazyTensor(transposed, ir.DataType.FLOAT, ir.Shape([64, 65]))
    with pytest.raises(ValueError, match="gave 16384 bytes"):
        save_model(model, path)
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]
    saved = numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    np.testing.assert_array_equal(saved, WEIGHT.T)


def test_data_goes_external_near_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_INLINE_BYTES", WEIGHT.nbytes)
    data, _ = round_trip(weighted(), tmp_path)
    assert (data.name, data.read_bytes()) == ("m.onnx_data", WEIGHT.tobytes())


def test_data_in_several_blocks_is_left_to_protobuf(tmp_path):
    halves = [
        TensorProto(float_data=half.ravel()).SerializeToString() for half in np.split(WEIGHT, 2)
    ]
    tensor = TensorProto(name="w", dims=[64, 64], data_type=1).SerializeToString() + b"".join(
        halves
    )

    def field(number, data):
        size = len(data)
        return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data

    model = weighted()
    model.graph.ClearField("initializer")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString() + field(7, field(5, tensor)))
    loaded = load_model(tmp_path / "m.onnx").graph.initializers["w"].const_value
    np.testing.assert_array_equal(loaded.numpy(), WEIGHT)


def test_a_source_that_changes_after_loading_is_noticed(tmp_path):
    onnx.save(weighted(), tmp_path / "in.onnx")
    model = load_model(tmp_path / "in.onnx")
    onnx.save(weighted(WEIGHT[:32]), tmp_path / "in.onnx")
    with pytest.raises(ModelError, match="changed while it was being read"):
        save_model(model, tmp_path / "out.onnx")
