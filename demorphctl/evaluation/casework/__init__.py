"""Casework accuracy: the hidden contributor's rank in a gallery, and the rates of leads and false leads."""
