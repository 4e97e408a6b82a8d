"""Groups input files into samples, and labels their outputs. Main thread."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from engine.cli.conversion_hints import INPUT_EXTENSIONS, format_unsupported_input
from engine.cli.terminal import CommandError


class Sample(NamedTuple):
    label: str
    """The prefix of its output file names."""
    paths: Sequence[str]
    """One per input, one ``.npz`` for all inputs, or none for synthetic inputs."""


def split_paths(text: str | None) -> list[str]:
    """Split ``--input`` into existing paths: all files, or all directories."""
    if text is None:
        return []
    paths = []
    for part in [text] if os.path.exists(text) else text.removesuffix(",").split(","):
        path = part if os.path.exists(part) else os.path.expanduser(part.strip())
        if not os.path.exists(path):
            raise CommandError(f"--input: {path!r} does not exist")
        if not os.path.isdir(path) and not path.lower().endswith(INPUT_EXTENSIONS):
            raise CommandError(f"{path}: {format_unsupported_input(path)}")
        paths.append(path)
    if len(set(map(os.path.isdir, paths))) > 1:
        raise CommandError("--input must be all files or all directories")
    return paths


def check_path_count(paths: Sequence[str], input_names: Sequence[str]) -> None:
    """Require one path per input, unless ``.npz`` files hold all inputs."""
    if not paths or len(paths) == len(input_names):
        return
    if input_names and len(paths) == 1:
        names = os.listdir(paths[0]) if os.path.isdir(paths[0]) else paths
        if any(name.lower().endswith(".npz") for name in names):
            return
    expected_names = ", ".join(map(repr, input_names)) or "none"
    raise CommandError(
        f"--input has {len(paths)} path(s), for {len(input_names)} input(s): {expected_names}"
    )


class DirectorySamples:
    """The samples in directories whose files pair by name. Only file names are held in memory."""

    def __init__(
        self, directories: Sequence[str], report_error: Callable[[str, str], None]
    ) -> None:
        """``report_error(path, reason)`` is called for each file that belongs to no sample."""
        self._prefixes = [os.path.join(directory, "") for directory in directories]
        self._listings = [
            sorted(_list_input_files(directory, report_error)) for directory in directories
        ]
        if not any(self._listings):
            raise CommandError(
                f"--input: no {'/'.join(INPUT_EXTENSIONS)} file in {', '.join(directories)}"
            )
        self._duplicate_stems = set().union(*map(_find_duplicate_stems, self._listings))
        if len(directories) > 1:
            self._pair_files(report_error)

    def __len__(self) -> int:
        return len(self._listings[0])

    def __iter__(self) -> Iterator[Sample]:
        for names in zip(*self._listings, strict=True):
            yield Sample(
                self._get_label(names[0]),
                list(map(str.__add__, self._prefixes, names, strict=True)),
            )

    def _get_label(self, name: str) -> str:
        stem = name.rpartition(".")[0]
        return name if stem in self._duplicate_stems else stem

    def _pair_files(self, report_error: Callable[[str, str], None]) -> None:
        labels = [set(map(self._get_label, names)) for names in self._listings]
        paired = set.intersection(*labels)
        for prefix, names in zip(self._prefixes, self._listings, strict=True):
            for name in names:
                if (label := self._get_label(name)) not in paired:
                    missing_index = next(
                        i
                        for i, directory_labels in enumerate(labels)
                        if label not in directory_labels
                    )
                    report_error(
                        prefix + name,
                        f"no file of the same name in {self._prefixes[missing_index]}",
                    )
            names[:] = sorted(
                (n for n in names if self._get_label(n) in paired), key=self._get_label
            )


def _list_input_files(directory: str, report_error: Callable[[str, str], None]) -> Iterator[str]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.is_dir():
                continue
            if not entry.name.lower().endswith(INPUT_EXTENSIONS):
                report_error(entry.path, format_unsupported_input(entry.name))
            elif not entry.is_file():
                report_error(entry.path, "expected a regular file, or a link to one")
            else:
                yield entry.name


def _find_duplicate_stems(names: Sequence[str]) -> set[str]:
    """Return the stems that do not identify one file, as for ``a.bin`` and ``a.npy``."""
    seen = set(names)
    duplicates: set[str] = set()
    for name in names:
        stem = name.rpartition(".")[0]
        (duplicates if stem in seen else seen).add(stem)
    return duplicates
