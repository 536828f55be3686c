"""Backbones, heads, layer freezing and pretrained weights."""
