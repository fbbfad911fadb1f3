from tests.plugins.cases import case, table_test

SIGNAL = "(float[N,2,4] x) => (float[N,2,?] y)"
TOKENS = "(float[N,M,2] x) => (float[?,?,?] y)"
MATRIX = "(float[N,2] x) => (float[N,2] y)"
KERNEL, W = "float[2,2,1]{1,2,3,4}", "float[2,2]{1,2,3,4}"
GATED = f"c = Conv(x, {KERNEL}) g = HardSigmoid<alpha=0.25>(c) m = Mul(g, x)"
NORM = "y = BatchNormalization<epsilon=0.0>(c, float[2]{2,3}, float[2]{1,-1}, float[2]{1,0}, float[2]{1,9})"

test_folds = table_test([
    case("fold-batch-norm", SIGNAL, f"c = Conv(x, {KERNEL}) {NORM}", "y = Conv(x, float[2,2,1]{2,4,3,4}, float[2]{-1,-1})"),
    case("fold-batch-norm", SIGNAL, f"c = ConvTranspose(x, {KERNEL}) {NORM}", "y = ConvTranspose(x, float[2,2,1]{2,2,6,4}, float[2]{-1,-1})"),
    case("fold-batch-norm", MATRIX, f"c = Gemm<transB=1>(x, {W}) {NORM}", "y = Gemm<transB=1>(x, float[2,2]{2,4,3,4}, float[2]{-1,-1})"),
    case("fold-batch-norm", MATRIX, f"c = MatMul(x, {W}) {NORM}", "m = MatMul(x, float[2,2]{2,2,6,4}) y = Add(m, float[2]{-1,-1})"),
    case("fold-batch-norm", "(float[N,2,2] x) => (float[N,2,2] y)", f"c = MatMul(x, {W}) {NORM}", None),
    case("fold-scale", SIGNAL, f"c = Conv(x, {KERNEL}, float[2]{{1,5}}) y = Mul(float[2,1]{{2,3}}, c)", "y = Conv(x, float[2,2,1]{2,4,9,12}, float[2]{2,15})"),
    case("fold-scale", TOKENS, f"m = MatMul(x, {W}) a = Add(float[2]{{2,6}}, m) y = Div(a, 2.0)", "m = MatMul(x, float[2,2]{0.5,1,1.5,2}) y = Add(m, float[2]{1,3})"),
    case("fold-scale", SIGNAL, f"c = Conv(x, {KERNEL}) y = Mul(c, float[4]{{1,2,3,4}})", None),
    case("fold-scale", SIGNAL, f"c = Conv(x, {KERNEL}) m = Mul(c, 2.0) y = Add(m, c)", None),
    case("fold-scale", SIGNAL, f"c = Conv(x, {KERNEL}) y = Mul(c, 1.0e38)", None),
    case("fold-scale", SIGNAL, f"c = Conv(x, {KERNEL}) y = Mul(c, 1.0e-30)", None),
    case("fold-scale", SIGNAL, f"c = Conv(x, {KERNEL}) y = Div(2.0, c)", None),
    case("fold-scale", "(float[N,2] x) => (float[1,N,2] y)", f"c = MatMul(x, {W}) y = Mul(c, float[1,1,1]{{2}})", None),
    case("fold-bias", SIGNAL, f"c = Conv(x, {KERNEL}) y = Sub(c, float[2,1]{{2,3}})", f"y = Conv(x, {KERNEL}, float[2]{{-2,-3}})"),
    case("fold-bias", SIGNAL, f"c = Conv(x, {KERNEL}, float[2]{{1,1}}) y = Add(c, 1.0e-9)", None),
    case(
        "fold-distant-scale", TOKENS,
        f"q = MatMul(x, {W}) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) y = Mul(s, 0.5)",
        "q = MatMul(x, float[2,2]{0.5,1,1.5,2}) k = Transpose<perm=[0,2,1]>(x) y = MatMul(q, k)",
    ),
    case("fold-distant-scale", TOKENS, f"q = MatMul(x, {W}) r = Relu(q) y = Mul(r, -2.0)", None),
    case(
        "gather-scales", TOKENS, "q = Mul(x, 0.5) t = Transpose<perm=[0,2,1]>(x) k = Mul(t, 0.25) y = MatMul(q, k)",
        "q = Mul(x, 0.125) t = Transpose<perm=[0,2,1]>(x) y = MatMul(q, t)",
    ),
    case("gather-scales", TOKENS, "q = Mul(x, 1.0e20) t = Transpose<perm=[0,2,1]>(x) k = Mul(t, 1.0e20) y = MatMul(q, k)", None),
    case("fold-input-scale", SIGNAL, f"t = Div(x, 2.0) y = Conv(t, {KERNEL})", "y = Conv(x, float[2,2,1]{0.5,1,1.5,2})"),
    case("fold-gated-residual", SIGNAL, f"{GATED} y = Add(x, m)", "c = Conv(x, float[2,2,1]{0.25,0.5,0.75,1}, float[2]{1.5,1.5}) g = Clip(c, 1.0, 2.0) y = Mul(x, g)"),
    case("fold-gated-residual", SIGNAL, f"{GATED} r = Relu(x) y = Add(r, m)", None),
    case("fold-gated-residual", SIGNAL, f"{GATED} a = Add(x, m) y = Sub(a, g)", None),
    case("fold-gated-residual", SIGNAL, f"{GATED} a = Add(x, m) y = Floor(a)", None),
    case("zero-bias", SIGNAL, f"y = Conv(x, {KERNEL}, float[2]{{0,0}})", f"y = Conv(x, {KERNEL})"),
    case("fold-pad", SIGNAL, f"p = Pad(x, [0,0,1,0,0,2]) y = Conv<pads=[1,0]>(p, {KERNEL})", f"y = Conv<pads=[2,2]>(x, {KERNEL})"),
    case("fold-pad", SIGNAL, "p = Pad(x, [0,0,1,0,0,1]) y = AveragePool<kernel_shape=[2]>(p)", "y = AveragePool<kernel_shape=[2], pads=[1,1], count_include_pad=1>(x)", target="onnxruntime"),
    case("fold-pad", SIGNAL, "p = Pad(x, [0,0,1,0,0,1]) y = AveragePool<kernel_shape=[2]>(p)", None),
    case("fold-pad", SIGNAL, "p = Pad(x, [0,0,1,0,0,1]) y = AveragePool<kernel_shape=[3], pads=[1,1]>(p)", None, target="onnxruntime"),
    case("fold-pad", SIGNAL.replace("4", "M"), "p = Pad(x, [0,0,1,0,0,1]) y = AveragePool<kernel_shape=[2]>(p)", None, target="onnxruntime"),
    case("fold-pad", SIGNAL, f'p = Pad<mode="reflect">(x, [0,0,1,0,0,1]) y = Conv(p, {KERNEL})', None),
    case("fold-pad", SIGNAL, f"p = Pad(x, [0,0,-1,0,0,1]) y = Conv(p, {KERNEL})", None),
    case("fold-pad", SIGNAL, f'p = Pad(x, [0,0,1,0,0,1]) y = Conv<auto_pad="SAME_UPPER">(p, {KERNEL})', None),
])  # fmt: skip

