from tests.plugins.cases import case, table_test

F = "(float[N,3] x) => (float[N,3] y)"
INTS = "(int32[N,3] x) => (int32[N,3] y)"
B = "(bool[N,3] x) => (bool[N,3] y)"
WIDE = "(float[N,1] x) => (float[N,3] y)"
PRODUCT = "(float[N,2] x) => (float[N,3] y)"
BYTES = "(uint8[N,2] x) => (int32[N,3] y)"
QUANTIZED = "(uint8[1,2] x) => (uint8[1,1] y)"
ROWS = "s = Shape(x) n = Gather(s, [0]) t = Concat<axis=0>(n, [3])"
ZERO_MATRIX = "float[2,3]{0,0,0,0,0,0}"

test_arithmetic = table_test([
    case("mul-one", F, "t = Mul(1.0, x) y = Relu(t)", "y = Relu(x)"),
    case("mul-one", F, "s = Shape(x) o = ConstantOfShape<value=float[1]{1}>(s) t = Mul(x, o) y = Relu(t)", "y = Relu(x)"),
    case("mul-one", F, "o = Constant<value_float=1.0>() t = Mul(x, o) y = Relu(t)", "y = Relu(x)"),
    case("mul-one", WIDE, "y = Mul(x, float[3]{1,1,1})", "y = Expand(x, [3])"),
    case("mul-one", B, "t = And(x, bool{1}) y = Not(t)", "y = Not(x)"),
    case("mul-one", F, "y = Mul(x, float[3]{1,1,2})", None),
    case("mul-one", F, "y = Mul(x, 1.0000001)", None),
    case("div-one", INTS, "t = Div(x, int32{1}) y = Neg(t)", "y = Neg(x)"),
    case("pow-one", F, "t = Pow(x, 1.0) y = Neg(t)", "y = Neg(x)"),
    case("or-false", B, "t = Or(bool{0}, x) y = Not(t)", "y = Not(x)"),
    case("or-true", B, "y = Or(x, bool{1})", "s = Shape(x) y = Expand(bool{1}, s)"),
    case("add-zero", F, "t = Add(0.0, x) y = Tanh(t)", "y = Tanh(x)"),
    case("add-zero", F, "t = Add(x, 0.0) n = Neg(t) y = Div(2.0, n)", None),
    case("add-zero", F, "t = Add(x, 0.0) y = Pow(t, -3.0)", None),
    case("add-zero", F, "t = Add(x, 0.0) e = Exp(t) y = Div(2.0, e)", "e = Exp(x) y = Div(2.0, e)"),
    case("add-zero", F, "t = Add(x, -0.0) y = Reciprocal(t)", "y = Reciprocal(x)"),
    case("add-zero", F, "t = Add(x, 0.0) y = Reciprocal(t)", "y = Reciprocal(x)", math="finite"),
    case("sub-zero", F, "t = Sub(x, 0.0) y = Reciprocal(t)", "y = Reciprocal(x)"),
    case("sub-zero", F, "t = Sub(x, -0.0) y = Reciprocal(t)", None),
    case("zero-minus", F, "y = Sub(0.0, x)", "y = Neg(x)"),
    case("zero-minus", F, "t = Sub(0.0, x) y = Reciprocal(t)", None),
    case("zero-minus", "(uint32[2] x) => (uint32[2] y)", "y = Sub(uint32{0}, x)", None),
    case("one-over", F, "y = Div(1.0, x)", "y = Reciprocal(x)"),
    case("one-over", INTS, "y = Div(int32{1}, x)", None),
    case("mul-zero", F, "y = Mul(x, 0.0)", None),
    case("mul-zero", F, "y = Mul(x, 0.0)", "s = Shape(x) y = Expand(0.0, s)", math="finite"),
    case("mul-zero", "(int8[2] x) => (int8[2] y)", "y = Mul(x, int8{0})", "y = Constant<value=int8[2]{0,0}>()"),
    case("mul-zero", B, "y = And(x, bool{0})", "s = Shape(x) y = Expand(bool{0}, s)"),
    case("zero-over", F, "y = Div(0.0, x)", None, math="finite"),
    case("zero-over", F, "y = Div(0.0, x)", "s = Shape(x) y = Expand(0.0, s)", math="aggressive"),
    case("double-negation", B, "a = Not(x) c = Not(a) y = Xor(c, bool{1})", "y = Xor(x, bool{1})"),
    case("matmul-zero", PRODUCT, f"y = MatMul(x, {ZERO_MATRIX})", None),
    case("matmul-zero", PRODUCT, f"y = MatMul(x, {ZERO_MATRIX})", f"{ROWS} y = Expand(0.0, t)", math="finite"),
    case(
        "matmul-zero", PRODUCT, f"y = Gemm<beta=2.0>(x, {ZERO_MATRIX}, float[3]{{1,2,3}})",
        f"{ROWS} y = Expand(float[3]{{2,4,6}}, t)", math="finite",
    ),
    case(
        "matmul-zero", BYTES, 'y = MatMulInteger(x, uint8[2,3]{7,7,7,7,7,7}, "", uint8{7})',
        f"{ROWS} y = Expand(int32{{0}}, t)",
    ),
    case("matmul-zero", BYTES, 'y = MatMulInteger(x, uint8[2,3]{0,0,0,0,0,0}, "", uint8{7})', None),
    case(
        "quantized-matmul-zero", QUANTIZED,
        "y = QLinearMatMul(x, 0.5, uint8{1}, uint8[2,1]{4,4}, 0.5, uint8{4}, 0.5, uint8{9})",
        "y = Constant<value=uint8[1,1]{9}>()",
    ),
    case(
        "quantized-matmul-zero", QUANTIZED,
        "y = QLinearMatMul(x, 0.5, uint8{1}, uint8[2,1]{0,0}, 0.5, uint8{4}, 0.5, uint8{9})", None,
    ),
])  # fmt: skip
