"""The wire formats of gRPC and REST, to and from one `InferRequest` and one `InferReply`."""
