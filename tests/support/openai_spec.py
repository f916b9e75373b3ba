"""Checks replies against OpenAI's own description of its API."""

import json

import jsonschema


class OpenAISpec:
    def __init__(self, path):
        self._components = _with_nulls(json.loads(path.read_text())["components"])
        self._validators = {}

    def validate(self, instance, name):
        """Raises unless `instance` is valid as the schema of that name."""
        if name not in self._validators:
            schema = {"$ref": f"#/components/schemas/{name}", "components": self._components}
            self._validators[name] = jsonschema.Draft202012Validator(schema)
        errors = self._validators[name].iter_errors(instance)
        if error := jsonschema.exceptions.best_match(errors):
            raise error


def _with_nulls(node):
    """The file mixes in OpenAPI 3.0's `nullable`, which JSON Schema does not know."""
    if isinstance(node, list):
        return [_with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    rest = {key: _with_nulls(value) for key, value in node.items() if key != "nullable"}
    return {"anyOf": [rest, {"type": "null"}]} if node.get("nullable") is True else rest
