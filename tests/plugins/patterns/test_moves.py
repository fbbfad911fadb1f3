from tests.plugins.cases import case, table_test

END = 2**63 - 1
SIZES = "s = Shape(x) n = Gather(s, [0]) m = Gather(s, [1])"


def head(source, rank):
    return f"(float[{source}] x) => (float[{','.join('?' * rank)}] y)"


NM4 = head("N,M,4", 3)
IMAGE = "(float[N,2,3,4] x, float[N,2,3,4] z) => (float[?,?,?,?] y)"
LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"

test_views = table_test([
    case("same-shape", NM4, "s = Shape(x) t = Reshape(x, s) y = Relu(t)", "y = Relu(x)"),
    case("same-shape", head("N,1", 2), "y = Expand(x, [1,3])", None),
    case("merge-views", head("N", 3), "t = Unsqueeze(x, [0]) y = Unsqueeze(t, [2])", "y = Unsqueeze(x, [0,2])", target="onnxruntime"),
    case("merge-views", head("N", 3), "t = Unsqueeze(x, [0]) y = Unsqueeze(t, [2])", None),
    case("merge-views", head("N", 3), "r = Neg(x) t = Unsqueeze(r, [0]) y = Unsqueeze(t, [2])", "r = Neg(x) y = Reshape(r, [1,-1,1])"),
    case("merge-views", head("N,6", 3), "t = Reshape(x, [-1]) y = Reshape(t, [-1,2,3])", "y = Reshape(x, [0,2,3])"),
    case("merge-views", head("N,1,4", 2), "t = Transpose<perm=[1,0,2]>(x) y = Squeeze(t, [0])", "y = Squeeze(x, [1])"),
    case("merge-views", head("N,2,4", 1), "t = Transpose<perm=[1,0,2]>(x) y = Reshape(t, [-1])", None),
    case("constant-reshape", head("N,M,4", 4), f"{SIZES} t = Concat<axis=0>(n, m, [2,2]) y = Reshape(x, t)", "y = Reshape(x, [0,0,2,2])"),
    # [0, -1] would fail on an empty batch.
    case("constant-reshape", head("N,M,4", 2), f"{SIZES} w = Mul(m, [4]) t = Concat<axis=0>(n, w) y = Reshape<allowzero=1>(x, t)", None),
    case("reduce-and-reshape", head("N,M,4", 2), "r = ReduceMax(x, [1]) y = Squeeze(r, [1])", "y = ReduceMax<keepdims=0>(x, [1])"),
    case("reduce-and-reshape", NM4, "r = ReduceMax<keepdims=0>(x, [1]) y = Unsqueeze(r, [0])", None),
    case("constant-expand", head("N,M,1", 3), f"{SIZES} t = Concat<axis=0>(n, m, [3]) y = Expand(x, t)", "y = Expand(x, [1,1,3])"),
    case(
        "rebuild-sizes", head("N,M,4", 2),
        "s = Shape(x) n = Gather(s, #0) m = Gather(s, #1) a = Unsqueeze(m, [0]) c = Unsqueeze(n, [0]) t = Concat<axis=0>(a, c) y = ConstantOfShape(t)",
        "s = Shape(x) t = Gather(s, [1,0]) y = ConstantOfShape(t)",
    ),
    case(
        "batched-transpose", head("N,2,M,4", 4),
        """s = Shape(x) n = Gather(s, [0]) m = Gather(s, [2]) a = Concat<axis=0>([-1], m, [4]) f = Reshape(x, a)
        t = Transpose<perm=[0,2,1]>(f) c = Concat<axis=0>(n, [2,4], m) y = Reshape(t, c)""",
        "y = Transpose<perm=[0,1,3,2]>(x)",
    ),
    case("batched-transpose", head("2,3,5,4", 4), "f = Reshape(x, [6,4,5]) t = Transpose<perm=[0,2,1]>(f) y = Reshape(t, [2,3,4,5])", None),
])  # fmt: skip

