"""Every private name of torch that the package uses, so that a new torch breaks one folder."""
