"""This platform's own parts, under names that the layers above use on any platform."""