test_transposes = table_test([
    case("merge-transposes", IMAGE, f"t = {LAST}(x) y = {LAST}(t)", f"y = {FIRST}(x)"),
    case("identity-transpose", NM4, "t = Transpose<perm=[0,1,2]>(x) y = Relu(t)", "y = Relu(x)"),
    case(
        "sink-transpose", IMAGE,
        f"""a = {LAST}(x) c = {LAST}(z) d = Mul(a, float[2]{{2,3}}) e = Sigmoid(d) f = Mul(d, e) g = Concat<axis=3>(f, c)
        p = Pad(g, [0,1,0,0,0,0,2,0]) q = Slice(p, [1], [3], [2]) y = {FIRST}(q)""",
        """d = Mul(x, float[1,2,1,1]{2,3}) e = Sigmoid(d) f = Mul(d, e) g = Concat<axis=1>(f, z)
        p = Pad(g, [0,0,1,0,0,0,0,2]) y = Slice(p, [1], [3], [3])""",
    ),
    case(
        "sink-transpose", head("N,2,3,4", 2), f"a = {LAST}(x) r = Relu(a) y = ReduceMean<keepdims=0>(r, [1,2])",
        "r = Relu(x) y = ReduceMean<keepdims=0>(r, [2,3])",
    ),
    case("sink-transpose", IMAGE, f"a = {LAST}(x) y = Relu(a)", None),
    case("sink-transpose", IMAGE, f"a = {LAST}(x) m = ReduceMean(a, [3]) d = Sub(a, m) y = {FIRST}(d)", None),
])  # fmt: skip

test_pieces = table_test([
    case("whole-slice", NM4, f"t = Slice(x, [0], [{END}], [1]) y = Relu(t)", "y = Relu(x)"),
    case("whole-slice", NM4, "y = Slice(x, [0], [512], [1])", None),
    case("whole-split", NM4, "t = Split<axis=2>(x, [4]) y = Relu(t)", "y = Relu(x)"),
    case("empty-pad", NM4, "t = Pad(x, [0,0,0,0,0,0]) y = Relu(t)", "y = Relu(x)"),
    case("merge-slices", NM4, "t = Slice(x, [1], [3], [0]) y = Slice(t, [-2], [9], [1])", "y = Slice(x, [1,-2], [3,9], [0,1])"),
    case("merge-slices", head("20", 1), "t = Slice(x, [1], [18], [0], [2]) y = Slice(t, [2], [-1], [0], [3])", "y = Slice(x, [5], [17], [0], [6])"),
    case("merge-slices", head("N", 1), "t = Slice(x, [1], [18]) y = Slice(t, [2], [-1])", None),
    case(
        "slices-to-split", NM4, f"c = Slice(x, [2], [{END}], [2]) r = Relu(c) a = Slice(x, [0], [2], [-1]) y = Sub(a, r)",
        "a, c = Split<axis=2>(x, [2,2]) r = Relu(c) y = Sub(a, r)",
    ),
    case("slices-to-split", NM4, "a = Slice(x, [0], [2], [2]) c = Slice(x, [1], [3], [2]) y = Sub(a, c)", None),
    case("piece-of-concat", NM4, "e = Exp(x) j = Concat<axis=2>(x, e) t = Slice(j, [4], [8], [2]) y = Neg(t)", "e = Exp(x) y = Neg(e)"),
    case("piece-of-concat", NM4, "e = Exp(x) j = Concat<axis=2>(x, e) y = Slice(j, [3], [7], [2])", None),
    case("concat-of-pieces", NM4, "a, c = Split<axis=2>(x, [1,3]) j = Concat<axis=-1>(a, c) y = Neg(j)", "y = Neg(x)"),
    case("concat-of-pieces", NM4, "a, c = Split<axis=2>(x, [2,2]) y = Concat<axis=2>(c, a)", None),
    case("merge-concats", NM4, "e = Exp(x) j = Concat<axis=2>(x, e) y = Concat<axis=-1>(j, x)", "e = Exp(x) y = Concat<axis=-1>(x, e, x)"),
    case("merge-concats", NM4, "j = Concat<axis=1>(x, x) y = Concat<axis=2>(j, j)", None),
    case("gather-all", head("N,1", 1), "y = Gather<axis=1>(x, #0)", "y = Squeeze(x, [1])"),
    case("gather-all", head("N,2", 2), "y = Gather<axis=1>(x, [1,0])", None),
])  # fmt: skip

