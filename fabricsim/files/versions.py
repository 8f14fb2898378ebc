"""The `format` number of a stored file."""

import re

from fabricsim.spec.errors import InputError


def check_format(label: object, found: object, readable: int) -> None:
    if str(found) not in (str(readable), f"{readable}.0"):
        is_newer = re.fullmatch(r"[1-9]\d*(\.\d+)?", str(found))
        fix = "upgrade fabricsim" if is_newer else f"write {readable}"
        raise InputError(f"{label}: format: this release reads format {readable}, not {str(found)[:40]}; {fix}")
