"""The public classes. They check arguments and wire the layers below together."""
