"""The threat model: what may change, by how much, and in which norm."""
