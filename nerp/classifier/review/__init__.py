"""Active learning: select images to label and probable label errors, and render the labelling page."""
