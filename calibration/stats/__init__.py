"""The guarantee, the risk and the report's statistics, as plain functions of arrays."""
