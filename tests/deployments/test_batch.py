import json

import pytest

from kvferry.deployments.cli import main
from support.adapters import adapted
from support.models import tiny_chat_model


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


GOOD = [
    line("text", prompt=["One", "Zwei ü\u2028"], n=2, seed=1),
    line(
        "chat",
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Hi"}],
        structured_outputs={"choice": ["Hello"]},
    ),
    line("vector", "/v1/embeddings", input="Hi"),
]


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, output="out.jsonl", status=0, flags=()):
        (tmp_path / "in.jsonl").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        files = [str(tmp_path / name) for name in ("in.jsonl", output)]
        model = ["--model", str(tiny_chat_model("llama")), "--kv-cache-size", "8MiB"]
        assert main(["batch", *files, *model, *flags]) == status
        return (
            capsys.readouterr().err if status else list(map(json.loads, (tmp_path / output).read_bytes().splitlines()))
        )

    return run


def results(answers):
    bodies = {answer["custom_id"]: answer["response"]["body"] for answer in answers}
    return {name: body.get("choices") or body["data"] for name, body in bodies.items()}


def test_each_route_is_answered_however_the_file_was_saved(run):
    clean = run(GOOD)
    assert [(answer["error"], answer["response"]["status_code"]) for answer in clean] == [(None, 200)] * 3
    found = results(clean)
    assert (len(found["text"]), found["chat"][0]["message"]["content"], len(found["vector"][0]["embedding"])) == (
        4,
        "Hello",
        72,
    )
    assert results(run(b"\xef\xbb\xbf" + "\r\n \r\n".join([*GOOD, ""]).encode(), "other.jsonl")) == found


def test_a_bad_line_gets_its_own_error(run):
    bad = [
        "{",
        "[]",
        line("url", "/v1/images"),
        line("value", prompt="a", top_p=7),
        line("model", prompt="a", model="x"),
        GOOD[0],
    ]
    answers = run("\n".join([GOOD[0], *bad, GOOD[1], ""]).encode() + b'{"custom_id": "\xff"}')
    failed = [answer for answer in answers if answer["error"]]
    assert [answer["error"]["message"][:7] for answer in failed] == [
        f"Line {number}:" for number in (2, 3, 4, 5, 6, 7, 9)
    ]
    assert [answer["custom_id"] for answer in failed] == [None, None, "url", "value", "model", "text", None]
    assert {answer["custom_id"] for answer in answers if not answer["error"]} == {"text", "chat"}


def test_a_second_run_resumes(run, tmp_path):
    first = run(["{", *GOOD])
    output = tmp_path / "out.jsonl"
    output.write_bytes(output.read_bytes()[:-20])
    second = run(["{", *GOOD])
    assert second[:3] == first[:3] and results(second[3:]) == results(first[3:])
    assert run(["{", *GOOD]) == second
    assert run([line("mended", prompt="a"), *GOOD])[4]["custom_id"] == "mended"


def test_other_files_are_not_written_to(run, tmp_path):
    assert "overwrite the input" in run(GOOD, "in.jsonl", status=1)
    (tmp_path / "notes").write_text("precious")
    assert "something other than batch results" in run(GOOD, "notes", status=1)
    assert (tmp_path / "notes").read_text() == "precious"
    assert "No such file" in run(GOOD, "missing/out.jsonl", status=1)


def test_a_line_chooses_its_adapter(run, without_self_test):
    lines = [line(name, model=name, prompt="Hello", temperature=0) for name in ("", "tuned", "other")]
    answers = run(lines, flags=["--lora-modules", f"tuned={adapted()[0].lora_path}"])
    base, other, tuned = (each["response"] for each in sorted(answers, key=lambda each: each["custom_id"]))
    assert (tuned["body"]["model"], other["status_code"]) == ("tuned", 404)
    assert tuned["body"]["choices"] != base["body"]["choices"]
