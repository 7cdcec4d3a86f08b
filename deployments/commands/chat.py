"""`kvferry chat`: talk to a server over gRPC."""

import argparse
import sys
from contextlib import closing

import grpc

from kvferry.deployments.client import Client, Sampling

HINTS = {
    grpc.StatusCode.UNAVAILABLE: "Is a server running there? --target takes its gRPC port, 9000 by default.",
    grpc.StatusCode.UNAUTHENTICATED: "Pass --api-key, or set KVFERRY_API_KEY.",
}


def run_chat(args: argparse.Namespace) -> int:
    history = [{"role": "system", "content": args.system}] if args.system else []
    with Client(args.target, api_key=args.api_key) as client:
        if args.prompt is not None:
            return 0 if _turn(client, history, args.prompt, args) else 1
        answered = True
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
                answered = _turn(client, history, line, args) if line.strip() else answered
            except EOFError:
                return 0 if answered else 1


def _turn(client: Client, history: list[dict[str, str]], line: str, args: argparse.Namespace) -> bool:
    """A turn that fails leaves the history as it was."""
    question, reply = {"role": "user", "content": line}, ""
    has_thought = False
    sampling = Sampling(temperature=args.temperature, max_tokens=args.max_tokens)
    try:
        with closing(client.stream([*history, question], **sampling)) as responses:
            for response in responses:
                text = "".join(choice.text for choice in response.choices)
                thought = "".join(choice.reasoning for choice in response.choices)
                # Thinking is shown apart, so that a pipe gets only the answer.
                print(
                    thought + "\n\n" * (has_thought and bool(text) and not reply), end="", file=sys.stderr, flush=True
                )
                has_thought |= bool(thought)
                print(text, end="", flush=True)
                reply += text
    except grpc.RpcError as error:
        print(f"kvferry: {args.target}: {error.details()} {HINTS.get(error.code(), '')}".rstrip(), file=sys.stderr)
        return False
    print()
    history += [question, {"role": "assistant", "content": reply}]
    return True
