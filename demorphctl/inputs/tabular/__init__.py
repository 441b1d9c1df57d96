"""CSV files and workbooks, and the batch manifests and gallery tables that are stored in them."""
