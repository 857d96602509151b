"""Reading and replacing the stored winners of a call's sites."""

import fcntl
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kcli.core.configs import Site, check_fields, winners
from kcli.core.files import write_file
from kcli.tune.candidates import Candidate, Knob
from kcli.tune.messages import Ground


def stored_candidate(ground: Ground) -> Candidate:
    found = set()
    for site in _tunable(ground):
        with suppress(ValueError):  # the worker has named such a file
            for winner in ground.files[site.config_type].read():
                if winner[:2] == _key(site):
                    check_fields(site.config_type, winner.fields)
                    found |= {(Knob(site, field), value) for field, value in winner.fields.items()}
    return frozenset(found)


def store(
    ground: Ground, fields: Mapping[Site, dict[str, Any]], tuned_on: str, notice: Callable[[str], None]
) -> list[Path]:
    """A site without fields loses its winner. Those of other calls stay."""
    paths = []
    for file in dict.fromkeys(ground.files.values()):
        sites = [site for site in _tunable(ground) if ground.files[site.config_type] == file]
        with file.path.with_name(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another tune may be storing too
            try:
                old = file.read()
            except ValueError:
                old = []
                notice(f"Moved the unusable {file.path} to {file.path.replace(f'{file.path}.old').name}.")
            kept = [winner for winner in old if winner[:2] not in map(_key, sites)]
            new = [winners.Winner(*_key(site), fields[site], tuned_on) for site in sites if fields.get(site)]
            if kept + new != old:
                write_file(file.path, file.as_text(kept + new).encode())
            paths += [file.path] if new else []
    return paths


def _tunable(ground: Ground) -> list[Site]:
    return [site for site in ground.sites if site.config_type in ground.files]


def _key(site: Site) -> tuple[str, str]:
    return winners.type_name(site.config_type), site.problem or ""
