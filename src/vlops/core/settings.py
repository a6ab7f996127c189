"""Settings files: YAML 1.2, so that `no` is text and `2e-05` a number, with no unknown keys."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from vlops.core.errors import UsageError, unknown

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


def listed(value: Any) -> Any:
    """One text or path stands for a list of one."""
    return [value] if isinstance(value, str | Path) else value


OneOrMany = Annotated[list[str], BeforeValidator(listed)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known:
                    raise ValueError(unknown("setting", str(key), known))
        return values

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validate `values`, naming `source` and each wrong key in the error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
                for problem in error.errors()
            )
            text = "; ".join(problems).replace("Value error, ", "")
            raise UsageError(f"{source}: {text}") from None


def parse_yaml(text: str | bytes, source: object) -> Any:
    from ruamel.yaml import YAML, YAMLError  # Triton's environment reads no YAML.

    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(path.read_bytes(), path) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold `key: value` settings.")
    return values


def check_name(kind: str, name: str) -> str:
    """Names end up in paths, URLs and metric labels, so they are kept plain."""
    if not NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a {kind}. Use up to 63 lower-case letters, digits, '-' and '_'."
        )
    return name


def split_ref(ref: str) -> tuple[str, int | None]:
    """`photos@3` as ("photos", 3), and `photos` as ("photos", None)."""
    name, at, number = ref.partition("@")
    if at and not number.isdecimal():
        raise UsageError(f"{ref!r} should be NAME or NAME@NUMBER, such as {name}@1.")
    return name, int(number) if at else None
