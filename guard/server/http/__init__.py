"""REST, on aiohttp: the Open Inference Protocol, and v1's `:predict`."""
