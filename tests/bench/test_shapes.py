"""Shapes as people type and save them."""

import pytest

from tensorproof.bench.ops.selection import select
from tensorproof.bench.ops.shape_file import read_shapes
from tensorproof.bench.ops.shapes import parse


@pytest.mark.parametrize(
    "text",
    [
        *("100x300x77", "100X300X77", "100\u00d7300\u00d777", "100 x 300 x 77", "100*300*77"),
        *(
            "100,300,77",
            "100, 300, 77,",
            "100 300 77",
            "100;300;77",
            "100\t300\t77",
            "1_00x300x77.0",
        ),
        *("(100, 300, 77)", "[100,300,77]", "torch.Size([100, 300, 77])", "'100x300x77'"),
        *("shape=100x300x77", "matmul: 100x300x77 torch.float32", "100x300x77,bf16"),
        "100x300x77 FP16",
    ],
)
def test_the_spellings_of_a_shape(text):
    assert [asked.shape for asked in parse(text)] == [(100, 300, 77)]


@pytest.mark.parametrize(
    "text",
    ["2x3,4x5", "2x3, 4x5", "2x3 4x5", "2,3;4,5", "2,3 4,5", "(2, 3), (4, 5)", "[[2,3],[4,5]]"],
)
def test_several_shapes_at_once(text):
    assert [asked.shape for asked in parse(text)] == [(2, 3), (4, 5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has no size"),
        ("()", "it has no size"),
        ("3x0", "at least 1, got 0"),
        ("-3x4", "at least 1, got -3"),
        ("3x", "a size is missing"),
        ("3,,4", "a size is missing"),
        ("3xfour", "'four' is not a whole number"),
        ("3x1.5", "'1.5' is not a whole number"),
        ("big", "'big' is neither a whole number nor a dtype"),
        ("3x4 float33", "'float33' is neither"),
        ("3x4 f32 f16", "it has two dtypes"),
        ("3x4 axis=0 axis=1", "the setting 'axis' comes twice"),
        ("1,024", "without a thousands separator"),
        ("1,536x768", "parts its sizes in two ways"),
        ("9" * 30, "too large for any memory"),
        ("1x" * 40 + "1", "at most 31 sizes"),
    ],
)
def test_a_bad_shape_says_why(text, message):
    with pytest.raises(ValueError, match="bad shape") as raised:
        parse(text)

    assert message in str(raised.value)


def ids(tmp_path, content, name="shapes.txt"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.id for row in select(["matmul"], ["float32"], read_shapes(path)).rows]


FILES = {
    "lines": "2x3x4\n5x6x7",
    "comments": "# mine\n\n2x3x4  # small\n  5 6 7\n\n",
    "notepad": "2x3x4\r\n5x6x7\r\n".encode("utf-8-sig"),
    "times": "2\u00d73\u00d74\r5x6x7\r",
    "ops": "matmul 2x3x4\nexp 9\nmatmul,5,6,7,float32\nmatmul 8x8x8 bf16\n",
    "yaml": "- 2x3x4\n- [5, 6, 7]\n",
    "csv": "2,3,4,\n5,6,7,\n,,,\n",
    "header": "M,K,N\n2,3,4\n5,6,7\n",
    "excel": "sep=;\nM;K;N\n2;3;4\n5;6;7\n",
    "other order": "name;m;n;k;time (ms)\nup 1;2;4;3;0.5\ndown;5;7;6;0.7\n",
    "other names": "layer\trows\tinner\tcolumns\nfc1\t2\t3\t4\nfc2\t5\t6\t7\n",
    "spaces": "M K N\n2 3 4\n5 6 7\n",
    "pandas": ',op,shape,dtype\n0,matmul,"(2, 3, 4)",float32\n1,matmul,5x6x7,\n',
    "unquoted": "op,shape\nmatmul,2,3,4\nmatmul,5x6x7\n",
    "one column": 'shape\n"2,3,4"\n5x6x7\n',
    "json": '[\n [2, 3, 4],\n "5x6x7"\n]',
    "json objects": '{"shapes": [{"op": "matmul", "shape": [2,3,4]}, {"m": 5, "n": 7, "k": 6}]}',
    "json by op": '{"matmul": [[2, 3, 4], "5x6x7"], "exp": [9]}',
    "json pairs": '[["matmul", [2, 3, 4]], ["matmul", "5x6x7"]]',
    "json lines": '{"op": "matmul", "shape": [2, 3, 4]}\n{"shape": "5x6x7"}\n',
}


@pytest.mark.parametrize("name", FILES)
def test_the_forms_of_a_file(name, tmp_path):
    assert ids(tmp_path, FILES[name]) == ["matmul/2x3x4/float32", "matmul/5x6x7/float32"]


@pytest.mark.parametrize("header", ["B,S,H,D", "batch_size,seq_len,num_heads,head_dim"])
def test_heads_and_tokens_are_told_apart_by_name(header, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}\n2,128,4,16\n")

    [row] = select(["attention"], ["f32"], read_shapes(tmp_path / "a.csv")).rows

    assert row.workload.operands[0].shape == (2, 4, 128, 16)


def test_a_column_of_numbers_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "a.csv").write_text("name,bs,m,n,k\nup,9,2,4,3\n")

    chosen = select(["matmul"], [], read_shapes(tmp_path / "a.csv"))

    assert chosen.left_out == ["the column 'bs', which matmul does not use"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("2x3x4\n\n2x0x4\n", "a.txt", "a.txt, line 3: bad shape '2x0x4'"),
        ("2x3x4\n2x3\n", "a.txt", "a.txt, line 2: 2x3 has 2 sizes"),
        ("conv 2x3\n", "a.txt", "line 1: no benchmark for op 'conv'"),
        ("a,b,c\n2,3,4\n2,three,4\n", "a.csv", "line 3: 'three' is not a whole number"),
        ("M,K,N\n2,3\n", "a.csv", "line 2: it has 2 columns, and the header has 3"),
        ("d,d,e\n2,3,4\n", "a.csv", "line 1: the column 'd' comes twice"),
        ("rows,N,K\n2,3,4\n", "a.csv", "line 2: the column 'k' is out of place"),
        ("M,K,N\n#REF!,3,4\n5,6,7\n", "a.csv", "line 2: '#REF!' is not a whole number"),
        ("M,K,N\n", "a.csv", "holds no shape"),
        ("[[2, 3, 4], [2, -3, 4]]", "a.json", "a.json, item 2: bad shape"),
        ("[[2, 3, 4]", "a.json", "is not JSON"),
        (b"PK\x03\x04\x00", "a.xlsx", "is not UTF-8 text"),
        ("2x3x4".encode("utf-16"), "a.txt", "save it as UTF-8"),
        pytest.param("2x3x4\n" * 2**18, "a.txt", "may have 1,048,576 characters", id="long"),
    ],
)
def test_a_fault_in_a_file_names_its_place(content, name, message, tmp_path):
    with pytest.raises(ValueError, match=name) as raised:
        ids(tmp_path, content, name)

    assert message in str(raised.value)
