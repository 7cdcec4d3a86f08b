import datetime
import enum
import json
import random
import shutil
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel, Field, TypeAdapter

from kvferry.engine import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from kvferry.engine.heap import frozen_heap
from kvferry.engine.request import Request
from kvferry.engine.sampling import schemas
from kvferry.engine.sampling.grammars import Grammars, json_value
from support.models import VOCABULARY, tiny_chat_model
from support.schemas import DIGIT, SCHEMAS, WORD, record
from support.tokenizers import byte_tokenizer

TOKENIZER, END = byte_tokenizer(), 2
GRAMMARS = Grammars(TOKENIZER.backend_tokenizer.to_str(), len(TOKENIZER), [END])
CLOSERS = {END, *TOKENIZER.encode('"}],', add_special_tokens=False)}
NULL, TEXT = {"type": "null"}, {"type": "string"}


@pytest.fixture(autouse=True)
def without_other_tests_objects():
    """A collection of them would count against the CPU time that a schema may take."""
    with frozen_heap():
        yield


def matcher(schema, tokens=(), grammars=GRAMMARS):
    """Refuses a schema as the server does."""
    grammar = f"start: {json_value(schema)}"
    if problem := grammars.problem(grammar):
        raise InvalidRequest(problem)
    return grammars.matchers(Request("r", [1], SamplingParams(), frozenset(), {0: list(tokens)}, grammar=grammar))[0]


def allowed(place):
    return np.unpackbits(np.frombuffer(place.allowed(()), np.uint8), bitorder="little").nonzero()[0].tolist()


def accepts(schema, value):
    place = matcher(schema, TOKENIZER.encode(json.dumps(value), add_special_tokens=False))
    return place.error is None and END in allowed(place)


def walks(schema, count=12):
    """Random replies that finish."""
    start, chance, texts = matcher(schema), random.Random(0), []
    for _ in range(count):
        place, tokens = start.copy(), []
        while not place.is_over and len(tokens) < 400:
            options = allowed(place)
            closers = sorted(CLOSERS.intersection(options))
            tokens.append(chance.choice(closers if closers and chance.random() < 0.3 else options))
            place.advance(tokens[-1])
        assert place.error is None
        if place.is_over:
            texts.append(TOKENIZER.decode(tokens, skip_special_tokens=True))
    assert len(texts) >= count // 2
    return texts


def check(schema, text):
    judge = jsonschema.validators.validator_for(schema)
    judge(schema, format_checker=judge.FORMAT_CHECKER).validate(json.loads(text))


def tagged(kind, **properties):
    """An object whose tag may be left out."""
    return {"type": "object", "properties": {"kind": {"const": kind}, **properties}}


def ref(pointer):
    return {"$ref": f"#/{pointer}"}


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Strict(BaseModel, extra="forbid"):
    pass


class BlackCat(Strict):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(Strict):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"] = "white"


class Dog(Strict):
    kind: Literal["dog", "puppy"] = "dog"
    good: bool = True


class Pack(Strict):
    kind: Literal["pack"] = "pack"
    leader: Annotated["Dog | Pack", Field(discriminator="kind")]


Pet = Annotated[Annotated[BlackCat | WhiteCat, Field(discriminator="colour")] | Dog, Field(discriminator="kind")]


class Home(BaseModel):
    pet: Pet | None
    pack: Pack = Field(description="A reference with a keyword beside it")
    rooms: dict[Colour, bool]


