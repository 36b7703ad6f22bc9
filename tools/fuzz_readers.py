"""Fuzzes the readers of shape files, tuning files and saved results. It needs `pip install atheris`.

    python tools/fuzz_readers.py shapes|tuning|results -max_total_time=120

A reader must give sound values or a ValueError. The other arguments are libFuzzer's.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["anygemm._cli", "anygemm._planner.wisdom"]):
    from anygemm._cli import shapes
    from anygemm._cli.bench import results
    from anygemm._planner import wisdom

SAMPLES = Path(__file__).parents[1] / "tests" / "samples"


def shapes_are_sound(content: bytes) -> bool:
    return all(case.operations > 0 and case.input_bytes > 0 for case in shapes.parse(content, "float32"))


def winners_are_sound(content: bytes) -> bool:
    machines = wisdom.parse(content)
    return wisdom.parse(wisdom.serialised(machines)) == machines


def results_are_sound(content: bytes) -> bool:
    groups = [group for machine in results.parse(content).values() for group in machine.values()]
    return all(point.case.moved_bytes / point.seconds > 0 for group in groups for point in group.points)


READERS = {
    "shapes": (shapes_are_sound, "shapes.csv"),
    "tuning": (winners_are_sound, "tuning-1.json"),
    "results": (results_are_sound, "bench-1.json"),
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in READERS:
        sys.exit(__doc__)
    is_sound, sample = READERS[sys.argv[1]]

    assert is_sound((SAMPLES / sample).read_bytes())  # or a reader that refused everything would pass

    def try_one(content: bytes) -> None:
        try:
            assert is_sound(content)
        except ValueError as error:
            assert 0 < len(str(error)) < 1000

    corpus = tempfile.mkdtemp(prefix="anygemm-corpus-")
    shutil.copy(SAMPLES / sample, corpus)
    atheris.Setup([sys.argv[0], "-timeout=30", *sys.argv[2:], corpus], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
