"""The calls that carry no prediction: readiness, metadata and the list of models."""

from typing import Any

from guard.errors import UpstreamError
from guard.protocol.description import Fields
from guard.protocol.rest import BINARY_EXTENSION
from guard.server.core.embedded import check_version
from guard.server.core.models import Models
from guard.server.core.upstream import Lookup, Upstream
from guard.version import __version__

METHODS = (
    *("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex"),
    *("ModelReady", "ModelMetadata", "ModelConfig"),
)
_EXTENSIONS = [BINARY_EXTENSION, "classification", "model_configuration"]


class Lookups:
    """Answers lookups.

    A sidecar gives its upstream's answer with the guard's outputs added, or its own answer where
    the upstream lacks the method. Liveness never depends on the upstream.
    """

    def __init__(self, models: Models, upstream: Upstream | None) -> None:
        self._models = models
        self._upstream = upstream
        self.listening = self.stopping = False

    @property
    def ready(self) -> bool:
        return self.listening and not self.stopping and self._models.ready

    async def answer(self, lookup: Lookup) -> Fields:
        is_ours = lookup.method == "ServerLive" or (
            lookup.method == "ServerReady" and not self.ready
        )
        if self._upstream is None or is_ours:
            return self.own(lookup)
        try:
            fields = await self._upstream.look_up(lookup)
        except UpstreamError as error:
            is_known = not lookup.name or lookup.name in self._models.by_name
            if error.code == "UNIMPLEMENTED" and is_known:
                return self.own(lookup._replace(version=""))
            raise
        try:
            return self._with_ours(lookup, fields)
        except (TypeError, KeyError, AttributeError) as error:
            raise UpstreamError(
                "UNKNOWN", f"the upstream's {lookup.method} is malformed"
            ) from error

    def own(self, lookup: Lookup) -> Fields:
        """The answer from the bundles alone, without asking an upstream."""
        match lookup.method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": self.ready}
            case "ServerMetadata":
                return {"name": "margin-guard", "version": __version__, "extensions": _EXTENSIONS}
            case "RepositoryIndex":
                return {"models": self.unlisted([])}
        model = self._models.find(lookup.name)
        check_version(lookup.name, lookup.version)
        match lookup.method:
            case "ModelReady":
                return {"ready": model.runner.ready and self.ready}
            case "ModelMetadata":
                return model.description.metadata()
        return {"config": model.description.config()}

    def unlisted(self, listed: list[str]) -> list[Fields]:
        """The index entries of the ready models that are not among the `listed` names."""
        models = self._models.by_name.values()
        return [m.description.index() for m in models if m.name not in listed and m.runner.ready]

    def _with_ours(self, lookup: Lookup, fields: Fields) -> Fields:
        def names(items: list[Any]) -> list[str]:
            return [item["name"] for item in items]

        if lookup.method == "RepositoryIndex":
            listed = fields.get("models", [])
            return {"models": listed + self.unlisted(names(listed))}
        model = self._models.by_name.get(lookup.name)
        if model is not None and lookup.method == "ModelMetadata":
            outputs = fields.get("outputs") or []
            fields["outputs"] = outputs + model.description.metadata_outputs(names(outputs))
        elif model is not None and lookup.method == "ModelConfig":
            config = fields["config"]
            outputs = config.get("output") or []
            batches = bool(config.get("max_batch_size"))
            config["output"] = outputs + model.description.config_outputs(names(outputs), batches)
            config["parameters"] = (config.get("parameters") or {}) | model.description.parameters()
        return fields
