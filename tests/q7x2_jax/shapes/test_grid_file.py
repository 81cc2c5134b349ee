import codecs
import csv
import io
import os
import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from q7x2_jax._core.reading import LARGEST_FILE
from q7x2_jax._core.writing import write_atomically
from q7x2_jax.shapes import built_in_models, generate_rows
from q7x2_jax.shapes._grid_file import Case, GridFile
from q7x2_jax.shapes._grids import GRIDS, ROPE
from tests.support.strategies import damaged, examples

# Files in this folder were written by releases. Add to them, and never change one.
STORED = (Path(__file__).parent / "stored/grid-0.1.csv").read_bytes()
TABLE = list(csv.reader(io.StringIO(STORED.decode())))
MEASURED = [True] * 6 + [False] * 2


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids") / "grid.csv"

    def read(data, op=ROPE):
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return GridFile.read(path, op)

    return read


def as_csv(table, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(table)
    return text.getvalue()


def cells_of(grid, encoding="utf-8", **dialect):
    return list(csv.reader(io.StringIO(grid.to_bytes().decode(encoding), newline=""), **dialect))


def contents(grid):
    return [(case, grid.is_measured(row), grid.has_failed(row)) for row, case in grid.cases.items()]


def edited(column, text):
    """The stored grid with another cell in its third row."""
    table = [list(row) for row in TABLE]
    table[2][TABLE[0].index(column)] = text
    return as_csv(table)


def test_the_stored_grid_opens_whole(read):
    grid = read(STORED)
    assert grid.cases[1] == Case(
        ROPE,
        ((4, 3072), (64,)),
        ("BF16",) * 2,
        ((4, 2048), (4, 512), (4, 512)),
        (("head_dim", 256),),
    )
    assert [case.op for case in grid.cases.values()] == [*GRIDS, ROPE, ROPE]
    assert [grid.is_measured(row) for row in grid.cases] == MEASURED
    assert [row for row in grid.cases if grid.has_failed(row)] == [8]
    assert grid.to_bytes() == STORED


def test_new_rows_are_written_as_the_stored_ones_and_known_among_them(read):
    fresh, stored = GridFile(), read(STORED)
    fresh.add(generate_rows(ROPE, ["Qwen3-32B"]))
    assert fresh.to_bytes().splitlines()[:2] == STORED.splitlines()[:8:7]
    assert stored.add(list(generate_rows(op, ["Qwen3.5-0.8B"]))[1] for op in GRIDS) == 0


def test_a_tensorcast_file(read):
    row = ["dynamic", "MIX_AIV", '"16,1280;128;"', "DT_BF16;DT_BF16;", "ND;ND;"]
    row += ['"16,1024;16,128;16,128"', "", "", "0", "0", "0.0", "0"]
    grid = read(as_csv([TABLE[0][:12], row]))
    assert (grid.cases[1].op, grid.cases[1].parameters) == (ROPE, (("head_dim", 128),))
    assert not grid.is_measured(1)
    assert grid.add(generate_rows(ROPE, ["Qwen3-32B"])) == 64
    assert cells_of(grid)[:2] == [TABLE[0], [*row, "", ""]]

    grid.mark(1, "out of memory")
    assert cells_of(grid)[1][0] == "dynamic; failed: out of memory"
    grid.record(1, "H100", [1, 2, 6])
    assert cells_of(grid)[1][:2] == ["dynamic", "H100"]
    assert cells_of(grid)[1][8:12] == ["3.0000", "3.0000", "2.0000", "2.1602"]
    assert read(as_csv([TABLE[0][:12], row]), "gated_rmsnorm").cases[1].op == "gated_rmsnorm"


@examples(100)
@given(
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    case=st.sampled_from([str, str.upper, str.lower]),
    mark=st.sampled_from(".,"),
    titles=st.lists(st.sampled_from([[], ["Shapes, für H100; v2"], ["", "", ""]]), max_size=3),
    gap=st.tuples(st.integers(1, 9), st.sampled_from([[], [""] * 15])),
    order=st.permutations(range(15)),
    bare_shapes=st.booleans(),
)
def test_a_grid_survives_a_spreadsheet(
    read, delimiter, newline, encoding, quoting, case, mark, titles, gap, order, bare_shapes
):
    def saved(cell):
        return case(cell.strip('"') if bare_shapes else cell).replace(".", mark)

    table = [[*map(saved, row), f'Zoë said "{n}"; twice, too'] for n, row in enumerate(TABLE)]
    table = [[row[index] for index in order] for row in table]
    table.insert(*gap)
    text = as_csv(titles + table, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    grid = read(text.encode(encoding))
    assert contents(grid) == contents(read(STORED))
    assert cells_of(grid, encoding, delimiter=delimiter) == titles + table
    assert set(re.findall(r"[\r\n]", grid.to_bytes().decode(encoding))) == set(newline)
    assert grid.to_bytes().startswith(codecs.BOM_UTF8) == (encoding == "utf-8-sig")

    row = max(grid.cases)
    grid.record(row, "H100", [1234.5])
    assert cells_of(grid, encoding, delimiter=delimiter)[row][order.index(10)] == f"1234{mark}5000"


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n" + as_csv(TABLE, delimiter=";"),
        as_csv([*TABLE[:3], *TABLE[:1], *TABLE[3:], ["Total", *[""] * 8, "12,5"]]),
        as_csv([row + [""] * (n % 3) for n, row in enumerate(TABLE)]),
        as_csv(TABLE).replace("(us)", " (µs)").replace("Input Shapes", "input_shapes"),
        as_csv(TABLE).replace("4,3072;64", "4， 3072； ６４").replace("head_dim=", "head_dim = "),
        as_csv(TABLE).replace("failed: ", "failed:\N{NO-BREAK SPACE}"),
        edited("Average Duration(us)", "1.234,5"),
        edited("Average Duration(us)", "1,2E+03"),
        edited("Average Duration(us)", "1\N{NARROW NO-BREAK SPACE}234,5"),
        edited("Profiling Std Duration(us)", "#N/A"),
        "\n".join(", ".join(as_csv([[x, ""]]).rstrip()[:-1] for x in row) for row in TABLE),
    ],
    ids=range(11),
)
def test_other_spellings(read, text):
    assert contents(read(text)) == contents(read(STORED))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xef\xbb\xbf \n", " is empty"),
        (b"PK\x03\x04\x14\x00", " is a workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0", " is not text"),
        (STORED.decode().encode("utf-16")[:-1], " is not whole UTF-16"),
        (b"a,b\n1,2\n", " is not a shape grid"),
        (STORED.ljust(LARGEST_FILE + 1), " is larger than the limit of 8 MiB"),
        (b"Input Shapes,Output Shapes" + b"," * 900 + b"\nx" * 10_000, " has too many cells"),
        (STORED.replace(b"Output Shapes", b"Out"), ", row 1: the header lacks 'Output Shapes'"),
        (STORED.replace(b"Parameters", b"op"), ", row 1: the header has 'Op' more than once"),
        (STORED[: STORED.index(b"10240")], ", row 8: a quote is not closed"),
        (STORED + b'"' + b"x" * 200_000, ", row 10: a quote is not closed, or a cell has more"),
        (STORED.replace(b'"""4,3072;64"""', b"4,3072;64"), ", row 2: it has 15 cells"),
        ("Title\n\n" + edited("Input Shapes", "4x8"), ", row 5: Input Shapes must .*, got '4x8'"),
        (edited("Input Shapes", "1.1024"), ", row 3: Input Shapes must be whole numbers"),
        (edited("Output Shapes", ""), ", row 3: Output Shapes must be whole numbers"),
        (edited("Input Data Types", "DT_BF16"), ", row 3: .* a type for each of the 5 inputs"),
        (edited("Parameters", "head_dim"), ", row 3: Parameters must be"),
        (edited("Parameters", "a=1;a=2"), ", row 3: Parameters must be"),
        (edited("Average Duration(us)", "-3"), ", row 3: Average Duration.* got '-3'"),
        (edited("Average Duration(us)", "25.12.2026"), ", row 3: Average Duration"),
    ],
    ids=lambda x: x[:40] if isinstance(x, str) and x[0] in " ," else "",
)
def test_a_bad_file_names_the_cause_and_the_row(read, data, message):
    with pytest.raises(ValueError, match=rf"grid\.csv{message}"):
        read(data)


