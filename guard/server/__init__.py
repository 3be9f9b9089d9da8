"""The server: `lifecycle` starts it, `grpc` answers, and `models` and `core` infer."""
