"""Choose the files of a snapshot, and those among them that a job reads from there."""

import functools
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.jobfile import project, units
from ddplaunch.jobs.jobfile.directives import TRUTH
from ddplaunch.jobs.jobfile.project import CODE_SUFFIXES, Project
from ddplaunch.jobs.jobfile.snapshot import Chosen
from ddplaunch.jobs.jobfile.snapshot_hook import SETTINGS, written_by
from ddplaunch.jobs.jobfile.source import Node

DEFAULT_BYTES, _MAX_FILES, _SHELL_BYTES = 100 << 20, 50_000, 1 << 20
# A folder that holds only these is there for results or data, so it stays the project's own.
_KEEP_A_FOLDER = (".gitkeep", ".keep", ".gitignore")


def limit_bytes(node: Node | None, by_default: bool) -> int:
    """Return the most that the `snapshot` setting lets a snapshot hold, or 0 for no snapshot."""
    text = node.text("snapshot").strip() if node else str(by_default)
    if (wanted := {**TRUTH, "0": False, "1": True}.get(text.lower())) is not None:
        return DEFAULT_BYTES if wanted else 0
    try:
        return units.size_bytes(text)
    except ValueError:
        assert node
        raise node.error(f"snapshot {text!r} is no size. Write true, or one like 500M.") from None


def choose(entry: Entry, working_folder: str, shell: str, limit: int) -> Chosen:
    """`shell` is the text of the job file, whose words may name more files."""
    code, here = project.around(entry, working_folder), os.path.realpath(working_folder)
    main = project.main_file(entry, working_folder)
    words = dict.fromkeys([*entry.arguments, *re.findall(r"[\w./~@+-]+", shell)])
    named = [path for _, path in project.named_files(words, working_folder)]
    # git may ignore the script, and the working folder may lie outside its project.
    near = [*filter(None, [main]), *named]
    near += glob.glob(f"{glob.escape(os.path.dirname(main))}/*.py") if main else []
    if not (here + os.sep).startswith(code.root + os.sep):
        near += [each for each in glob.glob(f"{glob.escape(here)}/*") if each.endswith(SETTINGS)]
    tracked = {f"{code.root}/{path}" for path in code.tracked}
    paths = [*near, *tracked, *(f"{code.root}/{path}" for path in code.untracked)]
    files = _within_limits(dict(_existing(dict.fromkeys(paths))), limit)
    _say_what_is_missing(code)

    def is_input(path: str) -> bool:
        folder = os.path.dirname(path)
        if path.endswith(".json") and path not in tracked:  # Most such files are results.
            is_on_top = folder in (code.root, here, os.path.dirname(main or ""))
            return is_on_top or path in named or "conf" in folder.removeprefix(code.root)
        return path in tracked or path.endswith(CODE_SUFFIXES + SETTINGS)

    for script in (path for path in near if path.endswith(".sh") or entry.kind == "program"):
        with ignoring(OSError), open(script, errors="replace") as file:
            shell += "" if script.endswith(".py") else f"\n{file.read(_SHELL_BYTES)}"
    outputs = written_by(shell)
    frozen = {path for path in files if is_input(path) and os.path.basename(path) not in outputs}
    return Chosen(code.root, files, frozen)


def _existing(paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    # git still lists a file that has been deleted, or whose folder has become a link.
    is_real = functools.cache(lambda folder: os.path.realpath(folder) == folder)
    for path in paths:
        folder, _, name = path.rpartition(os.sep)
        with ignoring(OSError):
            facts = os.lstat(path)
            is_file = stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode)
            if is_file and name not in _KEEP_A_FOLDER and is_real(folder):
                yield path, facts


def _within_limits(files: dict[str, os.stat_result], limit: int) -> dict[str, os.stat_result]:
    """Over a limit, keep only sources and settings, and of those the smallest."""
    total = sum(facts.st_size for facts in files.values())
    if total <= limit and len(files) <= _MAX_FILES:
        return files
    kept, room = {}, limit
    code = (path for path in files if path.endswith(CODE_SUFFIXES + SETTINGS))
    for path in sorted(code, key=lambda p: (p.endswith(".json"), files[p].st_size))[:_MAX_FILES]:
        if files[path].st_size <= room:
            kept[path], room = files[path], room - files[path].st_size
    left = sorted(files.keys() - kept.keys(), key=lambda path: -files[path].st_size)
    say(
        f"warning: the project has {len(files):,} files of {total >> 20:,} MB, which is over a "
        f"snapshot's limit, so only sources and settings are frozen. Left out: "
        f"{project.name_some([os.path.relpath(path) for path in left])}. "
        f"Put data in .gitignore, or give --snapshot={(total >> 20) + 1}M."
    )
    return kept


def _say_what_is_missing(code: Project) -> None:
    if not code.in_git:
        rest = "" if code.is_whole else ", and so are its deeper folders"
        say(
            f"{code.root} is no git repository, so its sources and settings are frozen; "
            f"other files are left out{rest}"
        )
