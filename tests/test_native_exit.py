"""A forked rank skips torch's C++ destructors. Every other library ends as it does under python."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.processes import ddplaunch, run, succeeded, write

pytestmark = pytest.mark.skipif(
    not shutil.which("c++") or platform.libc_ver()[0] != "glibc", reason="needs c++ and glibc"
)
LIBRARY = r"""
    #include <cstdio>
    #include <cstdlib>
    #include <fstream>
    #include <iostream>
    #include <unistd.h>
    static void say(const char *what, int status = 0) { dprintf(1, NAME " %s %d\n", what, status); }
    namespace { struct Static { ~Static() { say("static"); } } one; }
    static std::ofstream stream;
    static FILE *file;
    __attribute__((constructor)) static void begin() {
        atexit([] { say("atexit"); });
        if (!getenv("UNLOADS"))  // such a handler would outlive its library
            on_exit([](int status, void *) { say("on_exit", status); }, nullptr);
    }
    __attribute__((destructor(200))) static void last() { say("last"); fputs(" ended", file); }
    __attribute__((destructor(300))) static void first() { say("first"); }
    extern "C" void USE() {
        static struct Late { ~Late() { say("late"); } } late;
        std::ios::sync_with_stdio(false);
        std::cout << NAME " unflushed\n";
        stream.open(NAME ".stream");
        stream << "kept";
        fputs("begun", file = fopen(NAME ".file", "w"));
    }
"""
SCRIPT = """
    import sys
    preloaded = "native" in sys.modules
    import ctypes, os, torch, native
    open("rank", "w").write(f"{{os.getpid()}} {{preloaded}}")
    native.library.use_top(), native.library.use_base()
    {ending}
"""
ENV = {"PYTHONPATH": "site-packages", "LD_DEBUG": "files", "LD_DEBUG_OUTPUT": "loader"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    source = write(folder / "library.cc", LIBRARY)
    c10 = Path(torch.__file__).parent / "lib/libc10.so"
    # In the order of their names, which is not that of their dependencies.
    for file, name, needs in [
        ("z.so", "base", []),
        ("a.so", "top", [folder / "z.so"]),
        ("extension.so", "top", [folder / "z.so", c10]),
        ("other.so", "other", []),
    ]:
        flags = ["-shared", "-fPIC", f'-DNAME="{name}"', f"-DUSE=use_{name}", "-Wl,--no-as-needed"]
        succeeded(run("c++", *flags, "-o", folder / file, source, *needs))
    return folder


def observed(result):
    written = [*Path().glob("*.stream"), *Path().glob("*.file")]
    files = {path.name: path.read_text() for path in written}
    for path in written:
        path.unlink()
    return result.status, result.out.splitlines(), files


@pytest.mark.parametrize(
    ("library", "ending", "is_torch_ended"),
    [
        ("a.so", "sys.exit(3)", False),
        ("a.so", "ctypes.CDLL(None).exit(3)", True),
        ("a.so", "ctypes.CDLL(sys.argv[1]).use_other()", True),
        ("a.so", "import _ctypes; _ctypes.dlclose(native.library._handle)", True),
        ("extension.so", "", True),
    ],
    ids=["preloaded", "exit-from-c", "loaded-by-the-rank", "unloaded", "extension-of-torch"],
)
def test_handlers_and_destructors_run_in_order(built, library, ending, is_torch_ended):
    write("site-packages/native.py", f"import ctypes\nlibrary = ctypes.CDLL('{built / library}')")
    words = [write("t.py", SCRIPT.format(ending=ending)), built / "other.so"]
    env = ENV | ({"UNLOADS": 1} if "dlclose" in ending else {})
    _, lines, files = expected = observed(run(sys.executable, *words, env=env))
    assert {"top late 0", "base static 0", "base last 0", "top unflushed"} <= set(lines)
    assert (files["top.stream"], files["base.file"]) == ("kept", "begun ended")

    assert observed(ddplaunch(*words, env=env)) == expected
    pid, preloaded = Path("rank").read_text().split()
    assert preloaded == "True"
    loader = "".join(path.read_text() for path in Path().glob("loader.*"))
    ended = re.search(rf"\b{pid}:\s+calling fini: .*libtorch_cpu", loader)
    assert bool(ended) == is_torch_ended
