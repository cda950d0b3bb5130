"""The manual's commands and snippets run and print what it shows, and its links resolve.

An `output` block shows what the preceding `sh` or `python` block printed. An `output PATH` block
shows the contents of that file. In both, "..." stands for omitted lines or text.
"""

import re
import shlex
from pathlib import Path

import pytest
from helpers import FIXTURE_MODEL, QUICK_OVERRIDES, ROOT, run_fred, run_script
from traffic_helpers import write_example_flight

OTHER_PAGES = (
    "README.md",
    "CONTRIBUTING.md",
    "datasets/README.md",
    "projects/FRED/fred/bundled/README.md",
)
PAGES = [*(ROOT / name for name in OTHER_PAGES), *sorted((ROOT / "docs").glob("*.md"))]
DECIMAL, NUMBER = r"[+-]?\d+\.\d+", r"[+-]?\d+(?:\.\d+)?"


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def is_slow(page):
    """Return whether a page exports a model, or retrains one after an audit."""
    commands = "".join(find_code_blocks(page, "sh"))
    return "fred export" in commands or ("fred audit" in commands and "fred train" in commands)


def assert_output_matches(expected, actual, variable_numbers=None):
    """Assert that `actual` contains the lines of `expected` in order, ignoring column widths.

    Args:
        variable_numbers: a regular expression for numbers that may have any value. Other integers
            must be equal, and other decimals equal within rounding.
    """

    def split_numbers(line):
        line = re.sub(r"-{3,}", "---", " ".join(line.split()))
        line = re.sub(r"\bin [\d.]+ s\b", "in some seconds", line)
        return re.split(f"({NUMBER})", line)

    def is_matching_line(expected_line, actual_line):
        parts = split_numbers(expected_line)
        texts = [re.escape(text).replace(r"\.\.\.", ".*") for text in parts[::2]]
        match = re.fullmatch(f"({NUMBER})".join(texts), "".join(split_numbers(actual_line)))
        return match and all(
            (variable_numbers and re.fullmatch(variable_numbers, documented))
            or float(printed) == pytest.approx(float(documented), abs=0.011)
            for documented, printed in zip(parts[1::2], match.groups(), strict=True)
        )

    remaining_lines = iter(actual.splitlines())
    for line in expected.splitlines():
        if line.strip() not in ("", "..."):
            assert any(is_matching_line(line, other) for other in remaining_lines), (
                f"{line}\nin:\n{actual}"
            )


@pytest.mark.parametrize(
    "expected", ["ship 42 90.91", "ship 41 90.95", "boat 41 90.91", "ship 41", "end\nship 41 90.91"]
)
def test_output_comparison_detects_differences(expected):
    actual = "ship     41   90.91\nin 2.0 s, end\nend"
    assert_output_matches("ship 41 90.90\n...\nin 0.9 s, ...", actual)
    with pytest.raises(AssertionError):
        assert_output_matches(expected, actual)


def run_command(line):
    """Run one line of an `sh` block and return its output. Training is limited to two steps."""
    program, *args = shlex.split(line, comments=True)
    if "train" in args[0]:
        args += [*QUICK_OVERRIDES, "train.max_iter=2"]
    elif args[0] in ("detect", "evaluate") and "MODEL" in args and "--precision" not in args:
        args.append("--precision=fp32")  # The default depends on the CPU.
    result = {"fred": run_fred, "python": run_script}[program](*args)
    assert result.status == 0, f"{line}\n{result.err}"
    return result.out + result.err


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if is_slow(page) else [])
        for page in PAGES
        if find_code_blocks(page, "(?:sh|python)")
    ],
)
def test_commands_and_snippets_print_the_documented_output(page, scenes, capsys):
    image = next((scenes / "val/images").iterdir())
    links = dict(
        DATA=scenes,
        IMAGES=image.parent,
        IMAGE=image,
        MODEL=FIXTURE_MODEL,
        tools=ROOT / "tools",
        configs=ROOT / "configs",
    )
    for name, target in links.items():
        Path(name).symlink_to(target)
    if "flight.mp4" in page.read_text():
        write_example_flight("flight.mp4")
    if "TASK1" in page.read_text():
        run_fred("detect", "IMAGES", "--weights", "MODEL", "--format", "dota", "--output", "TASK1")

    printed, variable_numbers = "", None
    for language, path, text in re.findall(r"```(\w+) ?(.*)\n((?s:.*?))```", page.read_text()):
        if language == "sh":
            printed = "".join(map(run_command, text.splitlines()))
            # Shortened training changes its own scores, and the later detections of its model.
            if re.search(r"^fred train ", text, re.MULTILINE):
                variable_numbers = DECIMAL
            elif variable_numbers:
                variable_numbers = NUMBER
        elif language == "python":
            capsys.readouterr()
            exec(text, {})
            printed = capsys.readouterr().out
        elif language == "output":
            actual = Path(path).read_text(encoding="utf-8-sig") if path else printed
            assert_output_matches(text, actual, variable_numbers)


def test_documented_error_for_a_misspelled_setting(scenes):
    result = run_fred("train", scenes, "train.maxiter=5")
    assert result.err.splitlines()[-1] + "\n" in find_code_blocks(ROOT / "docs/training.md", "text")


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    assert "```\n\n```text" not in text, "a command's output belongs in an `output` block"
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
    for source in re.findall(r"`((?:layers|modeling|evaluation|inference)/\w+\.py)`", text):
        assert (ROOT / "projects/FRED/fred" / source).exists(), source
