import json

import jsonschema
import pytest

from tests.report import samples

DEFINITIONS = samples.SCHEMA["$defs"]


def test_the_schema_is_valid_and_describes_every_field():
    jsonschema.Draft202012Validator.check_schema(samples.SCHEMA)
    for definition in DEFINITIONS.values():
        assert definition["required"] == list(definition["properties"])
        assert all(field["description"] for field in definition["properties"].values())


@pytest.mark.parametrize("make", [samples.full_report, samples.matrix, samples.judged_matrix])
def test_no_key_is_written_that_the_schema_lacks(make):
    # The published schema is open, so that a later version can add keys.
    closed = {name: each | {"additionalProperties": False} for name, each in DEFINITIONS.items()}
    data = json.loads(json.dumps(make().to_dict(), allow_nan=False))
    jsonschema.validate(data, samples.SCHEMA | {"$defs": closed})


def test_a_wrong_value_deep_in_a_matrix_is_refused():
    data = samples.matrix().to_dict()
    data["cells"][0]["report"]["dispatches"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        samples.validate(data)
