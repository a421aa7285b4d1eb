"""Quantises a model. Run as a script: `quantise.py SOURCE TARGET QUANTISATION [SETTINGS_FILE...]`.

A process of its own, because mistral.rs keeps the interpreter lock throughout and cannot be stopped part-way.
"""

import os
import shutil
import sys
from pathlib import Path


def quantise(source: Path, target: Path, quantisation: str, settings: list[str]) -> None:
    """`target` appears whole or not at all."""
    import mistralrs
    from filelock import FileLock

    with FileLock(target.parent / "lock"):
        if target.exists():  # another process made it meanwhile
            return
        for stale in target.parent.iterdir():  # from older weights, or from a process that was killed
            if stale.is_dir():
                shutil.rmtree(stale, ignore_errors=True)
        partial = target.with_name("partial")
        partial.mkdir()
        try:
            # Reading the weights as BF16, which is how they are stored, takes a third less memory than F32.
            which = mistralrs.Which.Plain(
                model_id=str(source), write_uqff=str(partial / "model.uqff"), dtype=mistralrs.ModelDType.BF16
            )
            mistralrs.Runner(which, in_situ_quant=quantisation, token_source="none")  # type: ignore[arg-type]
            for name in settings:
                shutil.copyfile(source / name, partial / name)
            for path in partial.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


if __name__ == "__main__":
    try:
        quantise(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
    except BaseException as error:  # a panic in Rust is not an Exception
        print(error)
        sys.exit(1)