test_sequences = table_test([
    case(
        "sequence-to-split", NM4, "q = SplitToSequence<axis=2>(x, #3) a = SequenceAt(q, #0) c = SequenceAt(q, #-1) y = Sub(a, c)",
        "a, c = Split<axis=2>(x, [3,1]) y = Sub(a, c)",
    ),
    case("sequence-to-split", head("N,M,4", 2), "q = SplitToSequence<axis=2, keepdims=0>(x) y = SequenceAt(q, #1)", "y = Gather<axis=2>(x, #1)"),
    case("sequence-to-split", NM4, "q = SplitToSequence<axis=2, keepdims=0>(x, #1) y = SequenceAt(q, #0)", None),
    case("sequence-to-split", NM4, "q = SplitToSequence<axis=0>(x, #2) y = SequenceAt(q, #0)", None),
    case("sequence-item", NM4, "e = Exp(x) q = SequenceConstruct(x, x) r = SequenceInsert(q, e, #-1) y = SequenceAt(r, #1)", "y = Exp(x)"),
    case("sequence-length", "(float[N] x) => (int64 y)", "q = SequenceConstruct(x, x) y = SequenceLength(q)", "y = Constant<value=int64{2}>()"),
    case("sequence-to-concat", NM4, "q = SequenceEmpty() r = SequenceInsert(q, x) t = SequenceInsert(r, x) y = ConcatFromSequence<axis=1>(t)", "y = Concat<axis=1>(x, x)"),
])  # fmt: skip

SAME = "(float[N,3] x) => (float[N,3] y)"
test_elementwise = table_test([
    case("same-type", SAME, "t = Cast<to=1>(x) y = Relu(t)", "y = Relu(x)"),
    case("merge-casts", SAME, "d = Cast<to=11>(x) t = Cast<to=1>(d) y = Relu(t)", "y = Relu(x)"),
    case("merge-casts", "(bool[N] x) => (float[N] y)", "d = Cast<to=7>(x) y = Cast<to=1>(d)", "y = Cast<to=1>(x)"),
    case("merge-casts", SAME, "h = Cast<to=10>(x) y = Cast<to=1>(h)", None),
    case("merge-casts", "(int64[N] x) => (int64[N] y)", "d = Cast<to=11>(x) y = Cast<to=7>(d)", None),
    case("merge-casts", "(int32[N] x) => (int8[N] y)", "d = Cast<to=11>(x) y = Cast<to=3>(d)", None),
    case("implicit-broadcast", SAME, "s = Shape(x) e = Expand(float[3]{1,2,3}, s) y = Sub(x, e)", "y = Sub(x, float[3]{1,2,3})"),
    case("implicit-broadcast", head("N,1", 2), "e = Expand(x, [1,3]) y = Sub(x, e)", None),
    case("merge-expands", head("1,1", 2), "e = Expand(x, [2,1]) y = Expand(e, [1,3])", "y = Expand(x, [2,3])"),
    case("idempotent", SAME, "t = Abs(x) y = Abs(t)", "y = Abs(x)"),
    case("idempotent", SAME, "t = Floor(x) y = Abs(t)", None),
    case("merge-clips", SAME, "t = Relu(x) y = Clip(t, -1.0, 2.0)", "y = Clip(x, 0.0, 2.0)"),
    case("known-where", SAME, "e = Exp(x) t = Where(bool{0}, e, x) y = Neg(t)", "y = Neg(x)"),
    case("known-where", head("1", 1), "e = Exp(x) y = Where(bool[2]{1,1}, e, x)", None),
    case("negated-where", SAME, "c = Less(x, 1.0) n = Not(c) y = Where(n, x, 2.0)", "c = Less(x, 1.0) y = Where(c, 2.0, x)"),
    case("divide-by-root", SAME, "e = Exp(x) s = Sqrt(e) r = Reciprocal(s) y = Mul(r, x)", "e = Exp(x) s = Sqrt(e) y = Div(x, s)"),
    case("regroup-constants", SAME, "t = Mul(x, 2.0) y = Mul(3.0, t)", "y = Mul(x, 6.0)", math="finite"),
    case("regroup-constants", SAME, "t = Mul(x, 2.0) y = Mul(3.0, t)", None),
    case("regroup-constants", SAME, "t = Mul(x, 1.0e30) y = Mul(t, 1.0e30)", None, math="finite"),
    case("regroup-constants", "(int64[N] x) => (int64[N] y)", "t = Add(x, #2) y = Add(t, #3)", "y = Add(x, #5)"),
])  # fmt: skip
