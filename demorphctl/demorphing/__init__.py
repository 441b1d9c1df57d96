"""Demorphing of single photos, with no workspace and no gallery: `demorph` and `api.demorph_image`."""
