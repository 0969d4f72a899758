"""Several runs set side by side: a comparison of any runs, or the points of a sweep."""
