"""What a program can be written against: names, signatures, commands and config keys."""

import dataclasses
import inspect

import click

import megatrain as mt
from megatrain.cli import commands
from megatrain.config.json_schema import json_schema
from megatrain.engine import StepResult

_INTERNAL = {"Config.replicas_in_norm_group", "Engine.place"}


def signatures():
    """For each public callable, its parameters as [name, kind, default]."""
    found = {name: getattr(mt, name) for name in mt.__all__}
    for owner in ("Config", "Engine", "Trainer"):
        for name in vars(found[owner]):
            member = getattr(found[owner], name, None)
            if inspect.isroutine(member) and not name.startswith(("_", "model_")):
                found[f"{owner}.{name}"] = member
    plain = ("Config", "Section", "UserError")
    return {
        name: [] if name in plain else _parameters(member)
        for name, member in found.items()
        if name not in _INTERNAL
    }


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def names():
    """Each flag, config key, choice of a key's value and field of a step's result, as a string."""
    found = {f"step.{field.name}" for field in dataclasses.fields(StepResult)}
    context = click.Context(commands)
    for name in commands.list_commands(context):
        parameters = commands.get_command(context, name).params
        flags = [flag for each in parameters for flag in (*each.opts, *each.secondary_opts)]
        found |= {f"megatrain {name}"} | {f"megatrain {name} {f}" for f in flags if f[0] == "-"}
    schema = json_schema()
    found |= set(_keys(schema, schema["$defs"], "config"))
    for each in schema["allOf"]:
        workload = each["if"]["properties"]["workload"]["const"]
        found |= set(_keys(each["then"], schema["$defs"], workload))
    return sorted(found)


def _keys(node, definitions, path):
    if node.get("$ref", "#") != "#":
        yield from _keys(definitions[node["$ref"].rpartition("/")[2]], definitions, path)
    for choice in node.get("enum", [node["const"]] if "const" in node else []):
        yield f"{path}={choice}"
    for part in [*node.get("anyOf", []), *([node["items"]] if "items" in node else [])]:
        yield from _keys(part, definitions, path)
    for key, value in node.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _keys(value, definitions, f"{path}.{key}")


def settings(path):
    """Every value of a config, with its defaults and derived sizes, by its dotted key."""
    return dict(_flat(mt.Config.from_file(path).to_dict(), ""))


def _flat(values, prefix):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
