"""Images from class folders, TFRecord shards and IDX files."""
