"""Registers the gRPC services. A Serve config names `add_to_server` under `grpc_options`."""

from typing import Any

from grpc_health.v1 import health_pb2_grpc

from kvferry.deployments.grpc.inference_pb2_grpc import add_InferenceServicer_to_server


def add_to_server(servicer: Any, server: Any) -> None:
    add_InferenceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