MODELS = {
    "nested tags": (Pet, [{"kind": "cat", "colour": "white"}, {"kind": "puppy"}], [{}, {"kind": "cat"}]),
    "recursive": (Pack, [{"leader": {"kind": "pack", "leader": {"kind": "dog"}}}], [{"leader": {}}]),
    "optional": (list[Pet | None], [[None, {"kind": "dog"}]], [[{}]]),
    "untagged": (Dog | Pack | Literal[1, "a"] | None, [{}, 1, "a", None], [2]),
    "enum keys": (dict[Colour, bool], [{}, {"blue": True}, {"red": True, "blue": False}], [{"x": True}, {"red": 1}]),
    "literal keys": (dict[Literal["a", "b"], Pet], [{"b": {"kind": "dog"}}], [{"c": {"kind": "dog"}}]),
    "uuid keys": (dict[uuid.UUID, bool], [{str(uuid.UUID(int=1)): True}], [{"a": True}]),
    "short keys": (dict[Annotated[str, Field(min_length=1, max_length=2)], bool], [{'a"': True}], [{"abc": True}]),
    "uuid4": (pydantic.UUID4, [str(uuid.UUID(int=1, version=4))], [str(uuid.UUID(int=1, version=1))]),
    "any text": (tuple[bytes, pydantic.SecretStr], [["a b", "c"]], [[1, "c"]]),
    "base64": (pydantic.Base64Bytes, ["YQ==", "YWI="], ["Y", "!!!!"]),
    "address": (pydantic.IPvAnyAddress, ["::1", "192.0.2.1"], ["a"]),
    "moment": (datetime.datetime, ["2024-02-29T23:59:59Z"], ["2023-02-29T00:00:00Z", "2024-01-01T23:59:60Z"]),
}


@pytest.mark.parametrize(("model", "good", "bad"), MODELS.values(), ids=MODELS)
def test_replies_under_a_pydantic_schema_load_in_pydantic(model, good, bad):
    adapter = TypeAdapter(model)
    schema = adapter.json_schema()
    assert [value for value in good + bad if accepts(schema, value)] == good
    for text in walks(schema):
        check(schema, text)
        adapter.validate_json(text)


