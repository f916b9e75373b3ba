"""Model families, each written once against `selfright.ops`."""
