"""What the server does about flagged rows: reject them, use a fallback, or keep them for review.

An action uses the calibrated eps whatever a request's `guard_eps` says, and applies to uncovered
rows too, so that no client can skip it.
"""
