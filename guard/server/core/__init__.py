"""The path of every prediction. Nothing here knows a transport.

`service` admits a request, and hands it to the `served` model of that name. That has a `runner`,
which is either `embedded` or a `sidecar`, and then applies the `actions` to the flagged rows.
`models` loads and reloads the bundles.
"""
