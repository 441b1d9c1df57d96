"""The published models that can be installed by name, and the download and installation of matchers."""
