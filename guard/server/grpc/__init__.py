"""The gRPC services: inference, lookups, health and reflection."""
