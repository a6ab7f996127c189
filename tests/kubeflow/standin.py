"""A stand-in for Kubeflow Pipelines' API server, which checks each call by the API description."""

import json
import re
import threading
import uuid
from collections import defaultdict
from contextlib import contextmanager
from datetime import UTC, datetime

import jsonschema
from kubeflow.specs import read_spec
from ruamel.yaml import YAML
from werkzeug import Request, Response
from werkzeug.serving import make_server

ROOT = "/apis/v2beta1/"
TOKEN = "a-token"
LARGEST_PAGE = 2


class Description:
    def __init__(self, text):
        self.api = json.loads(text, object_hook=self._strict)

    def check(self, request, answer):
        [operation] = [
            methods[request.method.lower()]
            for path, methods in self.api["paths"].items()
            if re.fullmatch(re.sub(r"{.+?}", "[0-9a-f-]+", path), request.path)
        ]
        parameters = defaultdict(dict)
        for parameter in operation.get("parameters", ()):
            parameters[parameter["in"]][parameter["name"]] = parameter
        assert set(request.args) <= set(parameters["query"])
        assert set(request.files) == set(parameters["formData"])
        for body in parameters["body"].values():
            self._validate(request.json, body["schema"])
        self._validate(answer, operation["responses"]["200"]["schema"])

    def _validate(self, value, schema):
        jsonschema.Draft4Validator(schema | {"definitions": self.api["definitions"]}).validate(
            value
        )

    @staticmethod
    def _strict(schema):
        if schema.get("format") == "int64":
            return schema | {"type": ["string", "integer"]}
        return {"additionalProperties": False} | schema if schema.get("properties") else schema


class StandIn:
    def __init__(self):
        text = read_spec("kfp-api-v2beta1.swagger.json")
        self.description = text and Description(text)
        self.stored, self.irs, self.faults = defaultdict(list), {}, []
        # Each is called in place of one request, and may answer it.
        self.interruptions = []

    @contextmanager
    def serving(self):
        server = make_server("127.0.0.1", 0, Request.application(self._respond), threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.port}"
        server.shutdown()
        assert not self.faults

    def _respond(self, request):
        if self.interruptions and (response := self.interruptions.pop(0)()):
            return response
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return Response('{"message": "Unauthenticated"}', 401)
        try:
            answer = self._answer(request, *request.path.removeprefix(ROOT).split("/"))
            if answer is None:
                return Response('{"message": "Not found"}', 404)
            if self.description:
                self.description.check(request, answer)
        except Exception as error:
            self.faults.append((request.method, request.url, repr(error)))
            raise
        return Response(json.dumps(answer), content_type="application/json")

    def _answer(self, request, kind, *rest):
        arguments = request.args
        match request.method, kind, rest:
            case "POST", "pipelines", ("upload",):
                return self._add(kind, display_name=arguments["name"], namespace="team")
            case "POST", "pipelines", ("upload_version",):
                named = {"display_name": arguments["name"], "pipeline_id": arguments["pipelineid"]}
                version = self._add("pipeline_versions", **named)
                self.irs[version["pipeline_version_id"]] = request.files["uploadfile"].read()
                return version
            case "POST", "experiments", ():
                assert request.json["namespace"] == "team"
                return self._add(kind, **request.json)
            case "POST", "runs", ():
                return self._add(kind, **self._runnable(request.json), state="RUNNING")
            case "POST", "recurringruns", ():
                return self._add("recurring_runs", **self._runnable(request.json), status="ENABLED")
            case "GET", "runs", (run,):
                return next((one for one in self.stored[kind] if one["run_id"] == run), None)
            case "DELETE", "recurringruns", (gone,):
                kept = [o for o in self.stored["recurring_runs"] if o["recurring_run_id"] != gone]
                self.stored["recurring_runs"] = kept
                return {}
            case "GET", "pipelines", (_, "versions"):
                return self._page("pipeline_versions", arguments)
            case "GET", "recurringruns", ():
                return self._page("recurring_runs", arguments, "recurringRuns")
            case "GET", _, ():
                assert "experiment_id" in arguments or arguments["namespace"] == "team"
                return self._page(kind, arguments)
        raise AssertionError("an unexpected call")

    def ir_of(self, run):
        return self.irs[run["pipeline_version_reference"]["pipeline_version_id"]]

    def _runnable(self, run):
        inputs = next(YAML().load_all(self.ir_of(run)))["root"]["inputDefinitions"]["parameters"]
        assert set(run["runtime_config"]["parameters"]) <= set(inputs)
        return run

    def _add(self, kind, **fields):
        fields |= {
            f"{kind[:-1]}_id": str(uuid.uuid4()),
            "created_at": datetime.now(UTC).isoformat(),
        }
        self.stored[kind].append(fields)
        return fields

    def _page(self, kind, arguments, field=None):
        found = self.stored[kind][:: -1 if arguments.get("sort_by") == "created_at desc" else 1]
        for test in json.loads(arguments.get("filter", "{}")).get("predicates", ()):
            value = test.get("string_value") or test["stringValue"]
            found = [one for one in found if one[test["key"]] == value]
        start = int(arguments.get("page_token") or 0)
        end = start + LARGEST_PAGE
        more = {"next_page_token": str(end)} if end < len(found) else {}
        return {field or kind: found[start:end], **more} if found else {}
