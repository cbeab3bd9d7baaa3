"""The project's commands. Each makes its own virtual environment and builds what it needs.

python tasks.py demo       train on the digits, beside the NumPy version
python tasks.py test       run the tests; further arguments go to pytest
python tasks.py lint       run ruff, cython-lint, import-linter and mypy
python tasks.py docs       build the manual as a site, in build/docs
python tasks.py sanitize   run the tests under AddressSanitizer and UBSan (Linux, gcc)
python tasks.py bench      run the benchmarks (Linux); try --help
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent
CORE = ROOT / "src" / "bpcore"
CYTHON = sorted(path for kind in ("pyx", "pxd", "pxi") for path in CORE.rglob(f"*.{kind}"))
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def run(*command: str | Path, **variables: str) -> None:
    if status := subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode:
        sys.exit(status)


def install(name: str, extra: str, *options: str, **variables: str) -> Path:
    """Return an environment's Python, after installing the project there if it has changed."""
    folder = ROOT / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    sources = [ROOT / "pyproject.toml", ROOT / "setup.py", *CYTHON, *sorted(CORE.rglob("*.h"))]
    editable = "--editable" in options
    if not editable:
        sources += sorted([*CORE.rglob("*.py"), *(ROOT / "python").rglob("*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    stamp = folder / f"installed-{extra}"
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Building bpnet in {name}, which takes a minute or two.", flush=True)
        run(python, "-m", "pip", "install", "--quiet", *options, f".[{extra}]", **variables)
        for other in folder.glob("installed-*"):
            if other.read_text() != digest:
                other.unlink()
        stamp.write_text(digest)
    return python


def environment(extra: str) -> Path:
    return install(".venv", extra, "--editable")


def demo() -> None:
    run(environment("sklearn"), "examples/digits.py")


def test(*arguments: str) -> None:
    run(environment("dev"), "-m", "pytest", *arguments)


def lint() -> None:
    python = environment("dev")
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check")
    tools = os.pathsep.join([str(python.parent), os.environ["PATH"]])  # it runs pycodestyle
    run(python.with_name("cython-lint"), *CYTHON, PATH=tools)
    run(python.with_name("lint-imports"), "--no-cache")
    run(python, "-m", "mypy")


def docs() -> None:
    shutil.rmtree(ROOT / "docs" / "generated", ignore_errors=True)
    options = ("--fail-on-warning", "--fresh-env", "--quiet")
    run(environment("dev"), "-m", "sphinx", *options, "docs", "build/docs")
    print("Open build/docs/index.html")


def sanitize(*arguments: str) -> None:
    build = {"BPCORE_CHECKED": "1", "CC": "gcc", "CFLAGS": SANITIZE, "LDFLAGS": SANITIZE}
    python = install(".venv-sanitize", "test", **build)
    # Python itself is not instrumented, so the runtime is preloaded; and C++'s, which it hooks.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run(
        python,
        *("-m", "pytest", "--capture=sys", *arguments),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",  # Python keeps memory until it exits; a test finds leaks
        PYTHONMALLOC="malloc",
    )


def bench(*arguments: str) -> None:
    python = environment("bench")
    # Apart from the other peers, so as to leave out its dependencies, which include telemetry.
    run(python, "-m", "pip", "install", "--quiet", "--no-deps", "openvino")
    run(python, "-m", "benchmarks", *arguments)


if __name__ == "__main__":
    task: dict[str, Callable[..., None]]
    task = {each.__name__: each for each in (demo, test, lint, docs, sanitize, bench)}
    if len(sys.argv) < 2 or sys.argv[1] not in task:
        sys.exit(__doc__)
    task[sys.argv[1]](*sys.argv[2:])
