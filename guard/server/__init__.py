"""The server behind `guard serve`.

`lifecycle` starts and stops it. `grpc` and `http` are the transports, which turn calls into an
`InferRequest`, and `core` answers that.
"""
