"""Fills in the templates of a package."""

from __future__ import annotations

from functools import cache

import jinja2

from rivloom.output.names import c_string, comment_text, printable
from rivloom.output.units import (
    area_text,
    byte_text,
    count_text,
    energy_text,
    error_text,
    power_text,
    time_text,
)


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=jinja2.select_autoescape(["html.jinja", "svg.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        comment=comment_text,
        c_string=c_string,
        printable=printable,
        bytes=byte_text,
        amount=count_text,
        area=area_text,
        energy=energy_text,
        power=power_text,
        time=time_text,
        checked=error_text,
    )
    return environment


def render(template: str, /, package: str = "rivloom.output", **values: object) -> str:
    return _environment(package).get_template(f"{template}.jinja").render(values)
