"""The gRPC protocol. scripts/make-stubs generates the `inference_pb2` modules from inference.proto."""
