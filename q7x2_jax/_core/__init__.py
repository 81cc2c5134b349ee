"""What all ops share, and all of this package that the torch bridge may import."""
