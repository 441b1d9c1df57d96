"""A regular package, because torch-fidelity installs one named `tests` that would otherwise hide this directory."""
