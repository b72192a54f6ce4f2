"""A classifier of the handwritten digits that come with scikit-learn."""
