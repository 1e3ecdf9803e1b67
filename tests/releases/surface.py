"""Turns what a running service offers into lists of names, so that two versions can be compared."""

import json
import re
import subprocess

from tests.support.servers import program

_LIST_CLIENT_MEMBERS = """
const module = await import("data:text/javascript," + encodeURIComponent(process.argv[1]));
const client = new module.Client({ token: "" });
const members = [...Object.keys(client), ...Object.getOwnPropertyNames(module.Client.prototype)];
console.log(JSON.stringify([...Object.keys(module), ...members.map((name) => `Client.${name}`)]));
"""


def client_members(api):
    """What `client.js` exports, and the members of its `Client`."""
    command = [program("node"), "--input-type=module", "-e", _LIST_CLIENT_MEMBERS, api.get("/static/client.js").text]
    return sorted(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))


def metric_names(api):
    """Each metric with its type, and each label that its samples have."""
    text = api.admin.get("/metrics").text
    samples = re.findall(r"^(chatsvc_\w+)\{(.*)\}", text, re.MULTILINE)
    labels = {f"{name} label {label}" for name, labels in samples for label in re.findall(r'(\w+)="', labels)}
    return sorted({*re.findall(r"^# TYPE (chatsvc_.*)", text, re.MULTILINE), *labels})


def openapi_facts(document):
    """One line for each route, parameter, field, type and enum value, and one for each input that is required."""
    return {
        f"{method.upper()} {path} {fact}"
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        for fact in _operation_facts(operation, document["components"]["schemas"])
    }


def _operation_facts(operation, schemas):
    yield f"is called {operation['operationId']}"
    for parameter in operation.get("parameters", ()):
        place = f"{parameter['in']} {parameter['name']}"
        yield from _schema_facts(parameter["schema"], place, schemas, "must be sent")
        if parameter.get("required"):
            yield f"{place} must be sent"
    for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
        yield from _schema_facts(content["schema"], f"{media_type} body", schemas, "must be sent")
    for status, response in operation["responses"].items():
        yield f"answers {status}"
        for media_type, content in response.get("content", {}).items():
            yield from _schema_facts(content["schema"], f"{status} {media_type}", schemas, "is always there")


def _schema_facts(schema, place, schemas, required):
    if reference := schema.get("$ref"):
        schema = schemas[reference.rpartition("/")[2]]
    if "type" in schema:
        yield f"{place}: {schema['type']}"
    yield from (f"{place} = {value}" for value in schema.get("enum", ()))
    yield from (f"{place}.{name} {required}" for name in schema.get("required", ()))
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _schema_facts(option, place, schemas, required)
    for name, field in schema.get("properties", {}).items():
        yield from _schema_facts(field, f"{place}.{name}", schemas, required)
    if "items" in schema:
        yield from _schema_facts(schema["items"], f"{place}[]", schemas, required)