def test_the_openai_clients_strict_schema_is_enforced():
    schema = pydantic_function_tool(Home)["function"]["parameters"]
    for text in walks(schema):
        check(schema, text)
        Home.model_validate_json(text)


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
LOOKALIKE = {"format": "date", "nullable": True, "oneOf": [{}, {}], "not": {}, "$ref": "nowhere"}
WRITTEN = {
    "definitions": (
        {"oneOf": [ref("definitions/a"), ref("definitions/b")], "definitions": {"a": tagged("a"), "b": tagged("b")}},
        [{"kind": "a"}, {"kind": "b"}],
        [{}, {"kind": "c"}],
    ),
    "nested oneOf": ({"oneOf": [{"oneOf": [WORD, DIGIT]}, {"oneOf": [NULL, record()]}]}, ["a", 1, None, {}], [[]]),
    "closed branches": ({"oneOf": [record(a=DIGIT), record(b=DIGIT)]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    "deep tags": ({"oneOf": [record(a=record(b={"const": n})) for n in (1, 2)]}, [{"a": {"b": 2}}], [{"a": {}}]),
    "type outside": (
        {"type": "object", "oneOf": [{"properties": {"kind": {"const": kind}}} for kind in "ab"]},
        [{"kind": "b"}],
        [{}, 1],
    ),
    "both unions": ({"anyOf": [WORD, NULL], "oneOf": [WORD, DIGIT]}, ["a"], [1, None]),
    "many constants": ({"oneOf": [{"const": f"c{number}"} for number in range(1000)]}, ["c999"], ["c"]),
    "zod optional": (
        record(a={"anyOf": [{"not": {}}, WORD]}, b=ref("properties/a/anyOf/1")),
        [{"a": "x", "b": "y"}],
        [{"a": 1, "b": "y"}, {"a": "x", "b": 1}],
    ),
    "zod undefined": ({"type": "object", "properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
    "zod record": ({"type": "object", "propertyNames": TEXT, "additionalProperties": DIGIT}, [{"a": 1}], [{"a": ""}]),
    "zod keys": (
        {"type": "object", "propertyNames": {"pattern": "^a+$"}, "additionalProperties": DIGIT},
        [{"aa": 1}],
        [{"b": 1}],
    ),
    "zod format": (TEXT | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, ["a1"], ["A"]),
    "zod email": (TEXT | {"format": "email", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "zod reuse": (
        record(a={"oneOf": [record(x=DIGIT), NULL]}, b=ref("properties/a/oneOf/0/properties/x")),
        [{"a": None, "b": 1}],
        [{"a": None, "b": None}],
    ),
    "pydantic 2.12 decimal": (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"], ["", "+."]),
    "closed enum keys": (record(a=DIGIT) | {"propertyNames": {"enum": ["a", "b"]}}, [{"a": 1}], [{"a": 1, "b": 1}]),
    "annotated recursion": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"end": NULL}}
        | record(next={"anyOf": [{"$ref": "#", "deprecated": True, "x-note": 1}, ref("definitions/end")]}),
        [{"next": {"next": None}}],
        [{"next": {}}],
    ),
    "date and pattern": (TEXT | {"format": "date", "pattern": "-02-29$"}, ["2024-02-29"], ["2023-02-29"]),
    "ids": (
        record(a={"$ref": "inner"}, b={"$ref": "#word"})
        | {"$defs": {"x": WORD | {"$anchor": "word"}, "y": {"$id": "inner", "$defs": {"x": DIGIT}} | ref("$defs/x")}},
        [{"a": 1, "b": ""}],
        [{"a": "", "b": ""}],
    ),
    "unused overlap": (NULL | {"$defs": {"a": {"oneOf": [{}, {}]}}}, [None], [1]),
    "keywords as names": (record(**dict.fromkeys(LOOKALIKE, DIGIT)), [dict.fromkeys(LOOKALIKE, 1)], [None]),
    "keywords as data": ({"enum": [LOOKALIKE], "default": LOOKALIKE}, [LOOKALIKE], [None]),
}


@pytest.mark.parametrize(("schema", "good", "bad"), WRITTEN.values(), ids=WRITTEN)
def test_replies_validate_against_the_schema_as_it_was_written(schema, good, bad):
    assert [value for value in good + bad if accepts(schema, value)] == good
    for text in walks(schema, 6):
        check(schema, text)


@pytest.mark.parametrize("inner", [WORD, {"enum": ["a"]}, ref("$defs/word"), {"allOf": [WORD]}])
def test_nullable_allows_null(inner):
    for nullable in (True, False):
        schema = record(a=inner | {"nullable": nullable}) | {"$defs": {"word": WORD}}
        assert [accepts(schema, {"a": value}) for value in ("a", None, 1)] == [True, nullable, False]


@pytest.mark.parametrize("name", schemas.FORMATS)
def test_every_listed_format_is_enforced(name):
    for text in walks(TEXT | {"format": name}, 2):
        check(TEXT | {"format": name}, text)


@pytest.mark.parametrize(
    "branches",
    [
        [DIGIT, {"type": "number"}],
        [{"const": 1}, {"const": 1.0}],
        [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}],
        [tagged("a"), tagged("a")],
        [tagged("a"), {"type": "object"}],
        [{"properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in "ab"],  # both match a number
        [WORD | {"nullable": True}, NULL],
        [record(a=DIGIT), record() | {"patternProperties": {"a": DIGIT}}],
        [{"oneOf": [tagged("a"), tagged("b")]}, tagged("b")],
    ],
)
def test_a_one_of_whose_branches_overlap_is_refused(branches):
    with pytest.raises(InvalidRequest, match="oneOf whose branches may overlap"):
        matcher({"oneOf": branches, "discriminator": {"propertyName": "kind"}})


def test_a_random_union_is_refused_or_gives_only_valid_replies():
    chance, enforced = random.Random(0), 0

    def make(depth):
        kind = chance.randrange(4) if depth else 0
        if kind == 0:
            return chance.choice([NULL, DIGIT, {"const": "a"}, {"const": "b"}, {"enum": ["a", 1]}, {"not": {}}])
        if kind == 1:
            return {chance.choice(["oneOf", "anyOf", "allOf"]): [make(depth - 1), make(depth - 1)]}
        properties = {name: make(depth - 1) for name in chance.sample("xy", chance.randint(1, 2))}
        required = chance.sample(list(properties), chance.randint(0, 1))
        return record(**properties) | {"required": required, "additionalProperties": chance.choice([False, NULL])}

    for _ in range(100):
        schema = {"oneOf": [make(2), make(2)]}
        try:
            texts = walks(schema, 4)
        except InvalidRequest:
            continue
        enforced += 1
        for text in texts:
            check(schema, text)
    assert enforced > 50


def nested(depth, wrap):
    schema = NULL
    for _ in range(depth):
        schema = wrap(schema)
    return schema


DOUBLING = {f"d{number}": {"anyOf": [ref(f"$defs/d{number + 1}")] * 2} for number in range(60)} | {"d60": NULL}
REFUSED = [
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"not": NULL}, "not"),
    (TEXT | {"format": "regex"}, "regex"),
    ({"propertyNames": {"format": "email"}}, "propertyNames"),
    ({"propertyNames": False}, "propertyNames"),
    (ref("$defs/0"), r"\$defs/0"),
    ({"oneOf": [{"$ref": "#"}, NULL]}, "defined as itself"),
    (nested(5000, lambda inner: {"items": inner}), "nested too deeply"),
    ({"const": nested(50_000, lambda inner: [inner])}, "nested too deeply"),
    ({"oneOf": [ref("$defs/d0"), WORD], "$defs": DOUBLING}, "takes over"),
]


@pytest.mark.parametrize(("schema", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_what_cannot_be_enforced_is_refused_with_the_reason(schema, reason, monkeypatch):
    monkeypatch.setattr(schemas, "CPU_SECONDS", 0.2)
    with pytest.raises(InvalidRequest, match=reason):
        matcher(schema)


@pytest.mark.parametrize(
    "keyword",
    ["$ref", "allOf", "enum", "format", "oneOf", "pattern", "properties", "propertyNames", "required", "type"],
)
def test_a_malformed_keyword_is_refused(keyword):
    for value in (7, [[7]] if keyword != "enum" else "ab"):
        for schema in ({keyword: value}, {"oneOf": [{keyword: value}, False]}):
            with pytest.raises(InvalidRequest):
                matcher(schema)


def test_a_tokenizer_larger_than_the_embedding_gives_valid_json(tmp_path):
    folder, tokenizer = shutil.copytree(tiny_chat_model("llama"), tmp_path / "model"), byte_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(60)])
    tokenizer.add_special_tokens({"pad_token": "<late>"})
    tokenizer.save_pretrained(folder)
    params = SamplingParams(n=8, seed=0, max_tokens=150, structured_outputs=StructuredOutputsParams(json=SCHEMAS[0]))
    with LLM(folder, kv_cache_size="8MiB") as llm:
        replies = llm.generate("Answer: ", params, use_tqdm=False)[0].outputs
        grammars = Grammars.of(llm.resolved.source, llm.limits)
    assert len(tokenizer) > VOCABULARY > max(token for reply in replies for token in reply.token_ids)
    assert (grammars.split("<s>"), grammars.split("<late>")) == ([1], ["<late>"])
    for reply in replies:
        check(SCHEMAS[0], reply.text)


@pytest.mark.parametrize("form", ["pairs", "strings", "unigram"])
def test_merged_tokens_past_the_embedding_are_never_allowed(form):
    tokenizer = json.loads(TOKENIZER.backend_tokenizer.to_str())
    model, size = tokenizer["model"], len(TOKENIZER) + 1
    model["vocab"] |= {"ab": size - 1, "abc": size, "abcd": size + 1}
    pairs = [["a", "b"], ["ab", "c"], ["abc", "d"]]
    model["merges"] = [" ".join(pair) for pair in pairs] if form == "strings" else pairs
    if form == "unigram":
        tokenizer["model"] = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in model["vocab"]]}
    quote = TOKENIZER.encode('"', add_special_tokens=False)
    assert max(allowed(matcher(TEXT, quote, Grammars(json.dumps(tokenizer), size, [END])))) == size - 1