@examples(100)
@given(data=damaged(STORED, '",;\n\r= 0'))
def test_a_damaged_file_gives_one_line_or_reads_the_same_once_written(read, data):
    try:
        grid = read(data)
    except ValueError as error:
        assert "grid.csv" in str(error)
        assert len(str(error).splitlines()) == 1
        return
    lines = STORED.splitlines(keepends=True)
    intact = sum(data.startswith(b"".join(lines[: row + 1])) for row in range(1, len(lines)))
    assert contents(grid)[:intact] == contents(read(STORED))[:intact]
    again = read(grid.to_bytes())
    assert list(again.cases.values()) == list(grid.cases.values())
    assert again.to_bytes() == grid.to_bytes()


@examples(25)
@given(
    op=st.sampled_from(list(GRIDS)),
    model=st.sampled_from([x for x in built_in_models() if x.startswith("Qwen3.5")]),
    durations=st.lists(st.lists(st.floats(0.001, 1e9), max_size=3), max_size=5),
)
def test_rows_and_durations_come_back_as_they_were_written(read, op, model, durations):
    rows, grid = list(generate_rows(op, [model]))[::3], GridFile()
    grid.add(rows)
    measured = {row: times for row, times in zip(grid.cases, durations, strict=False) if times}
    for row, times in measured.items():
        grid.record(row, "H100", times)
    again = read(grid.to_bytes(), "gated_rmsnorm")
    assert [
        (x.op, list(x.input_shapes), list(x.output_shapes), dict(x.parameters))
        for x in again.cases.values()
    ] == [(x.op, x.input_shapes, x.output_shapes, x.parameters) for x in rows]
    assert [row for row in again.cases if again.is_measured(row)] == list(measured)
    for row, times in measured.items():
        mean = cells_of(again)[row][TABLE[0].index("Average Duration(us)")]
        assert float(mean) == pytest.approx(sum(times) / len(times), abs=1e-4)


