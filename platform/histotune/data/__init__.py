"""Finding, checking, splitting and caching tiles."""
