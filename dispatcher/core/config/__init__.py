"""From a file or a name to an op's config."""