@examples(100)
@example(note="; =", delimiter=",")
@example(note=';" =', delimiter=",")
@given(note=st.text("=+-@ \t\r\n,;\"'A(", max_size=6), delimiter=st.sampled_from(",;\t"))
def test_no_cell_can_run_as_a_formula(read, note, delimiter):
    note += "A1"
    table = [[note], [*TABLE[0], note], [*TABLE[1], note]]
    grid = read(as_csv(table, delimiter=delimiter, quoting=csv.QUOTE_ALL))
    grid.record(2, note, [1.0])
    grid.mark(2, note)
    for expected_by_spreadsheet in ",;\t":
        cells = [x for row in cells_of(grid, delimiter=expected_by_spreadsheet) for x in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert cells_of(grid, delimiter=delimiter)[2][-1].replace("'", "") == note.replace("'", "")
    assert read(grid.to_bytes()).to_bytes() == grid.to_bytes()


@pytest.mark.parametrize("note", ["-1.5", "-1,5", "+3", "-2E-05", "-5%", "-", "a=b", "x@y.z"])
def test_signed_numbers_are_no_formulas(read, note):
    assert cells_of(read(as_csv([[*TABLE[0], "Gain"], [*TABLE[1], note]])))[1][-1] == note


def test_a_grid_too_large_to_read_is_not_written(read):
    table = [[*TABLE[0], "Notes"], *[[*TABLE[1], "x" * 100_000]] * 83]
    grid = read(as_csv(table))
    grid.mark(1, "x" * 100_000)
    with pytest.raises(ValueError, match="would outgrow the limit of 8 MiB"):
        grid.to_bytes()


def test_a_failed_write_leaves_the_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "grid.csv"
    path.write_bytes(STORED)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left on device: .*grid\.csv"):
        write_atomically(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], STORED)


def test_a_write_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "grid.csv", tmp_path / "link.csv"
    path.touch(0o600)
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "not a regular file"), ("a/b.csv", "no folder")):
        with pytest.raises(ValueError, match=message):
            write_atomically(tmp_path / name, b"new")
