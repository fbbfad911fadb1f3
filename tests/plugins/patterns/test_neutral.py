from tests.plugins.cases import case, table_test

IMAGE = "(float[N,2,3,3] x) => (float[?,?,?,?] y)"
ONES = "float[4]{1,1,1,1}"
STATE = "s = Shape(x) n = Gather(s, [1]) t = Concat<axis=0>([2], n, [1]) z = ConstantOfShape{}(t) h = Slice(z, [0], [1])"
STEPS = "(float[T,N,1] x) => (float[?,?,?,?] y)"
GRU = "GRU<hidden_size=1>(x, float[1,3,1]{1,2,3}, float[1,3,1]{3,1,2}"
LSTM = "LSTM<hidden_size=1>(x, float[1,4,1]{1,2,3,4}, float[1,4,1]{3,1,2,1}"
ZEROS = STATE.format("")
HALVES = "s = Shape(x) n = Gather(s, [1]) t = Concat<axis=0>([1], n, [1]) g = Expand(0.5, t)"

test_recurrent = table_test([
    case("zero-state", STEPS, f'{ZEROS} y = {GRU}, "", "", h)', f"y = {GRU})"),
    case("zero-state", STEPS, f'{ZEROS} y = {LSTM}, "", "", h, h)', f"y = {LSTM})"),
    case("zero-state", "(float[T,N,1] x) => (float[?,?,?] y)", f'{ZEROS} a, b, y = {LSTM}, "", "", h, h)', f"a, b, y = {LSTM})"),
    case("zero-state", STEPS, f'{HALVES} y = {GRU}, "", "", g)', None),
    case("zero-state", STEPS, f'{ZEROS} g = Add(h, 0.5) y = {LSTM}, "", "", h, g)', None),
])  # fmt: skip

test_resize = table_test([
    *(
        case("same-size-resize", IMAGE, f'r = Resize<mode="{mode}", coordinate_transformation_mode="{how}">(x, "", {ONES}) y = Relu(r)', "y = Relu(x)")
        for mode, how in [("nearest", "asymmetric"), ("linear", "align_corners"), ("cubic", "half_pixel")]
    ),
    case("same-size-resize", IMAGE, 's = Shape(x) r = Resize(x, "", "", s) y = Relu(r)', "y = Relu(x)"),
    case("same-size-resize", IMAGE, 'y = Resize<mode="linear">(x, "", float[4]{1,1,1.25,1.25})', None),
    case("same-size-resize", IMAGE, 'y = Resize(x, "", "", [1,2,3,3])', None),
    case("same-size-resize", IMAGE, f'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, float[8]{{0,0,0,0,1,1,0.5,0.5}}, {ONES})', None),
])  # fmt: skip

test_einsum = table_test([
    case("einsum-to-transpose", IMAGE, 'e = Einsum<equation="abcd -> abcd">(x) y = Relu(e)', "y = Relu(x)"),
    case("einsum-to-transpose", IMAGE, 'e = Einsum<equation="...cd">(x) y = Relu(e)', "y = Relu(x)"),
    case("einsum-to-transpose", IMAGE, 'y = Einsum<equation="a...d->d...a">(x)', "y = Transpose<perm=[3,1,2,0]>(x)"),
    case("einsum-to-transpose", IMAGE, 'y = Einsum<equation="bcad">(x)', "y = Transpose<perm=[2,0,1,3]>(x)"),
    case("einsum-to-transpose", "(float[3,3] x) => (float[3] y)", 'y = Einsum<equation="ii->i">(x)', None),
    case("einsum-to-transpose", "(float[3,3] x) => (float[3] y)", 'y = Einsum<equation="ij->i">(x)', None),
    case("einsum-to-transpose", IMAGE, 'y = Einsum<equation="abcd,abcd->abcd">(x, x)', None),
])  # fmt: skip
