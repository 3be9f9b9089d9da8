"""The server: `lifecycle` starts it, `grpc` and `http` speak, and `core` does the rest."""
