"""Images and labels, from the embedded sample, named data sets and users' files."""
