"""Readers that find and decode tiles in directories, manifests, archives and the catalog."""
