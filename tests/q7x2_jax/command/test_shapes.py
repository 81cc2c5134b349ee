from pathlib import Path

import pytest


def test_the_grid_goes_to_standard_output_and_remarks_do_not(q7x2):
    result = q7x2("shapes Qwen3-32B Llama-3-70B DeepSeek-V3 GLM-5.1")
    header, first, *rest = result.stdout.splitlines()
    assert header == (
        "OP State,Accelerator Core,Input Shapes,Input Data Types,Input Formats,Output Shapes,"
        "Output Data Types,Output Formats,Average Duration(us),Profiling Average Duration(us),"
        "Profiling Median Duration(us),Profiling Std Duration(us),Op,Parameters"
    )
    assert first.startswith(',,"""1,10240;128""",DT_BF16;DT_BF16,ND;ND,')
    assert (result.exit_code, len(rest)) == (0, 64)
    assert "GLM-5.1 has no rows of split_qkv_rmsnorm_rope: it has latent" in result.stderr


def test_a_grid_that_is_there_keeps_its_measurements_and_gains_rows(q7x2):
    path = Path("grid.csv")
    path.touch()
    assert "Wrote 52 rows" in q7x2("shapes Llama-3-70B -o grid.csv").stderr
    measured = path.read_text().replace(",,,,,split", ",1.5,1.5,1.5,0.1,split", 1)
    path.write_text(measured)
    assert "Added 13 rows to the 52" in q7x2("shapes Qwen3-32B -o grid.csv").stderr
    assert "Added 52 rows" in q7x2("shapes Qwen3.5-27B --op Gated-RMSNorm -o grid.csv").stderr
    assert path.read_text().startswith(measured)
    assert len(path.read_text().splitlines()) == 1 + 65 + 52


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shapes Qwen9", "'Qwen9' is neither a file nor a built-in model"),
        ("shapes --op rope", "--op must be one of split_qkv_rmsnorm_rope, "),
        ("shapes notes.txt", "notes.txt, line 1: not valid JSON"),
        ("shapes -o notes.txt", "notes.txt is not a shape grid"),
        ("shapes -o .", "cannot write .: it is not a regular file"),
        ("profile missing.csv", "missing.csv: No such file or directory"),
        ("profile 'two\nlines.csv'", r"two\nlines.csv: No such file"),
        ("profile .", ".: Is a directory"),
        ("profile notes.txt", "notes.txt is not a shape grid"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(q7x2, line, message):
    Path("notes.txt").write_text("mine")
    result = q7x2(line)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith(f"error: {message}")
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]