test_products = table_test([
    case(
        "unflatten-product", TOKENS,
        f"s = Shape(x) f = Reshape(x, [-1,2]) g = Gemm<transB=1>(f, {W}, float[2]{{5,6}}) y = Reshape(g, s)",
        "m = MatMul(x, float[2,2]{1,3,2,4}) y = Add(m, float[2]{5,6})",
    ),
    case("unflatten-product", TOKENS, f"s = Shape(x) f = Reshape(x, [-1,2]) g = Gemm<alpha=2.0>(f, {W}) y = Reshape(g, s)", None),
    case(
        "unflatten-batch", "(float[N,2,3,4] x) => (float[N,2,3,4] y)",
        """f = Reshape(x, [-1,3,4]) t = Transpose<perm=[0,2,1]>(f) s = MatMul(f, t) p = Softmax(s) o = MatMul(p, f)
        y = Reshape(o, [-1,2,3,4])""",
        "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) p = Softmax<axis=3>(s) y = MatMul(p, x)",
    ),
    case("unflatten-batch", "(float[N,2,3,3] x) => (float[N,2,3,3] y)", "f = Reshape(x, [-1,3,3]) p = Softmax<axis=0>(f) o = MatMul(p, f) y = Reshape(o, [-1,2,3,3])", None),
    case("matmul-to-gemm", MATRIX, f"m = MatMul(x, {W}) y = Add(m, float[2]{{5,6}})", f"y = Gemm(x, {W}, float[2]{{5,6}})", target="onnxruntime"),
    case("matmul-to-gemm", MATRIX, f"m = MatMul(x, {W}) y = Add(m, float[2]{{5,6}})", None),
    case("transpose-into-gemm", "(float[2,N] x) => (float[N,2] y)", f"t = Transpose(x) y = Gemm(t, {W})", f"y = Gemm<transA=1>(x, {W})"),
])  # fmt: skip
