"""File formats: archives, containers, label tables and TIFF."""
