"""What a release offered and stored still works. Additions pass, and a removal fails."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

from kvferry.deployments import cli
from support import surface
from support.hub import local_hub
from support.internals import Unit, cache_naming, read_config
from support.models import expected_logprobs, judge
from support.servers import ROOT, launched

RELEASE = Path(__file__).parent / "045ac0f"
MODEL = RELEASE / "models" / "whole"
# Of a logprob. Wrong KV moves one by about 1.
TOLERANCES = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05, "int8": 0.05, "uint8": 0.05}


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def merged(defaults, given):
    """As Helm lays a values file over a chart's defaults."""
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: merged(defaults.get(key), value) for key, value in given.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On a copy of the release's disk tier, and with the key in the documented variable."""
    folder = tmp_path_factory.mktemp("release")
    cache = {"disk_dir": str(shutil.copytree(RELEASE / "disk", folder / "disk")), "disk_size": "1MiB"}
    args = {"model": str(MODEL), "engine": {"kv_cache_size": "1MiB"}, "cache": cache | {"transfers": "always"}}
    config = yaml.safe_load((RELEASE / "configs" / "smollm2.yaml").read_text())
    config["applications"][0]["args"] = args
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    with launched(folder / "serve.yaml", env={"KVFERRY_API_KEY": "sesame"}) as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["Authorization"] = "Bearer sesame"
        yield server


def test_every_name_is_there_and_takes_the_same_arguments():
    for name, then in recorded("names").items():
        found = surface.resolve(name)
        if "members" in then:
            assert set(then["members"]) <= set(surface.members(found)), name
            assert set(getattr(found, "__abstractmethods__", ())) <= set(then["abstract"]), f"{name}'s subclasses break"
        if old := then.get("signature"):
            new = surface.signature(found)
            assert new["positions"][: len(old["positions"])] == old["positions"], name
            assert set(old["keywords"]) <= {*new["positions"], *new["keywords"]}, name
            assert set(new["required"]) <= set(old["required"]), name
            assert new["more"] or not old["more"], name


@pytest.mark.parametrize("kind", surface.WITHOUT_A_SERVER)
def test_nothing_has_been_removed(kind):
    assert set(recorded(kind)) - set(surface.WITHOUT_A_SERVER[kind]()) == set()


@pytest.mark.slow
@pytest.mark.parametrize("kind", surface.WITH_A_SERVER)
def test_nothing_has_been_removed_from_the_server(kind, server):
    assert set(recorded(kind)) - set(surface.WITH_A_SERVER[kind](server)) == set()


@pytest.mark.parametrize("name", recorded("configs"))
def test_a_config_means_what_it_meant(name):
    assert read_config(RELEASE / "configs" / name).model_dump(exclude_unset=True) == recorded("configs")[name]


@pytest.mark.parametrize("path", sorted((RELEASE / "chart-examples").iterdir()), ids=lambda path: path.name)
def test_the_chart_takes_its_examples(path):
    chart = ROOT / "helm" / "kvferry"
    values = merged(yaml.safe_load((chart / "values.yaml").read_text()), yaml.safe_load(path.read_text()))
    jsonschema.validate(values, json.loads((chart / "values.schema.json").read_text()))


def test_every_family_keeps_its_identity_and_layer_groups(tmp_path):
    for case in recorded("identities")["by_config"]:
        (tmp_path / "config.json").write_text(json.dumps(case["config"]))
        assert cache_naming(tmp_path, load_format="dummy") == case["naming"], case["config"]


def test_every_kind_of_checkpoint_keeps_its_identity(tmp_path):
    with local_hub(tmp_path) as hub:
        for case in recorded("identities")["by_files"]:
            name = f"release/{case['model']}"
            folder = hub.models[name] = RELEASE / "models" / case["model"]
            assert cache_naming(folder, **case["settings"]) == case["folder"], case
            assert cache_naming(name, **case["settings"]) == case["hub"], case


def test_every_unit_opens():
    paths, expected = list((RELEASE / "disk").rglob("*.kvu")), recorded("units")["units"]
    assert {path.name for path in paths} == expected.keys()
    assert {each["encoding"] for each in expected.values()} == TOLERANCES.keys()
    for path in paths:
        unit, then = Unit.from_bytes(path.read_bytes(), bytes.fromhex(path.parent.name)), expected[path.name]
        values = unit.converted(torch.float32).data
        assert (f"{unit.key.hex()}-{unit.group}.kvu", list(values.shape)) == (path.name, then["shape"])
        assert values[-1, :, -1, -1, -4:].flatten().tolist() == pytest.approx(then["corner"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", TOLERANCES)
def test_the_disk_tier_gives_hits_with_the_right_logits(server, encoding):
    prompt = recorded("units")["prompts"][encoding]
    stream = server.stream(prompt=prompt, max_tokens=1, temperature=0, logprobs=5).wait()
    assert stream.usage["prompt_tokens_details"]["cached_tokens"] == 32
    found = sorted(stream.pieces[0]["logprobs"]["top_logprobs"][0].values(), reverse=True)
    expected = expected_logprobs(judge(MODEL), prompt)[-1].topk(5).values.tolist()
    assert found == pytest.approx(expected, abs=TOLERANCES[encoding])


def test_a_batch_run_goes_on_from_its_output(tmp_path):
    source, output = (Path(shutil.copy(RELEASE / f"batch-{name}.jsonl", tmp_path)) for name in ("in", "out"))
    before, new = output.read_text(), {"custom_id": "new", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    source.write_text(source.read_text() + json.dumps(new))
    assert cli.main(["batch", str(source), str(output), "--model", str(MODEL), "--kv-cache-size", "1MiB"]) == 0
    assert output.read_text().startswith(before)
    (added,) = map(json.loads, output.read_text().removeprefix(before).splitlines())
    assert (added["custom_id"], added["error"]) == ("new", None)
    assert json.loads(before.splitlines()[0]).keys() <= added.keys()
