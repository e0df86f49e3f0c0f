"""One reader for each input format. `factory.read_labelled_images` selects the reader for a path."""
