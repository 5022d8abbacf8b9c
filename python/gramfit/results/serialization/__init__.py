"""Saved fits and moments: versioned JSON with a checksum, written atomically."""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gramfit.core.options import FitOptions
from gramfit.core.version import __version__
from gramfit.design.labeled_moments import LabeledMoments
from gramfit.results.serialization.common_fields import decode_common_fields
from gramfit.results.serialization.fields import Fields, UnknownFieldError
from gramfit.results.serialization.format2 import decode_fit, encode_fit
from gramfit.results.serialization.moments_format1 import decode_moments, encode_moments
from gramfit.results.serialization.section import FitParts
lazy from gramfit.design.baselines import restore_baselines, restore_level_moments

type PathLike = str | os.PathLike[str]

_FIT, _MOMENTS = "gramfit fit", "gramfit moments"
_DECODERS: dict[str, dict[int, Callable[[Fields], object]]] = {
    _FIT: {1: decode_common_fields, 2: decode_fit},
    _MOMENTS: {1: decode_moments},
}
_CURRENT_FORMATS = {kind: max(decoders) for kind, decoders in _DECODERS.items()}


def save_fit(parts: FitParts, path: PathLike) -> None:
    _write_file(path, _FIT, encode_fit(parts))


def read_fit(path: PathLike) -> FitParts:
    kind, parts = _read_file(path, "a saved fit")
    if kind != _FIT:
        raise ValueError(f"{os.fspath(path)!r} holds saved moments, not a fit. Use Moments.load.")
    return cast(FitParts, parts)


def save_moments(moments: LabeledMoments, options: FitOptions, path: PathLike) -> None:
    _write_file(path, _MOMENTS, encode_moments(moments, options))


def read_moments(path: PathLike) -> tuple[LabeledMoments, FitOptions]:
    """Read saved moments, or the moments of a saved fit."""
    kind, parts = _read_file(path, "saved moments")
    if kind == _MOMENTS:
        return cast(tuple[LabeledMoments, FitOptions], parts)
    solution, options, schema = cast(FitParts, parts)[:3]
    options.check_squared_loss("Moments.load", "Call Moments.of on the rows of the fit instead.")
    if solution.effects is not None:
        raise ValueError(
            f"{os.fspath(path)!r} holds a fit with absorbed effects, whose moments lack those "
            "effects. Call Moments.of on its rows, with the effects as categorical columns."
        )
    coded = solution.elimination and solution.elimination.coded
    matrix = coded.levels.numeric if coded else solution.moments
    if matrix is None or not matrix.is_double_double:
        raise ValueError(
            f"{os.fspath(path)!r} holds a fit that was not solved from double-double moments, as "
            "those of Moments.solve and fit_batches are. Call Moments.of on its rows instead."
        )
    if schema.formula is not None:
        raise ValueError(
            f"{os.fspath(path)!r} holds the fit of a formula, whose moments may lack the columns "
            "of baseline levels. Save them with Moments.save, or call Moments.of on its rows."
        )
    moments = restore_level_moments(coded, schema) if coded else restore_baselines(matrix, schema)
    return replace(moments, dropped_row_count=solution.dropped_row_count), FitOptions(
        degree=options.degree, interactions=options.interactions, missing=options.missing
    )


def _write_file(path: PathLike, kind: str, fields: dict[str, Any]) -> None:
    content = {"kind": kind, "format": _CURRENT_FORMATS[kind], "written_by": __version__, **fields}
    content["sha256"] = compute_checksum(content)
    lines = (f' "{key}": {json.dumps(value, allow_nan=False)}' for key, value in content.items())
    try:
        _replace_file(Path(os.path.realpath(path)), "{\n" + ",\n".join(lines) + "\n}\n")
    except OSError as error:  # report `path`, not the temporary file
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def _read_file(path: PathLike, expected: str) -> tuple[str, object]:
    """Return the kind of the file and its decoded content. `expected` names it in errors."""
    name, remedy = repr(os.fspath(path)), "Restore it from a copy, or compute and save it again."
    try:
        content = json.loads(Path(path).read_bytes(), parse_constant=_raise_on_constant)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is damaged or is not {expected}: it is not valid JSON ({error}). {remedy}"
        ) from None
    if not isinstance(content, dict) or content.get("kind") not in (_FIT, _MOMENTS):
        raise ValueError(
            f'{name} is damaged or is not {expected}: its "kind" is not "{_FIT}" or "{_MOMENTS}".'
        )
    kind, version = content["kind"], content.get("format")
    if type(version) is int and version > _CURRENT_FORMATS[kind]:
        raise ValueError(
            f"{name} has format {version}, from a newer version of gramfit. Version {__version__} "
            f"reads up to format {_CURRENT_FORMATS[kind]}: upgrade gramfit."
        )
    try:
        fields = Fields(content)
        fields.mark_read("kind", "written_by")
        decode = _DECODERS[kind][fields.get_integer("format", minimum=1)]
        if fields.get("sha256", str) != compute_checksum(content):
            raise ValueError("its checksum does not match, so it has changed since it was saved")
        return kind, decode(fields)
    except UnknownFieldError as error:
        raise ValueError(
            f"{name} has the field {error.args[0]!r}, from a newer version of gramfit. Version "
            f"{__version__} does not know it: upgrade gramfit."
        ) from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{name} is damaged: {str(error).rstrip('.')}. {remedy}") from None


def compute_checksum(content: dict[str, Any]) -> str:
    """Hash the values, so that line ends, indentation and the order of keys may change."""
    covered = {key: value for key, value in content.items() if key != "sha256"}
    text = json.dumps(covered, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _raise_on_constant(text: str) -> None:
    raise ValueError(f"{text} is not a JSON number")


def _replace_file(path: Path, text: str) -> None:
    """Write `text` atomically: readers see either the old file or the complete new one."""
    exists = path.exists()
    if exists and not path.is_file():
        code = errno.EISDIR if path.is_dir() else errno.EINVAL
        raise OSError(code, "The path is not a regular file")
    if exists and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    temporary = path.with_name(f".gramfit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if exists:
                shutil.copymode(path, temporary)
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
