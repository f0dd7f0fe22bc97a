"""From what a user passes to `load_weights` to the saved weights of each agent."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from keras_marl.saving import archive

ASSET = "weights.h5"  # the weight file inside a trainer's `.keras` file


class Source(NamedTuple):
    """One agent of a file."""

    contents: dict[str, Any]
    agent: str

    @property
    def team(self) -> dict[str, Any]:
        return next(team for team in self.contents["teams"] if self.agent in team["agents"])

    @property
    def place(self) -> int:
        """Its index in the saved env."""
        return self.contents["env"]["agents"].index(self.agent)

    @property
    def group(self) -> int:
        """Which of its team's networks of each role is its own."""
        actors = self.team["networks"]["actor"]
        return next(i for i, actor in enumerate(actors) if self.agent in actor["agents"])

    def network(self, role: str) -> dict[str, Any]:
        return self.team["networks"][role][self.group]


def read(source: Any) -> dict[str, Source]:
    """By agent, from a weight file, a `.keras` file, a folder of actors, or `{agent: file}`."""
    if isinstance(source, Mapping) and source:
        return {agent: _pick(agent, path) for agent, path in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"Weights come from a file, a folder or `{{agent: file}}`. Received: {source!r}."
        )
    if not os.path.isdir(source):
        return of(read_file(source))
    found: dict[str, Source] = {}
    for path in actor_files(source):
        for agent, own in of(read_file(path)).items():
            if agent in found:
                raise ValueError(f"Two files in '{source}' hold {agent!r}. Remove one of them.")
            found[agent] = own
    if not found:
        raise FileNotFoundError(
            f"The folder '{source}' holds no `<i>_weights.h5`. Give a WeightSaver's folder, one of "
            "its snapshots, or a file."
        )
    return found


def of(contents: dict[str, Any]) -> dict[str, Source]:
    return {agent: Source(contents, agent) for agent in contents["agents"]}


def actor_files(folder: Any) -> list[Path]:
    return sorted(p for p in Path(folder).iterdir() if re.fullmatch(r"\d+_weights\.h5", p.name))


def read_file(path: Any) -> dict[str, Any]:
    with archive.reading(path, "weights", "actor", "backup", data=_unzip(path)) as contents:
        return contents.get("weights", contents)


def is_zip(path: Any) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def _pick(agent: str, path: Any) -> Source:
    held = of(read_file(path))
    if agent not in held and len(held) != 1:
        raise ValueError(f"'{path}' has no weights for {agent!r}. It holds {list(held)}.")
    return held.get(agent) or next(iter(held.values()))


def _unzip(path: Any) -> bytes | None:
    if not is_zip(path):
        return None
    try:
        with zipfile.ZipFile(path) as zipped:
            member, limit = zipped.getinfo(f"assets/{ASSET}"), archive.limit(os.path.getsize(path))
            if member.file_size > limit:
                raise ValueError(
                    f"'{path}' is refused: it declares {member.file_size:,} bytes of weights, and "
                    f"the limit for a file of its size is {limit:,}."
                )
            return zipped.read(member)
    except KeyError:
        raise ValueError(f"'{path}' is a zip file, but not a saved MultiAgentTrainer.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"'{path}' is truncated or damaged: {error}. Use another copy.") from error
