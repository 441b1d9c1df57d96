"""Readers for user-supplied input: photo files, directories, tables, ids and dates.

`decoding` converts the bytes of a photo file to pixels. It uses `containers` to unwrap files that hold other files,
and `raster` to decode images. `tabular` reads CSV files and workbooks.
"""
