"""The config as a JSON schema, from which editors complete and check a file."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from megatrain.config.root import Config
from megatrain.config.sizes import SIZE_KEYS
from megatrain.config.workloads import WORKLOADS

_TYPED_BY_WORKLOAD = ("architecture", "data")


class _AsFilesWriteIt(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        keys = described["properties"]
        described.pop("required", None)  # A preset or a --set may still give them.
        described["type"] = ["object", "null"]  # A heading may have nothing under it.
        for key in keys.keys() & SIZE_KEYS:
            keys[key]["type"] = ["integer", "null"]
            del keys[key]["default"]
        for key in keys.keys() & model.subsections():
            keys[key].pop("default", None)
        keys |= {alias: keys[name] for alias, name in model.ALIASES.items()}
        if "zero_stage" in keys:
            keys["zero"] = {"type": "boolean", "description": "True stands for `zero_stage: 1`."}
        return described


def json_schema() -> dict[str, Any]:
    own = (getattr(each, key) for each in WORKLOADS.values() for key in _TYPED_BY_WORKLOAD)
    models = [(model, "validation") for model in dict.fromkeys([Config, *own])]
    references, schema = models_json_schema(models, schema_generator=_AsFilesWriteIt)  # type: ignore[arg-type]
    root = schema["$defs"].pop(Config.__name__)
    root["properties"]["workload"] |= {"enum": [*WORKLOADS, None]}
    root["properties"]["presets"] = {
        "description": "Named changes, of which `--preset` lays one over the file.",
        "type": ["object", "null"],
        "additionalProperties": {"$ref": "#"},
    }
    by_workload = [
        {
            "if": {"properties": {"workload": {"const": name}}, "required": ["workload"]},
            "then": {
                "properties": {
                    key: references[getattr(workload, key), "validation"]
                    for key in _TYPED_BY_WORKLOAD
                }
            },
        }
        for name, workload in WORKLOADS.items()
    ]
    head = {"$schema": GenerateJsonSchema.schema_dialect, "title": "megatrain config"}
    return root | head | {"allOf": by_workload} | schema
