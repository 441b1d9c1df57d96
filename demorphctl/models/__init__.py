"""Model directories, their manifests, and the inference runtimes."""
