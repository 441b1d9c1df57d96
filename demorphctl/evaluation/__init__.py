"""The commands `evaluate` and `map`: the dc-GAN paper's tables, casework error rates and morphing attack potential."""
